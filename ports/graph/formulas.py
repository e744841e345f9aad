"""A size as an exact function of the inputs' open axes.

A formula is a polynomial in one normal form, so two that were computed in different ways compare
equal. Its variables are open axes, and the quotients, minima and maxima of other formulas.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

FUNCTIONS: dict[str, Callable[[int, int], int]] = {"//": operator.floordiv, "min": min, "max": max}
Bounds = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    """An open axis of an input. Most inputs share the first axis of the first: the batch."""

    input: int
    axis: int

    @property
    def name(self) -> str:
        return f"input_{self.input}_axis_{self.axis}" if self.input or self.axis else "batch"


@dataclass(frozen=True)
class Unknown:
    """A size that varies in a way that we cannot state."""

    name: str


@dataclass(frozen=True)
class Counted(Unknown):
    """A size that follows the values in a tensor, as the length of `x[mask]` does."""


@dataclass(frozen=True)
class Applied:
    function: str
    a: "Formula"
    b: "Formula"

    @cached_property
    def name(self) -> str:
        return self.code(DEFAULT_NAMES)

    def __hash__(self) -> int:
        return hash(self.name)

    def code(self, names: "Names") -> str:
        if self.function in ("//", "%"):
            return f"(({self.a.code(names)}) {self.function} ({self.b.code(names)}))"
        function = names.get(self.function, self.function)
        return f"{function}({self.a.code(names)}, {self.b.code(names)})"


Variable = Axis | Unknown | Applied
Product = tuple[Variable, ...]
Names = Mapping[Axis | str, str]  # the code for each axis, and for `min` and `max`
Values = Mapping[Axis | Unknown, int]
DEFAULT_NAMES: Names = {}
BATCH = Axis(0, 0)


@dataclass(frozen=True)
class Formula:
    terms: tuple[tuple[Product, int], ...]  # each with its coefficient; the constant comes last

    @classmethod
    def of(cls, item: "Formula | Variable | int") -> "Formula":
        if isinstance(item, Formula):
            return item
        if isinstance(item, Axis | Unknown | Applied):
            return cls((((item,), 1),))
        return _sum({(): int(item)})

    @property
    def constant(self) -> int | None:
        """Its value, if it has no variables."""
        return None if any(product for product, _ in self.terms) else self.offset

    @property
    def offset(self) -> int:
        return dict(self.terms).get((), 0)

    def variables(self) -> Iterator[Variable]:
        """Nested ones too."""
        for product, _ in self.terms:
            for variable in product:
                yield variable
                if isinstance(variable, Applied):
                    yield from variable.a.variables()
                    yield from variable.b.variables()

    @cached_property
    def axes(self) -> list[Axis]:
        return [*dict.fromkeys(item for item in self.variables() if isinstance(item, Axis))]

    @cached_property
    def is_known(self) -> bool:
        return not any(isinstance(item, Unknown) for item in self.variables())

    @cached_property
    def follows_values(self) -> bool:
        return any(isinstance(item, Counted) for item in self.variables())

    def __add__(self, other: "Formula | int") -> "Formula":
        terms = dict(self.terms)
        for product, coefficient in Formula.of(other).terms:
            terms[product] = terms.get(product, 0) + coefficient
        return _sum(terms)

    def __neg__(self) -> "Formula":
        return self * -1

    def __sub__(self, other: "Formula | int") -> "Formula":
        return self + -other

    def __mul__(self, other: "Formula | int") -> "Formula":
        terms: Counter[Product] = Counter()
        for ours, a in self.terms:
            for theirs, b in Formula.of(other).terms:
                terms[tuple(sorted(ours + theirs, key=operator.attrgetter("name")))] += a * b
        return _sum(terms)

    def __mod__(self, other: "Formula | int") -> "Formula":
        return self - self // other * other

    def __floordiv__(self, other: "Formula | int") -> "Formula":
        a, b = _cancelled(self, Formula.of(other))
        if (divisor := b.constant) is None:
            return _exact_quotient(a, b) or Formula.of(Applied("//", a, b))
        if divisor < 0:
            return -a // -b
        whole = _sum({p: c // divisor for p, c in a.terms if not p or c % divisor == 0})
        rest = a - whole * divisor
        if rest.constant is not None:
            return whole
        match (rest - rest.offset).terms:
            case [((Applied("//", inner, step),), 1)] if step.constant:  # a stride after a stride
                return whole + (inner + step * rest.offset) // (step * divisor)
        return whole + Formula.of(Applied("//", rest, b))

    def divided_up(self, other: "Formula | int") -> "Formula":
        return (self + other - 1) // other

    def at(self, values: Values) -> int:
        def value(variable: Variable) -> int:
            if not isinstance(variable, Applied):
                return values[variable]
            a, b = variable.a.at(values), variable.b.at(values)
            return 0 if (variable.function, b) == ("//", 0) else FUNCTIONS[variable.function](a, b)

        return sum(c * math.prod(map(value, product)) for product, c in self.terms)

    def bounds(self, least: Values) -> Bounds:
        """Limits that it stays within, where each axis has at least that length, or else 1."""
        if split := self._with_remainder():
            rest, times, quotient = split
            low, high = rest.bounds(least)
            most = times * (quotient.b.offset - 1)
            return low + min(most, 0), high + max(most, 0)
        low = high = 0
        for product, coefficient in self.terms:
            term: Bounds = coefficient, coefficient
            for variable in product:
                corners = [a * b if a and b else 0 for a in term for b in _bounds(variable, least)]
                term = min(corners), max(corners)
            low, high = low + term[0], high + term[1]
        return low, high

    def _with_remainder(self) -> "tuple[Formula, int, Applied] | None":
        """As `rest + times * (a % b)`, with the quotient `a // b`, where that is shorter."""
        for product, coefficient in self.terms:
            match product:
                case [Applied("//", a, b) as quotient] if b.constant:
                    times, left = divmod(-coefficient, b.constant)
                    rest = self - (a - b * Formula.of(quotient)) * times
                    if (
                        not left
                        and len((rest - rest.offset).terms) < len((self - self.offset).terms) - 1
                    ):
                        return rest, times, quotient
        return None

    def readable_terms(self) -> list[tuple[Product, int]]:
        """Its terms, with `a % b` in place of `a - b * (a // b)`. Only for writing it out."""
        if not (split := self._with_remainder()):
            return list(self.terms)
        rest, times, quotient = split
        return [((Applied("%", quotient.a, quotient.b),), times), *rest.terms]

    def sides(self, names: Names) -> tuple[str, str]:
        """The code of its positive terms, and of its negative ones without their sign."""
        terms = [([_code(v, names) for v in product], c) for product, c in self.readable_terms()]
        positive, negative = list[str](), list[str]()
        for factors, coefficient in terms:
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            (positive if coefficient > 0 else negative).append(" * ".join(factors))
        return " + ".join(positive) or "0", " + ".join(negative) or "0"

    def code(self, names: Names = DEFAULT_NAMES) -> str:
        positive, negative = self.sides(names)
        if negative == "0":
            return positive
        return f"-({negative})" if positive == "0" else f"{positive} - ({negative})"


UNKNOWN = Formula.of(Unknown("unknown"))


def smaller(a: Formula, b: Formula, least: Values) -> Formula:
    low, high = (a - b).bounds(least)
    if high <= 0:
        return a
    return b if low >= 0 else _either("min", a, b)


def larger(a: Formula, b: Formula, least: Values) -> Formula:
    low, high = (a - b).bounds(least)
    if high <= 0:
        return b
    return a if low >= 0 else _either("max", a, b)


def _either(function: str, a: Formula, b: Formula) -> Formula:
    for outer, other in ((a, b), (b, a)):
        match outer.terms:
            case [((Applied() as inner,), 1)] if inner.function != "//":
                if other in (inner.a, inner.b):  # max(a, max(a, b)), and max(a, min(a, b))
                    return outer if inner.function == function else other
    return Formula.of(Applied(function, *sorted((a, b), key=Formula.code, reverse=True)))


def _sum(terms: Mapping[Product, int]) -> Formula:
    def order(term: tuple[Product, int]) -> tuple[int, list[str]]:
        return -len(term[0]), [variable.name for variable in term[0]]

    return Formula(tuple(sorted((term for term in terms.items() if term[1]), key=order)))


def _cancelled(a: Formula, b: Formula) -> tuple[Formula, Formula]:
    """Without the factors that all their terms share."""
    terms = a.terms + b.terms
    number = math.gcd(*(coefficient for _, coefficient in terms))
    shared = Counter(terms[0][0])
    for product, _ in terms:
        shared &= Counter(product)

    def reduced(formula: Formula) -> Formula:
        return _sum({(*(Counter(p) - shared).elements(),): c // number for p, c in formula.terms})

    return reduced(a), reduced(b)


def _exact_quotient(a: Formula, b: Formula) -> Formula | None:
    """Long division, where it leaves nothing over."""
    quotient, (leading, divisor) = Formula.of(0), b.terms[0]
    while a.terms:
        product, coefficient = a.terms[0]
        if coefficient % divisor or Counter(leading) - Counter(product):
            return None
        step = _sum({(*(Counter(product) - Counter(leading)).elements(),): coefficient // divisor})
        quotient, a = quotient + step, a - step * b
    return quotient


def _bounds(variable: Variable, least: Values) -> Bounds:
    if isinstance(variable, Axis):
        return least.get(variable, 1), math.inf
    if isinstance(variable, Unknown):
        return 0, math.inf
    (a_low, a_high), (b_low, b_high) = variable.a.bounds(least), variable.b.bounds(least)
    if variable.function != "//":
        choose = min if variable.function == "min" else max
        return choose(a_low, b_low), choose(a_high, b_high)
    if b_low == b_high:
        low, high = (end if math.isinf(end) else end // b_low for end in (a_low, a_high))
        return low, high
    return (0, a_high) if a_low >= 0 and b_low >= 0 else (-math.inf, math.inf)


def _code(variable: Variable, names: Names) -> str:
    if isinstance(variable, Applied):
        return variable.name if names is DEFAULT_NAMES else variable.code(names)
    return names.get(variable, variable.name) if isinstance(variable, Axis) else variable.name
