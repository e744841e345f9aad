"""Arithmetic multiplied out, so that two spellings of one formula are equal.

`0.5 * x * (1 + y)` and `(x + y * x) / 2` both become `0.5 x + 0.5 x y`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

from ports.graph.core import Node, Value
from ports.ops.idioms.matching import Surroundings, elementwise_name, is_close, number

Powers = frozenset[tuple[str, int]]  # the symbols of one term, each with its exponent

MAX_DEGREE = 4
MAX_VISITS = 200


class NotPolynomialError(Exception):
    """The steps do something else than add and multiply the known symbols."""


class Polynomial:
    def __init__(self, terms: Iterable[tuple[Powers, float]]) -> None:
        sums: dict[Powers, float] = defaultdict(float)
        for powers, coefficient in terms:
            sums[powers] += coefficient
        self.terms = {powers: total for powers, total in sums.items() if total}

    @classmethod
    def symbol(cls, name: str, exponent: int = 1) -> "Polynomial":
        return cls([(frozenset([(name, exponent)]), 1.0)])

    @classmethod
    def of(cls, item: "Polynomial | float") -> "Polynomial":
        return item if isinstance(item, Polynomial) else cls([(frozenset(), item)])

    @property
    def constant_term(self) -> float:
        return self.terms.get(frozenset(), 0.0)

    def __add__(self, other: "Polynomial | float") -> "Polynomial":
        return Polynomial([*self.terms.items(), *Polynomial.of(other).terms.items()])

    def __sub__(self, other: "Polynomial | float") -> "Polynomial":
        return self + Polynomial.of(other) * -1

    def __mul__(self, other: "Polynomial | float") -> "Polynomial":
        return Polynomial(
            (_product(ours, theirs), a * b)
            for ours, a in self.terms.items()
            for theirs, b in Polynomial.of(other).terms.items()
        )

    def __pow__(self, exponent: float) -> "Polynomial":
        """Negative exponents are only for a single term."""
        if exponent < 0 and len(self.terms) == 1:
            ((powers, coefficient),) = self.terms.items()
            inverse = frozenset((name, -power) for name, power in powers)
            return Polynomial([(inverse, 1 / coefficient)]) ** -exponent
        if exponent not in range(MAX_DEGREE + 1):
            raise NotPolynomialError
        return math.prod([self] * int(exponent), start=Polynomial.of(1))

    def equals(self, other: "Polynomial") -> bool:
        """But for the rounding of its coefficients."""
        return self.terms.keys() == other.terms.keys() and all(
            is_close(coefficient, other.terms[powers]) for powers, coefficient in self.terms.items()
        )


def _product(a: Powers, b: Powers) -> Powers:
    exponents = dict(a)
    for name, exponent in b:
        exponents[name] = exponents.get(name, 0) + exponent
        if not 0 < abs(exponents[name]) <= MAX_DEGREE:  # x / x is not 1 where x is zero
            raise NotPolynomialError
    return frozenset(exponents.items())


class Expansion:
    """Multiplies out the arithmetic that leads to a value, and keeps the steps that it passed."""

    def __init__(self, around: Surroundings, symbols: dict[Value, Polynomial]) -> None:
        self.around, self.symbols = around, symbols
        self.steps: list[Node] = []

    def attempt(self, value: Value) -> Polynomial | None:
        try:
            return self.expand(value)
        except NotPolynomialError:
            return None

    def gives(self, value: Value, expected: Polynomial) -> bool:
        found = self.attempt(value)
        return found is not None and found.equals(expected)

    def expand(self, value: Value) -> Polynomial:
        if value in self.symbols:
            return self.symbols[value]
        if (constant := number(value)) is not None:
            return Polynomial.of(constant)
        node = self.around.maker(value)
        if node is None or value.dtype != "float32" or len(self.steps) > MAX_VISITS:
            raise NotPolynomialError
        self.steps.append(node)
        return self.expand_step(node)

    def expand_step(self, node: Node) -> Polynomial:
        """An idiom that knows more steps than arithmetic extends this."""
        name = elementwise_name(node)
        if name == "Pow" and (exponent := number(node.inputs[1])) is not None:
            return self.expand(node.inputs[0]) ** exponent
        if name not in ARITHMETIC:
            raise NotPolynomialError
        return ARITHMETIC[name](*map(self.expand, node.inputs))


ARITHMETIC: dict[str, Callable[..., Polynomial]] = {
    "AddV2": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "RealDiv": lambda a, b: a * b**-1,
    "SquaredDifference": lambda a, b: (a - b) ** 2,
    "Neg": lambda a: a * -1,
    "Square": lambda a: a**2,
    "Reciprocal": lambda a: a**-1,
}
