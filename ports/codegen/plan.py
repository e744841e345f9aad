"""What is settled while a graph is lowered to steps: where each value is, and in which order.

Each op asks for its inputs in the order of axes that it needs, or takes them as they are, so axes
are moved only where two needs conflict.
"""

from dataclasses import dataclass, field

import numpy as np

from ports.codegen.program import Member, Spec, Step
from ports.codegen.tree import Expression, Variable
from ports.graph.core import Graph, ModuleCall, Node, Value, Weight
from ports.graph.orders import Order

Features = tuple[tuple[int, ...], Order]  # the shape before a flatten, and the order it was held in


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
    steps: list[Step] = field(default_factory=list)
    inputs: list[Placement] = field(default_factory=list)
    outputs: list[Placement] = field(default_factory=list)
    placements: dict[Value, Placement] = field(default_factory=dict)
    moves: dict[Value, dict[Order, Step]] = field(default_factory=dict)
    specs: dict[Variable, Spec] = field(default_factory=dict)
    members: dict[object, Member] = field(default_factory=dict)
    owners: dict[Weight, tuple[Member, str]] = field(default_factory=dict)
    fused: set[Node] = field(default_factory=set)  # written as part of an earlier node
    is_functional: bool = False  # the port is a Keras model, whose own code runs only once
    uses_classes: bool = True  # false in a Keras port whose blocks are functions

    def __post_init__(self) -> None:
        self.consumers = self.graph.consumers()

    def place(self, value: Value, placement: Placement) -> None:
        self.placements[value] = placement
        self.describe(placement.code, value, placement.order)

    def take(self, value: Value, order: Order) -> None:
        """Make it an input."""
        self.place(value, Placement(Variable(), order))
        self.inputs.append(self.placements[value])

    def describe(self, code: Expression, value: Value, order: Order) -> None:
        if isinstance(code, Variable):
            self.specs[code] = Spec(tuple(value.shape[axis] for axis in order), value.dtype)

    def names_in(self, call: ModuleCall) -> dict[Variable, str]:
        """The variables that hold what a module's author named, its arguments first."""
        named = [(value, name) for name, value in call.arguments.items()]
        found: dict[Variable, str] = {}
        for value, name in [*named, *call.local_names.items()]:
            if value in self.placements:
                moved = [step.target for step in self.moves.get(value, {}).values()]
                for code in (self.placements[value].code, *moved):
                    if isinstance(code, Variable):
                        found.setdefault(code, name)
        return found
