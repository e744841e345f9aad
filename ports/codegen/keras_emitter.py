"""Lowering to Keras's Functional API, where code runs once, on tensors of unknown open sizes."""

import dataclasses
from typing import Any

import numpy as np

from ports.codegen.emitter import Emitter, Placement, Plan
from ports.codegen.program import (
    MAX_WRITTEN_CONSTANT,
    MEMBER,
    VARIABLE,
    Argument,
    Member,
    Tensor,
    invoke,
    literal,
)
from ports.codegen.tree import Omittable, omit_if_default
from ports.graph.core import SIZE, Node, Origin, Value, Weight
from ports.graph.mapping import Mapping, Permute
from ports.graph.orders import Order, channels_last, source_order

CONSTANT = "Constant"
SHAPE_OF = "ops.shape("


@dataclasses.dataclass
class KerasState:
    """What the emitters of one plan share."""

    latest: str  # a tensor to call a layer on that needs no input
    fused: set[Node] = dataclasses.field(default_factory=set)  # written as part of an earlier node
    # The code that needs open sizes, each with its inputs as x, y, ..., and a name for its class.
    dynamic: dict[str, tuple[str, int]] = dataclasses.field(default_factory=dict)


class KerasEmitter(Emitter):
    def __init__(self, plan: Plan, state: KerasState, origin: Origin, node: Node | None) -> None:
        super().__init__(plan, origin, node)
        self.state, self.node = state, node

    def move(self, code: str, axes: Order) -> str:
        return invoke("ops.transpose", code, axes)

    def image_order(self, rank: int) -> Order:
        return channels_last(rank)

    def get(self, value: Value, order: Order | None = None) -> str:
        weight = getattr(value.node.op, "weight", None) if value.node else None
        if weight and value not in self.plan.placements:
            self._parameter(value, weight, source_order(value.rank) if order is None else order)
        return super().get(value, order)

    def _parameter(self, value: Value, weight: Weight, order: Order) -> None:
        """A bare parameter is stored in the order that its first user wants."""
        if known := self.plan.owners.get(weight):
            member = known[0]
            order = member.tensors["value"].mapping.steps[0].axes  # type: ignore[union-attr]
        else:
            tensor = Tensor.of(weight, Mapping((Permute(order),)))
            member = self.module("Parameter", {"shape": tensor.array.shape}, {"value": tensor})
            self.adopt(member, weight.name)
        self.plan.placements[value] = Placement(
            self.step(invoke(MEMBER, self.state.latest), member), order
        )

    def small_buffer(self, array: np.ndarray, name: str) -> str:
        if array.size > MAX_WRITTEN_CONSTANT:
            return self.buffer(array, name)
        return invoke("np.array", array, literal(array.dtype.name))

    def buffer(self, array: np.ndarray, name: str = "") -> str:
        tensor = Tensor(np.array(array, order="C"))
        member = Member(CONSTANT, [Argument("value", "", True)], {"value": tensor})
        self.adopt(member, name.rpartition(".")[2] or "constant", key=member)
        return self.step(invoke(MEMBER, self.state.latest), member)

    def module(
        self, kind: str, positional: dict[str, Any], tensors: dict[str, Any], **named: Any
    ) -> Member:
        """A layer, with its tensors in the order of its `weights`."""
        member = Member.module(kind, positional, tensors, **named)
        if member.tensors:
            learnt = [
                tensor.trainable for tensor in member.tensors.values() if not tensor.statistic
            ]
            trainable = named.get("trainable", any(learnt))
            member.arguments = [a for a in member.arguments if a.name != "trainable"]
            member.arguments.append(Argument.of("trainable", omit_if_default(trainable, True)))
        return member

    def layer(
        self, kind: str, x: str, positional: dict[str, Any] | None = None, **named: Any
    ) -> str:
        """Call a layer that has no weights."""
        member = Member.module(kind, positional or {}, **named)
        return self.step(invoke(MEMBER, x), self.adopt(member, key=member), "layer")

    def fuse_activation(self, order: Order) -> Omittable:
        """The `activation` argument that does the next node's work, where there is one."""
        (output,), name = self.outputs, None
        if self.is_private(output):
            (following,) = self.plan.consumers[output]
            if name := getattr(following.op, "as_argument", lambda order: None)(order):
                self.state.fused.add(following)
                self.outputs = following.outputs
        return omit_if_default(name, None)

    def give(self, code: str, order: Order | None = None, index: int = 0, role: str = "") -> None:
        output = self.outputs[index]
        if output.dtype == SIZE:  # only code, for the step that needs it
            self.plan.placements[output] = Placement(f"({code})", ())
            return
        if SHAPE_OF in code:
            code = self.in_a_layer(code, output, order or source_order(output.rank))
        super().give(code, order, index, role)
        if output.shape[:1] == (None,):
            self.state.latest = self.plan.placements[output].code

    def in_a_layer(self, code: str, output: Value, order: Order) -> str:
        """Open sizes are known only in a layer's `call`."""
        variables = list(dict.fromkeys(VARIABLE.findall(code)))
        body = VARIABLE.sub(lambda match: f"${variables.index(match[0])}", code)
        kind = f"Dynamic{type(self.node and self.node.op).__name__}"
        earlier = sum(name.startswith(kind) for name, _ in self.state.dynamic.values())
        name = kind + str(earlier + 1) * bool(earlier)
        name, _ = self.state.dynamic.setdefault(body, (name, len(variables)))
        shape = tuple(output.shape[axis] for axis in order)
        return self.layer(
            name,
            ", ".join(variables),
            {"shape": shape},
            result_dtype=omit_if_default(output.dtype, "float32"),
        )
