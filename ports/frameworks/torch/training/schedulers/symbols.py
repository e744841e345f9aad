"""Reading a Python function of the step, by running it on a symbol along each of its paths."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ports.graph.step_formulas import STEP, Number, StepFormula, apply, at, threshold
from ports.graph.training import UnportableError

MAX_PATHS, MAX_DECISIONS = 1024, 100
MAX_INDEX = 64  # each index into a list is a path
# What a function raises where its schedule ends. Any other error may be the symbol's doing.
ENDINGS = (AssertionError, IndexError, RuntimeError, ValueError, ZeroDivisionError)


class LargeIndexError(UnportableError):
    def __init__(self) -> None:
        super().__init__(f"it uses the step as a count or an index of more than {MAX_INDEX}")


@dataclass
class Path:
    """The answers to a function's questions. It gives these first, and then says yes."""

    answers: list[bool]
    asked: dict[Number, bool] = field(default_factory=dict)
    first: int = 0  # the steps that can take this path
    end: float = math.inf

    def decide(self, condition: Number) -> bool:
        if not isinstance(condition, StepFormula):
            return bool(condition)
        if condition not in self.asked:
            if (place := len(self.asked)) == MAX_DECISIONS:
                raise UnportableError("it loops for as long as the step says")
            self.asked[condition] = self.answers[place] if place < len(self.answers) else True
        return self.asked[condition]

    def is_less(self, a: Number, b: Number) -> bool:
        match a:
            case StepFormula("minimum", (x, y)):
                return self.is_less(x, b) or self.is_less(y, b)
            case StepFormula("maximum", (x, y)):
                return self.is_less(x, b) and self.is_less(y, b)
        if not (change := threshold(apply("-", a, b)) or threshold(StepFormula("-", (a, b)))):
            return self.decide(apply("<", a, b))
        step, holds_before = change
        if self.first < step < self.end:
            if self.decide(apply("<", STEP, step)):
                self.end = step
            else:
                self.first = step
        return (self.end <= step) == holds_before

    def is_equal(self, a: Number, b: Number) -> bool:
        if threshold(apply("-", a, b)) and threshold(apply("-", b, a)):
            return not (self.is_less(a, b) or self.is_less(b, a))
        return self.decide(apply("equal", a, b))


def number(value: Any) -> Number:
    if isinstance(value, Symbol):
        return value.formula
    value = value.item() if hasattr(value, "item") else value  # of NumPy or PyTorch
    if not isinstance(value, int | float):
        raise UnportableError(f"it computes with a {type(value).__name__}")
    return int(value) if isinstance(value, int) else float(value)


def computed(op: str, *operands: Any) -> Any:
    result = apply(op, *map(number, operands))
    if not isinstance(result, StepFormula):
        return result
    return Symbol(result, next(each.path for each in operands if isinstance(each, Symbol)))


def _operator(op: str) -> tuple[Any, Any]:
    return lambda *operands: computed(op, *operands), lambda b, a: computed(op, a, b)


class Symbol:
    """A number that depends on the step. A comparison of one gives the answer of its path."""

    __array_ufunc__ = None  # so NumPy's numbers leave their arithmetic to us

    def __init__(self, formula: Number, path: Path) -> None:
        self.formula, self.path = formula, path

    __add__, __radd__ = _operator("+")
    __sub__, __rsub__ = _operator("-")
    __mul__, __rmul__ = _operator("*")
    __truediv__, __rtruediv__ = _operator("/")
    __floordiv__, __rfloordiv__ = _operator("//")
    __mod__, __rmod__ = _operator("%")
    __pow__, __rpow__ = _operator("**")
    __neg__, __abs__ = _operator("negative")[0], _operator("abs")[0]
    __floor__, __ceil__ = _operator("floor")[0], _operator("ceil")[0]

    def __pos__(self) -> "Symbol":
        return self

    item = __pos__

    def __trunc__(self) -> Any:
        if threshold(self.formula):
            return computed("ceil" if self < 0 else "floor", self)
        return computed("trunc", self)

    def __round__(self, digits: int = 0) -> Any:
        return computed("round", self * 10**digits) / 10**digits

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __lt__(self, other: Any) -> bool:
        return self.path.is_less(self.formula, number(other))

    def __gt__(self, other: Any) -> bool:
        return self.path.is_less(number(other), self.formula)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: object) -> bool:
        return other is not None and self.path.is_equal(self.formula, number(other))

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        for index in range(MAX_INDEX):
            if self < index + 1:
                return index
        raise LargeIndexError

    def __float__(self) -> NoReturn:
        raise UnportableError("it passes the step to a function that cannot be followed")

    def __int__(self) -> NoReturn:
        self.__float__()

    def __hash__(self) -> NoReturn:
        raise UnportableError("it looks the step up in a dict or a set")


def traced(function: Callable[[Symbol], Sequence[Any]]) -> list[Number]:
    """A formula for each number that the function gives."""
    runs, ending = 0, "it raises"

    def below(answers: list[bool]) -> list[Number] | None:
        """What the paths that begin with these answers give, or None if they all raise."""
        nonlocal runs, ending
        if (runs := runs + 1) > MAX_PATHS:
            raise UnportableError("it has too many branches")
        path, found = Path(answers), None
        try:
            found = [*map(number, function(Symbol(STEP, path)))]
        except UnportableError:
            raise
        except ENDINGS as error:
            ending = f"it raises {type(error).__name__}: {error}"
        except Exception as error:
            raise UnportableError(f"it raises {type(error).__name__}: {error}") from error
        conditions, given = list(path.asked), list(path.asked.values())
        for place in reversed(range(len(answers), len(conditions))):
            try:
                otherwise = below([*given[:place], False])
            except LargeIndexError:
                if found is not None:  # or the list has ended already
                    raise
                otherwise = None
            found = _either(conditions[place], found, otherwise)
        return found

    if (formulas := below([])) is None:
        raise UnportableError(ending)
    return formulas


def _either(
    condition: Number, then: list[Number] | None, otherwise: list[Number] | None
) -> list[Number] | None:
    match condition, then, otherwise:
        case StepFormula("<", (StepFormula("step"), int(end))), list(before), None:
            # Past the end of a schedule, its last values stay.
            otherwise = [apply("maximum", at(each, end - 1), 0.0) for each in before]
    if then is None or otherwise is None:
        return then or otherwise
    return [apply("where", condition, a, b) for a, b in zip(then, otherwise, strict=True)]
