"""What is settled while a graph is lowered to steps: where each value is, and in which order.

Each op asks for its inputs in the order of axes that it needs, or takes them as they are, so axes
are moved only where two needs conflict.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ports.codegen.names import identifier
from ports.codegen.program import Member, Spec, Step
from ports.codegen.tree import Expression, Variable
from ports.graph.core import Graph, ModuleCall, Node, Value, Weight
from ports.graph.orders import Order

Features = tuple[tuple[int, ...], Order]  # the shape before a flatten, and the order it was held in
Border = tuple[str, tuple[int, ...]]  # a module's class, and the ranks of the tensors that it takes
Orders = tuple[Order, ...]  # of those tensors


class LayoutConflictError(Exception):
    """A shared weight is needed in two forms."""


@dataclass(frozen=True)
class Placement:
    """Where a value is in the port."""

    code: Expression
    order: Order
    features: Features | None = None  # where a flattened value has them in another order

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
    border_orders: dict[Border, Orders] = field(default_factory=dict)  # that are asked for
    seen_orders: dict[Border, Counter[Orders]] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    inputs: list[Placement] = field(default_factory=list)
    outputs: list[Placement] = field(default_factory=list)
    placements: dict[Value, Placement] = field(default_factory=dict)
    moves: dict[Value, dict[Order, Step]] = field(default_factory=dict)
    specs: dict[Variable, Spec] = field(default_factory=dict)
    members: dict[object, Member] = field(default_factory=dict)
    owners: dict[Weight, tuple[Member, str]] = field(default_factory=dict)
    fused: set[Node] = field(default_factory=set)  # written as part of an earlier node
    in_float32: set[Value] = field(default_factory=set)  # where the rest may be in half precision
    # For a model's own training step: the orders of the model's inputs and outputs, and the
    # softmax or sigmoid that follows each of these logits.
    model_orders: tuple[list[Order], list[Order]] = field(default_factory=lambda: ([], []))
    heads: dict[Expression, Expression] = field(default_factory=dict)
    is_functional: bool = False  # the port is a Keras model, whose own code runs only once
    uses_classes: bool = True  # false in a Keras port whose blocks are functions
    depth_varies: bool = False  # so a list is one loop, however its items' numbers run
    sizes_vary: bool = False  # so an op takes the form that holds at any of them

    def __post_init__(self) -> None:
        self.consumers = self.graph.consumers()
        if self.graph.step:
            self.consumers |= self.graph.step.consumers()

    def place(self, value: Value, placement: Placement) -> None:
        self.placements[value] = placement
        self.describe(placement.code, value, placement.order)

    def take(self, value: Value, order: Order) -> None:
        """Make it an input."""
        self.place(value, Placement(Variable(), order))
        self.inputs.append(self.placements[value])

    def describe(self, code: Expression, value: Value, order: Order) -> None:
        if isinstance(code, Variable):
            shape = tuple(value.shape[axis] for axis in order)
            self.specs[code] = Spec(
                shape, value.dtype, tuple(self.axis_name(value, a) for a in order)
            )

    def axis_name(self, value: Value, axis: int) -> str:
        """What it is likely to be, where images are in the source's usual layout."""
        if value.rank == 4:
            image = (
                ("channels", "height", "width")
                if self.is_functional
                else ("height", "width", "channels")
            )
            return ("batch", *image)[axis]
        names = ("batch", "length", "features")
        return names[axis] if axis < min(value.rank, 3) and value.rank > 1 else "size"

    def names_in(self, call: ModuleCall) -> dict[Variable, str]:
        """The variables that hold what a module's author named, its arguments first."""
        named = [(value, _joint_name(call, name)) for name, value in call.arguments.items()]
        found: dict[Variable, str] = {}
        for value, name in [*named, *call.local_names.items()]:
            while value not in self.placements and value.node and value.node.op.only_relabels:
                value = value.node.inputs[0]  # it was merged with a later transpose
            if value in self.placements:
                moves = self.moves.get(value, {}).values()
                moved = [variable for step in moves for variable in step.inputs + step.outputs]
                for code in (self.placements[value].code, *moved):
                    if isinstance(code, Variable):
                        found.setdefault(code, identifier(name, "x"))
        return found


def _joint_name(call: ModuleCall, name: str) -> str:
    """`key_value`, where one tensor is both. The first argument keeps its own name."""
    first, *_ = call.arguments
    aliases = [other for other, value in call.arguments.items() if value is call.arguments[name]]
    return name if first in aliases or len(aliases) > 2 else "_".join(aliases)
