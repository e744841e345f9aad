"""The objects that a model's Python gets in place of open sizes.

They are no subclass of `int`, which Python would read without asking. So every use is seen:
arithmetic gives another symbol, and a comparison or a conversion leaves a guard.
"""

import builtins
import math
import numbers
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partialmethod
from typing import Any, NoReturn, Self

import numpy as np
import torch

from ports.frameworks.torch.guards import Guards, caller
from ports.graph.formulas import Formula
from ports.graph.signature import Condition

SIGNS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%"}
RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
BINARY = (*SIGNS, "truediv", "pow", "and", "or", "xor", "lshift", "rshift")
MAX_EXACT_DENOMINATOR = 1024  # of a float such as 0.25, whose product with a size is not rounded

Shadows = list[tuple[dict[str, Any], str]]  # a module's globals, and the builtin to hide in them


class NeedsShadow(BaseException):
    """The model called `len`, `int` or `float`, which can give no symbol. Run it again."""

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self.shadow = namespace, name


def ask_for_shadow(name: str, guards: Guards) -> None:
    frame = None if guards.assumed else caller()
    if frame and name in frame.f_code.co_names and name not in frame.f_globals:
        raise NeedsShadow(frame.f_globals, name)


class Symbol:
    """What a symbol cannot follow, it does as a plain number."""

    guards: Guards

    @property
    def sample(self) -> float:
        """Its value in this run, for our own use."""
        raise NotImplementedError

    def fixed(self) -> float:
        """Its value in this run, for the model's use."""
        raise NotImplementedError

    @property
    def node(self) -> NoReturn:
        """PyTorch asks for this in the few functions that we cannot listen to."""
        self.fixed()
        raise TypeError("this function takes no open size")

    def plainly(self, name: str, swap: bool, other: object) -> Any:
        if not isinstance(other, numbers.Real):
            return NotImplemented
        a, b = self.fixed(), other.fixed() if isinstance(other, Symbol) else other
        return getattr(operator, f"__{name}__")(*((b, a) if swap else (a, b)))

    def __int__(self) -> int:
        ask_for_shadow("int", self.guards)
        return int(self.fixed())

    def __float__(self) -> float:
        ask_for_shadow("float", self.guards)
        return float(self.fixed())

    # As for PyTorch's own symbols. Libraries such as einops then do without their caches.
    __hash__ = None  # type: ignore[assignment]

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return repr(self.sample)

    def __format__(self, specification: str) -> str:
        return format(self.sample, specification)


for _name in BINARY:
    setattr(Symbol, f"__{_name}__", partialmethod(Symbol.plainly, _name, False))
    setattr(Symbol, f"__r{_name}__", partialmethod(Symbol.plainly, _name, True))
for _name in RELATIONS:
    setattr(Symbol, f"__{_name}__", partialmethod(Symbol.plainly, _name, False))


class Length(Symbol, torch.SymInt):  # type: ignore[misc]
    """An open size. `recipe` is a tensor and its axis, or a sign and its two operands.

    The axis is None where the size is the tensor's value.
    """

    __class__ = int  # type: ignore[assignment]  # for `isinstance(n, int)`

    def __init__(self, guards: Guards, formula: Formula, *recipe: Any) -> None:
        self.guards, self.formula, self.recipe = guards, formula, recipe

    @property
    def sample(self) -> int:
        return self.formula.at(self.guards.lengths)

    def fixed(self) -> int:
        return self.guards.fix(self.formula)

    def __index__(self) -> int:
        if self.guards.tracer:
            ask_for_shadow("range", self.guards)
        return self.fixed()

    def compute(self, name: str, swap: bool, other: Any) -> Any:
        if name == "mul" and (ratio := _ratio(other)) and not _is_whole(other):
            return Quotient(self * ratio.numerator, ratio.denominator, self.guards)
        if not self._follows(other):
            return self.plainly(name, swap, other)
        a, b = (_whole(other), self) if swap else (self, _whole(other))
        if name in ("floordiv", "mod") and b == 0:
            raise ZeroDivisionError("integer division or modulo by zero")
        formula = getattr(operator, name)(formula_of(a), formula_of(b))
        if formula.constant is not None:
            return formula.constant
        return Length(self.guards, formula, SIGNS[name], a, b)

    def compare(self, name: str, other: Any) -> bool:
        if type(other) is float and math.isfinite(other) and name not in ("eq", "ne"):
            other = math.ceil(other) if name in ("lt", "ge") else math.floor(other)
        if not self._follows(other):
            return self.plainly(name, False, other)
        condition = Condition.that(self.formula, RELATIONS[name], formula_of(other))
        return self.guards.decide(condition, self, RELATIONS[name], _whole(other))

    def _follows(self, other: object) -> bool:
        return other.guards is self.guards if type(other) is Length else _is_whole(other)

    def __truediv__(self, other: object) -> Any:
        if type(other) is Length and self._follows(other):
            return Quotient(self, other, self.guards)
        if ratio := _ratio(other):
            return Quotient(self * ratio.denominator, ratio.numerator, self.guards)
        return self.plainly("truediv", False, other)

    def __pow__(self, other: object) -> Any:
        if type(other) is int and other > 0:
            return math.prod([self] * other)
        return self.plainly("pow", False, other)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __bool__(self) -> bool:
        return self.compare("ne", 0)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __pos__(self) -> Self:
        return self

    __ceil__ = __floor__ = __trunc__ = __round__ = __pos__  # type: ignore[assignment]


