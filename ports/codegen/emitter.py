"""Lowering the graph to steps, while choosing the order in which each value's axes are held.

An order lists the source's axes as the port holds them: (0, 3, 1, 2) is a channels-last image held
channels first. Each op asks for its inputs in the order that it needs, or takes them as they are,
so axes are moved only where two needs conflict.
"""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from ports.codegen.program import BUFFER, MEMBER, Argument, Member, Step, Tensor, invoke, literal
from ports.graph.core import SIZE, Graph, Node, Origin, Size, Value, Weight
from ports.graph.orders import Order, channels_first, source_order


class LayoutConflictError(Exception):
    """A shared weight is needed in two forms."""


@dataclass(frozen=True)
class Placement:
    """Where a value is in the port."""

    code: str
    order: Order
    # A flattened value may hold its features in another order: (their shape, that order).
    features: tuple[tuple[int, ...], Order] | None = None

    def arrange(self, array: np.ndarray) -> np.ndarray:
        """The source's array as the port holds it."""
        if self.features:
            shape, order = self.features
            array = array.reshape(-1, *shape).transpose(0, *(axis + 1 for axis in order))
            return array.reshape(len(array), -1)
        return array.transpose(self.order)


@dataclass
class Plan:
    graph: Graph
    absorb_flatten: bool = True
    steps: list[Step] = field(default_factory=list)
    placements: dict[Value, Placement] = field(default_factory=dict)
    owners: dict[Weight, tuple[Member, str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.consumers = self.graph.consumers()
        self.moved: dict[tuple[Value, Order], str] = {}
        self.members: dict[object, Member] = {}
        self._numbers = itertools.count()

    def variable(self) -> str:
        return f"${next(self._numbers)}"


class Emitter:
    """What an op's writer works with: its node's inputs, and a place for its code.

    It spells moves and constants as PyTorch does, and `KerasEmitter` as Keras does.
    """

    def __init__(self, plan: Plan, origin: Origin, node: Node | None = None) -> None:
        self.plan, self.origin = plan, origin
        self.inputs, self.outputs = (node.inputs, node.outputs) if node else ((), ())

    @property
    def x(self) -> Value:
        return self.inputs[0]

    def order(self, value: Value) -> Order:
        held = self.plan.placements.get(value)
        return held.order if held else source_order(value.rank)

    def as_held(self, value: Value) -> tuple[str, Order]:
        return self.get(value, self.order(value)), self.order(value)

    def get(self, value: Value, order: Order | None = None) -> str:
        """Code for a value with its axes in `order`; by default in the source's."""
        order = source_order(value.rank) if order is None else order
        if value.constant is not None:
            return self.buffer(value.constant.transpose(order), value.name)
        held = self.plan.placements[value]
        if held.order == order:
            return held.code
        if (value, order) not in self.plan.moved:
            moves = tuple(held.order.index(axis) for axis in order)
            self.plan.moved[value, order] = self.step(self.move(held.code, moves), role="move")
        return self.plan.moved[value, order]

    def move(self, code: str, axes: Order) -> str:
        swapped = [place for place, axis in enumerate(axes) if place != axis]
        method, given = ("transpose", swapped) if len(swapped) == 2 else ("permute", [*axes])
        return invoke(f"{code}.{method}", *given)

    def image_order(self, rank: int) -> Order:
        """How the target holds an image that is in the source's usual layout."""
        return channels_first(rank)

    def size(self, size: Size) -> str:
        return self.plan.placements[size].code if isinstance(size, Value) else str(size)

    def leading_order(self, values: tuple[Value, ...]) -> Order:
        """The order of the largest value, for the others to follow."""
        rank = max(value.rank for value in values)
        full = [value for value in values if value.rank == rank and value.constant is None]
        if not full:
            return source_order(rank)
        largest = max(sum(size != 1 for size in value.shape) for value in full)
        full = [value for value in full if sum(size != 1 for size in value.shape) == largest]
        # Residual branches meet in one layout where they can, so that every block is alike.
        usual = self.image_order(rank) if rank > 3 else None
        if len(full) > 1 and any(
            usual == self.order(v) or (v, usual) in self.plan.moved for v in full
        ):
            return usual or ()
        return self.order(full[0])

    def operand(self, value: Value, order: Order) -> str:
        """Code that broadcasts against a tensor in `order`. A single number is written out."""
        missing = len(order) - value.rank
        if value.constant is not None:
            if value.constant.size == 1 and value.rank == 0:
                return f"({literal(value.constant)})"
            array = value.constant[(None,) * missing].transpose(order)
            if missing:
                array = array.reshape([*itertools.dropwhile((1).__eq__, array.shape)] or [1])
            return self.small_buffer(array, value.name)
        if not missing or value.dtype == SIZE or not value.rank:
            return self.get(value, order if not missing else ())
        code = self.get(value, tuple(axis - missing for axis in order if axis >= missing))
        index = [":" if axis >= missing else "None" for axis in order]
        index = index[index.index(":") :]
        return f"{code}[{', '.join(index)}]" if "None" in index else code

    def is_private(self, value: Value) -> bool:
        """Whether one node uses it, and nothing else."""
        return len(self.plan.consumers.get(value, ())) == 1 and value not in self.plan.graph.outputs

    def is_used(self, value: Value) -> bool:
        return value in self.plan.consumers or value in self.plan.graph.outputs

    def small_buffer(self, array: np.ndarray, name: str) -> str:
        """For a constant in arithmetic."""
        return self.buffer(array, name)

    def buffer(self, array: np.ndarray, name: str = "") -> str:
        array = np.array(array, order="C")
        member = Member(BUFFER, [Argument(name or "constant", "", True)], {"": Tensor(array)})
        key = self.origin.layer, array.shape, array.dtype, array.tobytes()
        return self.step(MEMBER, self.adopt(member, name or "constant", key), "cheap")

    def adopt(self, member: Member, suffix: str = "", key: object = None) -> Member:
        """Name a member after the layer, or give the one made by the layer's earlier call."""
        weights = [weight for tensor in member.tensors.values() for weight in tensor.sources]
        key = key or (weights[0] if weights else (self.origin.layer, member.kind, suffix))
        if known := self.plan.members.get(key):
            ours, theirs = (
                (m.kind, m.arguments * bool(weights), [t.mapping for t in m.tensors.values()])
                for m in (known, member)
            )
            if ours != theirs:
                raise LayoutConflictError(self.origin.name)
            return known
        if any(weight in self.plan.owners for weight in weights):
            raise LayoutConflictError(self.origin.name)
        origin = self.origin
        name = origin.name if origin.named or not origin.attribute else origin.attribute
        member.name = (
            suffix if origin.is_scope and suffix else "_".join(filter(None, (name, suffix)))
        )
        member.part = suffix
        member.named, member.source = origin.named or bool(origin.attribute), origin.name
        for attribute, tensor in member.tensors.items():
            self.plan.owners.update(dict.fromkeys(tensor.sources, (member, attribute)))
        self.plan.members[key] = member
        return member

    def step(self, code: str, member: Member | None = None, role: str = "") -> str:
        variable = self.plan.variable()
        self.plan.steps.append(Step(variable, code, self.origin, member, role))
        return variable

    def apply(self, member: Member, *arguments: str, role: str = "layer", suffix: str = "") -> str:
        """Call a module."""
        return self.step(invoke(MEMBER, *arguments), self.adopt(member, suffix), role)

    def unpack(self, code: str, pattern: str, member: Member | None = None) -> list[str]:
        """A step with several results, one for each `{}` in `pattern`."""
        variables = [self.plan.variable() for _ in range(pattern.count("{}"))]
        member = member and self.adopt(member)
        self.plan.steps.append(Step(pattern.format(*variables), code, self.origin, member, "layer"))
        return variables

    def give(self, code: str, order: Order | None = None, index: int = 0, role: str = "") -> None:
        """Make `code` the node's result."""
        output = self.outputs[index]
        variable = code if code[1:].isdigit() and code[0] == "$" else self.step(code, role=role)
        # Only ops that leave the features in place may follow a flatten that was absorbed.
        before = self.plan.placements.get(self.x) if self.inputs else None
        features = before.features if before and self.x.shape == output.shape else None
        order = source_order(output.rank) if order is None else order
        self.plan.placements[output] = Placement(variable, order, features)

    def hold_features(self, features: tuple[tuple[int, ...], Order] | None) -> None:
        held = self.plan.placements[self.outputs[0]]
        assert features is None or math.prod(features[0]) == self.outputs[0].shape[1]
        self.plan.placements[self.outputs[0]] = Placement(held.code, held.order, features)
