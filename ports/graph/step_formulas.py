"""A number as a formula of a scheduler's step, such as a learning rate.

A port computes it in float32. So wherever a formula jumps, `apply` restates the jump in whole
numbers if it can: `step / 30 < 0.1` becomes `step < 3`, and `int(step / 10)` is `step // 10`.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

MAX_SLOPE = 100  # of a whole multiple of the step, which must stay within int32


@dataclass(frozen=True)
class StepFormula:
    op: str  # a key of FUNCTIONS, or "step", "argument" or "sum"
    operands: tuple["Number", ...] = ()
    name: str = ""  # of an argument
    term: "Number" = 0  # of a sum, which adds it up for the steps from one to its operand


Number = StepFormula | float
STEP = StepFormula("step")

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv,
    "//": operator.floordiv, "%": operator.mod, "**": operator.pow,
    "<": operator.lt, "equal": operator.eq,
    "where": lambda condition, a, b: a if condition else b,
    "negative": operator.neg, "abs": abs, "minimum": min, "maximum": max,
    "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "round": round,
    "sqrt": math.sqrt, "exp": math.exp, "expm1": math.expm1,
    "log": math.log, "log1p": math.log1p, "log2": math.log2, "log10": math.log10,
    "sin": math.sin, "cos": math.cos, "tan": math.tan, "tanh": math.tanh, "arctan": math.atan,
}  # fmt: skip


def apply(op: str, *operands: Number) -> Number:
    if not any(isinstance(each, StepFormula) for each in operands):
        return FUNCTIONS[op](*operands)
    subject: tuple[Any, ...] = op, *operands
    match subject:
        case ("+" | "-", x, 0) | ("+", 0, x) | ("*" | "/" | "**", x, 1) | ("*", 1, x):
            return x
        case "where", condition, a, b if a == b or not isinstance(condition, StepFormula):
            return a if condition else b
        case "floor" | "ceil" | "trunc" | "round", x if is_whole(x):
            return x
        case "floor", x if ratio := _as_ratio(x):
            return apply("//", *ratio)
        case "ceil", x if ratio := _as_ratio(x):
            return apply("//", apply("+", ratio[0], ratio[1] - 1), ratio[1])
        case "//", x, n if not (is_whole(x) and is_whole(n)):
            return apply("floor", apply("/", x, n))
        case "%", x, n if not (is_whole(x) and is_whole(n)):
            if not isinstance(n, StepFormula) and (ratio := _as_ratio(apply("/", x, n))):
                return apply("*", apply("/", apply("%", *ratio), ratio[1]), n)
    return StepFormula(op, operands)


def is_whole(x: Number) -> bool:
    """Whether integer arithmetic gives it, and cannot overflow."""
    match x:
        case StepFormula("step"):
            return True
        case StepFormula("+" | "-", operands):
            return all(map(is_whole, operands))
        case StepFormula("//" | "%", (a, int(n))):
            return is_whole(a) and n > 0
        case StepFormula("*", (int(n), a) | (a, int(n))):
            return is_whole(a) and abs(n) <= MAX_SLOPE
    return isinstance(x, int) and abs(x) < 2**30


@functools.lru_cache(4096)  # each path through a function asks the same questions
def threshold(difference: Number) -> tuple[int, bool] | None:
    """The step at which `difference < 0` changes, and whether it holds before that step."""
    match difference:
        case StepFormula("-", (StepFormula("//", (x, int(n))), int(limit) | float(limit))) if n > 0:
            return threshold(apply("-", x, math.ceil(limit) * n))
        case StepFormula("-", (int(limit) | float(limit), StepFormula("//", (x, int(n))))) if n > 0:
            last = (math.floor(limit) + 1) * n - 1  # at which the quotient is within the limit
            return threshold(apply("-", last, x)) if is_whole(x) else None
    if not (line := _line(difference)) or not line[0]:
        return None
    root = -line[1] / line[0]
    return (math.ceil(root), True) if line[0] > 0 else (math.floor(root) + 1, False)


def _line(x: Number) -> tuple[Fraction, Fraction] | None:
    """Its slope and its value at step zero, if it is a straight line."""
    if not isinstance(x, StepFormula):
        return (Fraction(0), Fraction(str(x))) if math.isfinite(x) else None
    if x == STEP:
        return Fraction(1), Fraction(0)
    match x.op, *map(_line, x.operands):
        case "+" | "-", (a, b), (c, d):
            return FUNCTIONS[x.op](a, c), FUNCTIONS[x.op](b, d)
        case "*", (a, b), (c, d) if not (a and c):
            return a * d + b * c, b * d
        case "/", (a, b), (0, d) if d:
            return a / d, b / d
    return None


def _as_ratio(x: Number) -> tuple[Number, int] | None:
    """As a whole formula over a whole number."""
    if not (line := _line(x)):
        return None
    below = math.lcm(line[0].denominator, line[1].denominator)
    slope, first = (int(part * below) for part in line)
    above = apply("-" if first < 0 else "+", apply("*", slope, STEP), abs(first))
    return (above, below) if is_whole(above) and is_whole(below) else None


def at(x: Number, step: float, arguments: Mapping[str, float] | None = None) -> Number:
    """Its value at this step. That is a number, unless it has arguments that are not given."""
    match x:
        case StepFormula("step"):
            return step
        case StepFormula("argument"):
            return (arguments or {}).get(x.name, x)
        case StepFormula("where", (condition, a, b)):
            if not isinstance(holds := at(condition, step, arguments), StepFormula):
                return at(a if holds else b, step, arguments)  # the other side may have no value
        case StepFormula("sum", (last,)):
            count: Any = at(last, step)
            terms: Any = (at(x.term, each) for each in range(1, count + 1))
            return math.fsum(terms)
    if isinstance(x, StepFormula):
        return apply(x.op, *(at(each, step, arguments) for each in x.operands))
    return x


def parts(x: Number) -> Iterator[Number]:
    """Itself, and every formula and number in it."""
    yield x
    if isinstance(x, StepFormula):
        for each in (*x.operands, x.term):
            yield from parts(each)