for _name in SIGNS:
    setattr(Length, f"__{_name}__", partialmethod(Length.compute, _name, False))
    setattr(Length, f"__r{_name}__", partialmethod(Length.compute, _name, True))
for _name in RELATIONS:
    setattr(Length, f"__{_name}__", partialmethod(Length.compare, _name))


class Quotient(Symbol, torch.SymFloat):  # type: ignore[misc]
    """`n / 4`, which is a size again once it is rounded."""

    __class__ = float  # type: ignore[assignment]

    def __init__(self, numerator: Any, denominator: Any, guards: Guards) -> None:
        self.numerator, self.denominator, self.guards = numerator, denominator, guards

    @property
    def sample(self) -> float:
        return sample_of(self.numerator) / sample_of(self.denominator)

    def fixed(self) -> float:
        return operator.index(self.numerator) / operator.index(self.denominator)

    def __bool__(self) -> bool:
        return bool(self.numerator)

    def __floor__(self) -> Any:
        return self.numerator // self.denominator

    def __ceil__(self) -> Any:
        return -(-self.numerator // self.denominator)

    def __trunc__(self) -> Any:
        return math.floor(self) if self.numerator * self.denominator >= 0 else math.ceil(self)

    def __round__(self, digits: Any = None) -> Any:
        return round(self.fixed(), digits)


def _is_whole(item: object) -> bool:
    return isinstance(item, numbers.Integral) and not isinstance(item, Symbol)


def _whole(item: Any) -> Any:
    return item if isinstance(item, Symbol) else int(item)


def _ratio(item: Any) -> Fraction | None:
    if _is_whole(item) or (type(item) is float and math.isfinite(item)):
        ratio = Fraction(item if type(item) is float else int(item))
        return ratio if ratio.denominator <= MAX_EXACT_DENOMINATOR else None
    return None


def formula_of(size: Any) -> Formula:
    return size.formula if type(size) is Length else Formula.of(size)


def sample_of(item: Any) -> Any:
    return item.sample if isinstance(item, Symbol) else item


def _shadow_type(builtin: type, convert: Callable[[Any], Any]) -> type:
    """A class that converts symbols in its own way, and otherwise passes for the builtin."""

    class Passing(type):
        dtype = np.dtype(builtin)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and isinstance(args[0], Symbol):
                return convert(args[0])
            return builtin(*args, **kwargs)

        def __instancecheck__(cls, item: object) -> bool:
            return isinstance(item, builtin)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, builtin)

        def __eq__(cls, other: object) -> bool:
            return other is builtin or other is cls

        def __hash__(cls) -> int:
            return hash(builtin)

    return Passing(builtin.__name__, (builtin,), {})


def _len(item: Any) -> Any:
    if hasattr(type(item), "open_length"):
        return item.open_length
    return item.shape[0] if isinstance(item, torch.Tensor) and item.dim() else builtins.len(item)


SHADOWS: dict[str, object] = {
    "len": _len,
    "int": _shadow_type(int, math.trunc),
    "float": _shadow_type(float, lambda size: size / 1 if type(size) is Length else size),
}


@contextmanager
def shadowed(shadows: Shadows) -> Iterator[None]:
    """On anything but a symbol these act as the builtins do, so other threads see no change."""
    try:
        for namespace, name in shadows:
            namespace[name] = SHADOWS[name]
        yield
    finally:
        for namespace, name in shadows:
            namespace.pop(name, None)
