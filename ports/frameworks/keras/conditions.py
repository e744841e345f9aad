"""The conditions on sizes that a Keras model's branches and assertions put on its graph."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from ports.frameworks.keras.branches import unique_name
from ports.frameworks.keras.open_sizes import SIGNS, Decision, OpenSize
from ports.graph.core import Graph, Node, Note, Origin, Size, Value
from ports.graph.formulas import UNKNOWN, Formula
from ports.graph.signature import Condition, Shapes
from ports.ops.branch import Branch
from ports.ops.elementwise import COMPARISONS, Elementwise
from ports.ops.indexing import Index
from ports.ops.lengths import Lengths, combined, require
from ports.ops.reduce import Reduce
from ports.ops.resize import CenterCrop
from ports.ops.size_lists import SizeList
from ports.ops.sizes import Arithmetic
from ports.report.causes import Cause

RELATIONS = dict(zip(COMPARISONS.values(), ("==", "!=", "<", "<=", ">", ">="), strict=True))
NEAR = range(-64, 65)  # where a second length is looked for


class Conditions:
    def __init__(self, graph: Graph, traced: tf.Graph, values: dict[str, Value]) -> None:
        """`values` has the graph's value for the name of each tensor."""
        self.graph, self.traced, self.values = graph, traced, values
        self.lengths = Lengths(graph)

    def from_decisions(self, decisions: list[Decision], raises: Callable[[int], bool]) -> None:
        """`raises` tells whether the model rejects its input if a decision goes the other way."""
        for number, decision in enumerate(decisions):
            a, b = self._formula(decision.a), self._formula(decision.b)
            condition = _compared(a, decision.relation, b, decision.place)
            condition = condition if decision.holds else condition.negated()
            is_open = not (condition.formula.is_known and condition.always_holds({}))
            if is_open and not raises(number):
                require(self.graph, condition)

    def from_assertion(self, op: tf.Operation, origin: Origin) -> None:
        value, place = self.values.get(unique_name(op.inputs[0])), origin.name
        while value and value.node and isinstance(value.node.op, Reduce | Index):
            value = value.node.inputs[0]
        if value and value.constant is not None:
            return
        match value and value.node:
            case Node(Elementwise(name), operands) if name in RELATIONS and op.graph is self.traced:
                left, right = ([*map(self.lengths.of_size, _listed(item))] for item in operands)
                if len(left) == len(right) and all(size.is_known for size in left + right):
                    for a, b in zip(left, right, strict=True):
                        require(self.graph, _compared(a, RELATIONS[name], b, place))
                    return
        message = "It raises on some inputs, which the port takes without a check."
        self.graph.notes.append(
            Note(Cause.ASSERTION, place, message, "Check them before the call.")
        )

    def from_nodes(self) -> None:
        """Keras resizes an image that is smaller than the crop, and the port does not."""
        for node in self.graph.all_nodes():
            if isinstance(node.op, CenterCrop):
                for axis, size in enumerate(node.outputs[0].shape):
                    if size and node.inputs[0].shape[axis] is None:
                        length = self.lengths.of_axis(node.inputs[0], axis)
                        require(self.graph, Condition.that(length, ">=", size, node.origin.name))

    def settle(self, shapes: Shapes) -> None:
        """Find the thresholds, and a condition that holds at one size only."""
        signature = self.graph.signature
        around = signature.lengths(shapes)
        signature.note_thresholds([*signature.conditions, *self._of_branches()], around)
        for condition in signature.conditions:
            moved = ({axis: max(n + step, 1) for axis, n in around.items()} for step in NEAR)
            others = [lengths for lengths in moved if lengths != around]
            if condition.relation == "==" and not any(map(condition.holds, others)):
                signature.unfollowed = signature.unfollowed or (
                    f"{condition.place} branches on the batch size or the size of an open axis, "
                    "so its steps are known for one size only. A port cannot follow that."
                )

    def _of_branches(self) -> Iterator[Condition]:
        """The comparisons of sizes that both sides are kept for."""
        for node in self.graph.all_nodes():
            match node.inputs[0].node if isinstance(node.op, Branch) else None:
                case Node(Arithmetic(relation, (a, b))):
                    yield _compared(self.lengths.of_size(a), relation, self.lengths.of_size(b), "")

    def _formula(self, size: Any) -> Formula:
        if type(size) is not OpenSize:
            return Formula.of(size)
        first, *rest = size.recipe
        if isinstance(first, str):
            return combined(SIGNS[first], *map(self._formula, rest))
        # The bodies of loops and branches have their own names for tensors.
        value = self.values.get(first.name) if first.graph is self.traced else None
        return self.lengths.of_axis(value, rest[0]) if value else UNKNOWN


def _listed(operand: Value) -> tuple[Size, ...]:
    """An assertion may compare whole shapes."""
    if operand.node and isinstance(operand.node.op, SizeList):
        return operand.node.op.items
    return (operand,)


def _compared(a: Formula, relation: str, b: Formula, place: str) -> Condition:
    return Condition.that(combined("-", a, b), relation, 0, place)
