"""The lengths that conditions such as `n > 512` leave to each open axis."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from ports.graph.formulas import Axis, Formula, Unknown, Values
from ports.graph.signature import Condition

MAX_TRIED = 10_000  # lengths, to see that a condition holds at each


@dataclass
class Ranges:
    least: dict[Axis | Unknown, int] = field(default_factory=dict)
    most: dict[Axis | Unknown, int] = field(default_factory=dict)

    @classmethod
    def of(cls, conditions: Iterable[Condition]) -> "Ranges":
        """Conditions of any other form are left out, so the true ranges may be narrower."""
        ranges = cls()
        for condition in conditions:
            formula = condition.formula
            if len(formula.axes) != 1 or not formula.is_known or condition.relation == "!=":
                continue
            (axis,) = formula.axes
            offset = formula.at({axis: 0})
            slope = formula.at({axis: 1}) - offset
            if not slope or formula != Formula.of(axis) * slope + offset:
                continue
            if slope > 0 or condition.relation == "==":
                ranges.least[axis] = max(ranges.least.get(axis, 1), math.ceil(-offset / slope))
            if slope < 0 or condition.relation == "==":
                limit = math.floor(-offset / slope)
                ranges.most[axis] = min(ranges.most.get(axis, limit), limit)
        return ranges

    @property
    def pinned(self) -> Values:
        """The axes that have one length left."""
        return {axis: n for axis, n in self.most.items() if n == self.least.get(axis, 1)}

    def imply(self, condition: Condition) -> bool:
        axes = condition.formula.axes
        if (
            condition.formula.is_known
            and len(axes) == 1
            and (axis := next(iter(axes))) in self.most
        ):
            lengths = range(self.least.get(axis, 1), self.most[axis] + 1)
            return len(lengths) <= MAX_TRIED and all(condition.holds({axis: n}) for n in lengths)
        return condition.always_holds(self.least)

    def changes_just_outside(self, size: Formula, lengths: Values) -> bool:
        """As `min(n, 512)` does, where `n > 512`."""
        outside = [(axis, max(n - 2, 1)) for axis, n in self.least.items()]
        outside += ((axis, n + 2) for axis, n in self.most.items())
        return any(size.at({**lengths, axis: n}) != size.at(lengths) for axis, n in outside)
