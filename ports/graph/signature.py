"""What a model takes and gives, and the sizes at which its graph holds."""

import ast
import bisect
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from ports.graph.formulas import BATCH, DEFAULT_NAMES, Applied, Axis, Formula, Names, Values

Shapes = Sequence[tuple[int, ...]]  # one for each input, with its batch axis
RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}
LONGEST_AXIS = 1 << 24  # that is searched for thresholds
THRESHOLDS_EACH = 2  # a condition such as `n % 2 == 0` has no end of them
FIX_THE_SIZE = "If its size is fixed, give that in --input-shape."


@dataclass(frozen=True)
class Condition:
    """That `formula >= 0`, `formula == 0` or `formula != 0`."""

    formula: Formula
    relation: str
    place: str = field(default="", compare=False)  # the file and line, or the layer, that needs it

    @classmethod
    def that(cls, a: Formula, relation: str, b: Formula | int, place: str = "") -> "Condition":
        difference = a - b
        if relation in ("==", "!="):
            leads_negative = difference.terms and difference.terms[0][1] < 0
            return cls(-difference if leads_negative else difference, relation, place)
        excess = difference if relation in (">", ">=") else -difference
        return cls(excess - 1 if relation in (">", "<") else excess, ">=", place)

    def at(self, place: str) -> "Condition":
        return Condition(self.formula, self.relation, place)

    @property
    def equates_inputs(self) -> bool:
        """Whether it says only that two inputs are as long as each other along one axis."""
        match self.formula.terms:
            case ((Axis() as a,), 1), ((Axis() as b,), -1):
                return self.relation == "==" and a.axis == b.axis
        return False

    def negated(self) -> "Condition":
        opposite = {">=": "<", "==": "!=", "!=": "=="}[self.relation]
        return Condition.that(self.formula, opposite, 0, self.place)

    def holds(self, values: Values) -> bool:
        return RELATIONS[self.relation](self.formula.at(values), 0)

    def always_holds(self, least: Values) -> bool:
        low, high = self.formula.bounds(least)
        return {">=": low >= 0, "==": low == high == 0, "!=": low > 0 or high < 0}[self.relation]

    def code(self, names: Names = DEFAULT_NAMES) -> str:
        left, right = self.formula.sides(names)
        parts = left, self.relation, right
        if left.isdigit():
            parts = right, self.relation.replace(">", "<"), left
        return ast.unparse(ast.parse(" ".join(parts)))  # without needless parentheses

    def message(self, names: Names) -> str:
        """For a port that is called where it does not hold."""
        place = PurePath(self.place).name  # generated code tells nothing of this machine
        return f"This port needs {self.code(names)}. At other sizes its source differs ({place})."

    def thresholds(self, around: Values) -> Iterator[int]:
        """The last length before its truth changes, as each axis in turn grows from 1."""
        for axis in self.formula.axes if self.formula.is_known else ():
            yield from itertools.islice(self._changes(axis, around), THRESHOLDS_EACH)

    def _changes(self, axis: Axis, around: Values) -> Iterator[int]:
        def sign(length: int) -> int:
            value = self.formula.at({**around, axis: length})
            return -1 if value < 0 else int(value > 0 or self.relation == ">=")

        start = 1
        for stop in (1 << power for power in range(1, LONGEST_AXIS.bit_length())):
            while (before := sign(start)) != sign(stop):
                lengths = range(start, stop + 1)
                start = lengths[bisect.bisect_left(lengths, True, key=lambda n: sign(n) != before)]
                yield start - 1
            start = stop


@dataclass(frozen=True)
class TensorType:
    name: str
    dtype: str
    shape: tuple[int | Axis | None, ...]  # an input's open axes have names, and an output's do not


@dataclass
class Signature:
    inputs: list[TensorType] = field(default_factory=list)
    outputs: list[TensorType] = field(default_factory=list)  # empty where the ops were not read
    conditions: list[Condition] = field(default_factory=list)
    batch: int | None = None  # where the model's state has a row for each sample
    # What a call both uses and updates, though it was not read as state: a rare update, say.
    unread_state: list[str] = field(default_factory=list)
    # Lengths of open axes, the batch included, just past which the model's code acts otherwise.
    thresholds: set[int] = field(default_factory=set)
    # Those of them that are known to be of other axes than the batch, and those that may be its.
    of_inner_axes: set[int] = field(default_factory=set)
    of_the_batch: set[int] = field(default_factory=set)
    # Shapes that the model is known to take, and that meet the conditions.
    examples: list[Shapes] = field(default_factory=list)
    traced_at: Shapes = ()  # the shapes that decided which way the model's branches went
    # Why the conditions may not be all, where the model uses a size in a way that has no formula.
    unfollowed: str = ""
    # Whether it only computes with such a size, so that code which holds it in a tensor can follow.
    only_computes: bool = False

    @property
    def axes(self) -> list[Axis]:
        sizes = (size for tensor in self.inputs for size in tensor.shape)
        return [*dict.fromkeys(size for size in sizes if isinstance(size, Axis))]

    @property
    def is_one_batch(self) -> bool:
        """Whether all inputs have the same first axis, as a graph's nodes and edges do not."""
        return all(tensor.shape[0] == BATCH for tensor in self.inputs)

    def lengths(self, shapes: Shapes) -> Values:
        return {axis: shapes[axis.input][axis.axis] for axis in self.axes}

    def shapes(self, lengths: Values) -> Shapes:
        return [
            tuple(lengths[size] if isinstance(size, Axis) else size or 0 for size in tensor.shape)
            for tensor in self.inputs
        ]

    def admits(self, shapes: Shapes) -> bool:
        """Whether the graph holds for inputs of these shapes. The port raises on any others."""
        lengths = self.lengths(shapes)
        return all(condition.holds(lengths) for condition in self.conditions)

    def note_thresholds(self, conditions: Iterable[Condition], around: Values) -> None:
        for condition in conditions:
            found = set(condition.thresholds(around))
            self.thresholds |= found
            is_inner = all(axis.axis for axis in condition.formula.axes)
            (self.of_inner_axes if is_inner else self.of_the_batch).update(found)


def turning_points(formulas: Iterable[Formula]) -> set[Condition]:
    """Where a minimum or a maximum passes from one operand to the other, as in a slice."""
    return {
        Condition.that(variable.a, "<=" if variable.function == "min" else ">=", variable.b)
        for formula in formulas
        for variable in formula.variables()
        if isinstance(variable, Applied) and variable.function != "//"
    }
