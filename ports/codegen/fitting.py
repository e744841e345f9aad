"""Finding the formula that gives a column of numbers from other columns: `width // heads`."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ports.codegen.tree import Expression, call, expression, operation

Column = tuple[float, ...]  # a number for each row
MAX_COST = 4  # a formula's cost is the count of its names and constants
USUAL_STRIDES = (2, 4, 8, 16, 32)  # as in `(image_size // 16) ** 2`
ROUNDED_UP_DIVISORS = (2, 4, 8)  # as in `(width + 1) // 2`
MAX_DOUBLINGS = 12  # as in `width * 2**depth`
FLOAT32_DIGITS = 1e-6


@dataclass(frozen=True)
class Term:
    code: Expression
    values: Column


class Fitter:
    def __init__(self, known: dict[Expression, Column]) -> None:
        """Of two formulas that fit, the cheaper wins, and then the one of earlier columns."""
        self.columns = _distinct(Term(code, values) for code, values in known.items())

    def fit(self, values: Column) -> Expression | None:
        # Enough constants would fit anything, so a formula may cost no more than there are rows.
        rows = len({*zip(values, *(term.values for term in self.columns), strict=True)})
        for cost in range(1, min(rows, MAX_COST) + 1):
            for term in self._costing(cost, values):
                if all(map(_is_close, term.values, values)):
                    return term.code
        return None

    def _costing(self, cost: int, wanted: Column) -> Iterator[Term]:
        for term in self._terms(cost - 1):
            yield from _with_a_constant(term, wanted)
        for term in self._terms(cost - 2):
            yield from _with_two_constants(term, wanted)
        plain = self._terms(cost)
        yield from plain
        if not all(isinstance(value, int) for value in wanted):
            yield from (root for term in plain for root in _roots(term))

    def _terms(self, cost: int) -> list[Term]:
        if cost == 1:
            return self._singles
        if cost == 2:
            return self._pairs
        return self._triples if cost == 3 else []

    @functools.cached_property
    def _singles(self) -> list[Term]:
        return [*self.columns, *map(_squared, self.columns), *self._powers_of_two]

    @functools.cached_property
    def _powers_of_two(self) -> list[Term]:
        return [
            _applied(term, operation("**", 2, term.code), lambda value: 2**value)
            for term in self.columns
            if all(value in range(MAX_DOUBLINGS) for value in term.values)
        ]

    @functools.cached_property
    def _pairs(self) -> list[Term]:
        pairs = list(_combined(self.columns, self._singles))
        for term, stride in itertools.product(self.columns, USUAL_STRIDES):
            if all(isinstance(value, int) for value in term.values):
                pairs.append(_applied(term, term.code // stride, stride.__rfloordiv__))
        return _distinct(itertools.chain(pairs, map(_squared, pairs)))

    @functools.cached_property
    def _triples(self) -> list[Term]:
        return _distinct(_combined(self._pairs, self.columns))


def _is_close(ours: float, wanted: float) -> bool:
    if isinstance(wanted, int):
        return isinstance(ours, int) and ours == wanted
    return math.isclose(ours, wanted, rel_tol=FLOAT32_DIGITS)


def _distinct(terms: Iterator[Term]) -> list[Term]:
    """Without those that are constant, or that an earlier one equals."""
    found: dict[Column, Term] = {}
    for term in terms:
        if len({*term.values}) > 1:
            found.setdefault(term.values, term)
    return list(found.values())


def _applied(term: Term, code: Expression, function: Callable[..., float]) -> Term:
    return Term(code, tuple(map(function, term.values)))


def _squared(term: Term) -> Term:
    return _applied(term, operation("**", term.code, 2), lambda value: value**2)


def _combined(left: list[Term], right: list[Term]) -> Iterator[Term]:
    for a, b in itertools.product(left, right):
        if any(part == b.code for part in a.code.walk()):  # `(n + n + n) // 5` fits by chance
            continue
        pairs = list(zip(a.values, b.values, strict=True))
        products = tuple(x * y for x, y in pairs)
        if all(isinstance(product, int) for product in products):
            yield Term(a.code * b.code, products)
        else:
            yield Term(call("int", a.code * b.code), tuple(map(int, products)))
        if all(b.values):
            yield Term(operation("//", a.code, b.code), tuple(x // y for x, y in pairs))
        yield Term(a.code + b.code, tuple(x + y for x, y in pairs))
        yield Term(a.code - b.code, tuple(x - y for x, y in pairs))


def _roots(term: Term) -> Iterator[Term]:
    """Scales, as attention and embeddings have them, and the complement of a rate."""
    yield _applied(term, operation("-", 1, term.code), lambda value: 1 - value)
    if min(term.values) > 0:
        yield _applied(term, operation("**", term.code, 0.5), lambda value: value**0.5)
        yield _applied(term, operation("**", term.code, -0.5), lambda value: value**-0.5)
        yield _applied(term, operation("/", 1, term.code), lambda value: 1 / value)


def _with_a_constant(term: Term, wanted: Column) -> Iterator[Term]:
    have, want = max(zip(term.values, wanted, strict=True))
    if not (have and want):
        return
    if not isinstance(want, int):
        for base in (term, *_roots(term)):
            if divisor := base.values[term.values.index(have)]:
                ratio = float(f"{want / divisor:.7g}")
                yield _applied(base, expression(ratio) * base.code, ratio.__mul__)
    elif isinstance(have, int):
        if want % have == 0 and want // have > 0:
            yield _applied(term, expression(want // have) * term.code, (want // have).__mul__)
        if (divisor := have // want) > 1:
            yield _applied(term, operation("//", term.code, divisor), divisor.__rfloordiv__)
        yield _plus(term, want - have)


def _with_two_constants(term: Term, wanted: Column) -> Iterator[Term]:
    rows = list(zip(term.values, wanted, strict=True))
    for divisor in ROUNDED_UP_DIVISORS if isinstance(term.values[0], int) else ():
        raised = _plus(term, divisor - 1)
        yield _applied(raised, raised.code // divisor, divisor.__rfloordiv__)
    (low, at_low), (high, at_high) = min(rows), max(rows)
    if all(isinstance(value, int) for row in rows for value in row):
        slope, left = divmod(at_high - at_low, high - low)
        if slope > 1 and not left:
            scaled = _applied(term, expression(slope) * term.code, lambda value: slope * value)
            yield _plus(scaled, at_low - slope * low)


def _plus(term: Term, offset: float) -> Term:
    code = term.code + offset if offset > 0 else term.code - -offset
    return _applied(term, code, lambda value: value + offset)
