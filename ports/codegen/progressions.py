"""The numbers of a loop's items, as a formula in the index: `width * 2**i`."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from ports.codegen import tree
from ports.codegen.table import Table
from ports.codegen.tree import Expression, Literal, Name, call, operation

INDEX = Name("i")
RATE_DIGITS = 1e-6  # to which a rate of dropout is read


@dataclass(frozen=True)
class Series:
    """One number of each item, in each instance of a loop."""

    rows: list[list[Any]]
    table: Table
    name: str  # for a parameter that it may need
    count: Expression  # of the items, up to the last of these
    index: Expression = INDEX  # among these

    def formula(self) -> Expression | None:
        """It adds to the table only where there is one."""
        return self._steady() or self._with_another_first() or self._with_another_last()

    def listed(self) -> Expression:
        return self._common([tuple(row) for row in self.rows])[self.index]

    def _steady(self) -> Expression | None:
        return self._constant() or self._growing() or self._doubling() or self._ramp()

    @property
    def _neighbours(self) -> list[tuple[Any, Any]]:
        return [pair for row in self.rows for pair in itertools.pairwise(row)]

    def _common(self, column: list[Any], name: str = "") -> Expression:
        return self.table.common([*map(tree.expression, column)], name or self.name)

    def _at(self, place: int) -> Expression:
        return self._common([row[place] for row in self.rows])

    def _constant(self) -> Expression | None:
        return self._at(0) if all(a == b for a, b in self._neighbours) else None

    def _growing(self) -> Expression | None:
        strides = [{b - a for a, b in itertools.pairwise(row)} for row in self.rows]
        known = {stride for row in strides for stride in row}
        if any(len(row) > 1 for row in strides) or not all(isinstance(n, int) for n in known):
            return None
        if max(map(len, self.rows)) < 3:  # any two numbers would fit
            return None
        start = self._at(0)
        stride = self._common([min(row or known) for row in strides], "growth")
        if stride == start:
            return start * (self.index + 1)
        return start + (self.index if stride == Literal(1) else stride * self.index)

    def _doubling(self) -> Expression | None:
        if all(b == 2 * a for a, b in self._neighbours):
            return _times(self._at(0), operation("**", 2, self.index))
        if all(a == 2 * b for a, b in self._neighbours):
            return _times(self._at(-1), operation("**", 2, _less_one(self.count) - INDEX))
        return None

    def _ramp(self) -> Expression | None:
        """From zero up to a rate, as in stochastic depth."""
        if self.index != INDEX or min(map(len, self.rows)) == 1:  # one item shows no end
            return None
        for row in self.rows:
            expected = (row[-1] * index / (len(row) - 1) for index in range(len(row)))
            pairs = zip(row, expected, strict=True)
            if not isinstance(row[0], float) or not all(
                math.isclose(*pair, abs_tol=RATE_DIGITS) for pair in pairs
            ):
                return None
        ends = [_rounded(row[-1]) for row in self.rows]
        beyond = [_rounded(row[-1] * len(row) / (len(row) - 1)) for row in self.rows]
        if self.table.has_formula(beyond) and not self.table.has_formula(ends):
            return self._common(beyond) * self.index / self.count
        return self._common(ends) * self.index / call("max", _less_one(self.count), 1)

    def _with_another_first(self) -> Expression | None:
        rest = self._part(slice(1, None), self.count, INDEX - 1)
        return rest and tree.Conditional(self._at(0), operation("==", INDEX, 0), rest)

    def _with_another_last(self) -> Expression | None:
        last = _less_one(self.count)
        rest = self._part(slice(-1), last, INDEX)
        return rest and tree.Conditional(self._at(-1), operation("==", INDEX, last), rest)

    def _part(self, items: slice, count: Expression, index: Expression) -> Expression | None:
        rows = [row[items] for row in self.rows]
        if not all(rows):
            return None
        return Series(rows, self.table, self.name, count, index)._steady()


def has_formula(numbers: list[Any]) -> bool:
    return Series([numbers], Table([{}], set()), "", Literal(len(numbers))).formula() is not None


def _times(factor: Expression, power: Expression) -> Expression:
    return power if factor == Literal(1) else factor * power


def _less_one(count: Expression) -> Expression:
    match count:
        case Literal(int(number)):
            return Literal(number - 1)
        case tree.Operation("-", (total, Literal(int(number)))):
            return total - (number + 1)
        case tree.Operation("+", (total, Literal(1))):
            return total
    return count - 1


def _rounded(rate: float) -> float:
    return float(f"{rate:.6g}")
