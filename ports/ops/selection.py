"""Selecting by a mask, whose result is as long as the mask has true values."""

from dataclasses import dataclass

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import Role
from ports.codegen.tree import Expression, Variable, expression
from ports.graph.core import Op, Value
from ports.ops.elementwise import compute, converted
from ports.ops.gather import flattened, gathered
from ports.ops.registry import Call, RefusedError, reads, reads_torch
from ports.ops.shape import joined
from ports.ops.torch_call import TorchCall


@dataclass(frozen=True)
class Nonzero(Op):
    """Where a mask is true: a vector of places for each axis, or TensorFlow's matrix of those."""

    as_tuple: bool = True

    sizes_follow_values = True

    @property
    def title(self) -> str:
        return "selection"

    def to_torch(self, emitter: Emitter) -> None:
        mask = emitter.get(emitter.x)
        if self.as_tuple:
            self._give_each(emitter, mask.method("nonzero", as_tuple=True))
        else:
            emitter.give(mask.method("nonzero"))

    def to_keras(self, emitter: KerasEmitter) -> None:
        places = tree.call("ops.nonzero", emitter.get(emitter.x))
        # The torch backend gives one tensor, and a layer must give as many as it has stated.
        self._give_each(emitter, tree.call("tuple", places) if emitter.x.rank > 1 else places)

    def _give_each(self, emitter: Emitter, code: Expression) -> None:
        places = tuple(Variable("places") for _ in emitter.outputs)  # a tuple even of one
        emitter.assign(expression(places), code, None, Role.HELPER)
        emitter.give_all(places)


@dataclass(frozen=True)
class MaskedScatter(Op):
    is_pure = True

    @property
    def title(self) -> str:
        return "masked_scatter"

    def to_torch(self, emitter: Emitter) -> None:
        x, mask, source = map(emitter.get, emitter.inputs)
        emitter.give(x.method("masked_scatter", mask, source))

    def to_keras(self, emitter: KerasEmitter) -> None:
        code = tree.call("masked_scatter", *map(emitter.get, emitter.inputs))
        emitter.give(code, role=Role.HELPER)


def true_places(call: TorchCall, mask: Value) -> list[Value]:
    """An index for each axis of the mask."""
    if not mask.rank:
        raise RefusedError("it selects with a single truth value")
    if mask.constant is not None:
        return [Value.of(places.astype(np.int32)) for places in np.nonzero(mask.constant)]
    key = Nonzero, mask, call.origin.scopes  # `x[mask] = f(x[mask])` searches the mask once
    if key not in call.made:
        like = [Value((None,), "int32")] * mask.rank
        call.made[key] = call.add_many(Nonzero(), [converted(call, mask, "bool")], like)
    return call.made[key]


@reads("tf.Where")
def where(call: Call) -> Value:
    return call.add(Nonzero(as_tuple=False), call.x)


@reads_torch("nonzero", "argwhere")
def nonzero(call: TorchCall, x: Value, *, as_tuple: bool = False) -> list[Value]:
    places = [converted(call, index, "int64") for index in true_places(call, x)]
    return places if as_tuple else [joined(call, places, 1, stack=True)]


@reads_torch("masked_select")
def masked_select(call: TorchCall, x: Value, mask: Value) -> Value:
    if x.shape != mask.shape:  # each is broadcast against the other
        x = compute(call, "SelectV2", mask, x, 0)
        mask = compute(call, "SelectV2", mask, compute(call, "OnesLike", x), 0)
    return gathered(call, flattened(call, x), 0, *true_places(call, flattened(call, mask)))


@reads_torch("masked_scatter")
def masked_scatter(call: TorchCall, x: Value, mask: Value, source: Value) -> Value:
    return call.add(MaskedScatter(), x, mask, source)
