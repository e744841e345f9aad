"""Copies of the user's functions in which `float`, `math.cos` and the like take a symbol.

Nothing of the user's is changed. A copy may not change anything either, since a function that
keeps state is no function of the step.
"""

import builtins
import dis
import functools
import inspect
import itertools
import math
import types
from collections.abc import Callable, Collection
from enum import Enum
from typing import Any, NoReturn

import numpy as np
import torch

from ports.frameworks.torch.training.schedulers.symbols import Symbol, computed
from ports.graph.step_formulas import FUNCTIONS
from ports.graph.training import UnportableError


def _refuse_state(*_: object) -> NoReturn:
    raise UnportableError("it keeps state from one call to the next")


def _extreme(op: str) -> Callable[..., Any]:
    return lambda *values: functools.reduce(functools.partial(computed, op), values)


def _clip(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else computed("maximum", x, min)
    return x if max is None else computed("minimum", x, max)


def _interpolate(x: Any, places: Any, values: Any) -> Any:
    if x < places[0]:
        return values[0]
    for (a, at_a), (b, at_b) in itertools.pairwise(zip(places, values, strict=True)):
        if x < b:
            return at_a + (at_b - at_a) * (x - a) / (b - a)
    return values[-1]


def _log(x: Any, base: Any = None) -> Any:
    return computed("log", x) if base is None else computed("log", x) / computed("log", base)


# What the functions of these names in Python, NumPy and PyTorch do, where an argument is a symbol.
SYMBOLIC: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(computed, name) for name in FUNCTIONS if name.isidentifier()},
    **dict.fromkeys(("float", "float32", "float64", "tensor", "as_tensor"), lambda x: x),
    **dict.fromkeys(("pow", "power"), pow),
    **dict.fromkeys(("clip", "clamp"), _clip),
    "int": math.trunc,
    "round": round,
    "fabs": abs,
    "atan": functools.partial(computed, "arctan"),
    "min": _extreme("minimum"),
    "max": _extreme("maximum"),
    "log": _log,
    "interp": _interpolate,
    "isinstance": lambda x, kinds: isinstance(0, kinds) or isinstance(0.0, kinds),
}


def _taking_symbols(original: Any, symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def either(*args: Any, **kwargs: Any) -> Any:
        function = symbolic if any(isinstance(each, Symbol) for each in args) else original
        return function(*map(_original, args), **{k: _original(v) for k, v in kwargs.items()})

    return functools.update_wrapper(either, original, (), ())


def _original(value: Any) -> Any:
    """`float` is also an argument, as in `isinstance(x, (int, float))`."""
    if isinstance(value, tuple):
        return tuple(map(_original, value))
    return getattr(value, "__wrapped__", value) if inspect.isfunction(value) else value


REPLACEMENTS = {
    id(original): _taking_symbols(original, symbolic)
    for module in (builtins, math, np, torch)
    for name, symbolic in SYMBOLIC.items()
    if callable(original := vars(module).get(name))
}


class ReadOnlyList(list[Any]):
    __setitem__ = __delitem__ = append = extend = insert = pop = remove = _refuse_state


class ReadOnlyDict(dict[Any, Any]):
    __setitem__ = __delitem__ = pop = setdefault = update = _refuse_state  # type: ignore[assignment]


class Namespace(dict[str, Any]):
    """Globals or builtins, each rebound when it is first used."""

    def __init__(self, original: dict[str, Any], **own: Any) -> None:
        super().__init__(own)
        self.original = original

    def __missing__(self, name: str) -> Any:
        return rebound(self.original[name])


class Rebound:
    """A module or an object, with some attributes replaced and the others rebound."""

    _target: Any

    def __init__(self, target: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _target=target)

    def __getattr__(self, name: str) -> Any:
        if isinstance(static := inspect.getattr_static(self._target, name, None), property):
            return rebound(static.fget)(self)
        found = getattr(self._target, name)
        if inspect.ismethod(found) and found.__self__ is self._target:
            return types.MethodType(rebound(found.__func__), self)
        return rebound(found)

    __setattr__ = _refuse_state

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `super` and `isinstance`
        return type(self._target)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("__call__")(*args, **kwargs)

    def __len__(self) -> int:
        return len(self._target)

    def __bool__(self) -> bool:
        return bool(self._target)


def rebound(value: Any) -> Any:
    kind = type(value)
    if id(value) in REPLACEMENTS:
        return REPLACEMENTS[id(value)]
    if kind is types.FunctionType:
        return lambda *args, **kwargs: _copy(value)(*args, **kwargs)  # late, as it may call itself
    if kind is types.MethodType:
        return types.MethodType(rebound(value.__func__), rebound(value.__self__))
    if kind is functools.partial:
        return functools.partial(rebound(value.func), *value.args, **rebound(value.keywords))
    if kind in (list, tuple):
        return (ReadOnlyList if kind is list else tuple)(map(rebound, value))
    if kind is dict:
        return ReadOnlyDict({key: rebound(item) for key, item in value.items()})
    as_it_is = type, Enum, Collection, Symbol, Rebound, np.ufunc
    is_object = hasattr(value, "__dict__") and not issubclass(kind, as_it_is)
    return Rebound(value) if is_object else value


BUILTINS = Namespace(
    vars(builtins), __import__=lambda *args: rebound(__import__(*args)), next=_refuse_state
)


def _copy(function: types.FunctionType) -> types.FunctionType:
    code = function.__code__
    for step in dis.get_instructions(code):
        is_outer = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        if is_outer or step.opname == "STORE_GLOBAL":
            _refuse_state()
    closure = tuple(types.CellType(rebound(c.cell_contents)) for c in function.__closure__ or ())
    scope = Namespace(function.__globals__, __builtins__=BUILTINS)
    copy = types.FunctionType(code, scope, None, rebound(function.__defaults__), closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
