"""Where a language model's `generate` steps in. In an ordinary call these change nothing."""

from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import Role
from ports.graph.core import SIZE, Op, Value
from ports.ops.registry import reads_torch
from ports.ops.torch_call import TorchCall


@dataclass(frozen=True)
class Cached(Op):
    """Its input, with that of earlier steps along an axis. Without one, that of the first step."""

    axis: int | None

    @property
    def title(self) -> str:
        return "cache"

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, order = emitter.as_held(emitter.x)
        if self.axis is None:
            code = tree.call("kept", x)
        else:
            code = tree.call("cached", x, axis=order.index(self.axis))
        # Keras must call it inside a layer, each time, and not once when the model is built.
        emitter.give(code, order, role=Role.ARITHMETIC if emitter.in_a_class else Role.HELPER)


@dataclass(frozen=True)
class PastLength(Op):
    """How many tokens came before those of its input."""

    def to_keras(self, emitter: KerasEmitter) -> None:
        emitter.give(tree.call("past_length"))


@dataclass(frozen=True)
class TokenPositions(Op):
    """Of its input's tokens, as one row. While generating, each row skips its own padding."""

    @property
    def title(self) -> str:
        return "positions"

    def to_keras(self, emitter: KerasEmitter) -> None:
        emitter.give(tree.call("token_positions", emitter.length(emitter.x, 1)))


@reads_torch("cached")
def cached(call: TorchCall, x: Value, along: int | None) -> Value:
    return call.add(Cached(along), x)


@reads_torch("past_length")
def past_length(call: TorchCall, ids: Value) -> Value:
    return call.add(PastLength(), ids, shape=(), dtype=SIZE)


@reads_torch("token_positions")
def token_positions(call: TorchCall, ids: Value) -> Value:
    return call.add(TokenPositions(), ids)
