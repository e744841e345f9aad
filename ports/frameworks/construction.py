"""What each framework's `construction.py` tells of how its models are made."""

import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ports.graph.core import Graph, Origin

Settings = dict[str, int | float]
# What a constructor left at each place in a model: a class, an attribute, a size or a length.
Outline = dict[tuple[str | int, ...], object]


class Construction(Protocol):
    PLUMBING: tuple[str, ...]  # arguments that are the framework's, and not the author's

    def is_stock(self, model: Any) -> bool: ...

    def make_like(self, model: Any, /, **arguments: Any) -> Any:
        """A new model of this one's class."""

    def copied(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Arguments that a constructor may change."""

    def watched(self, make: Callable[[], Any]) -> Any:
        """Makes a model, and records what the framework would forget of that."""

    def without_values(self) -> AbstractContextManager[object]:
        """Around a construction whose weights need only shapes."""

    def building_quickly(self) -> AbstractContextManager[object]:
        """Around the first call of a model that is only tried."""

    def recorded_arguments(self, model: Any) -> dict[str, Any]:
        """Those that the model is known to have been given."""

    def outline(self, model: Any) -> Outline: ...

    def knows_its_functions(self, model: Any) -> bool:
        """Whether plain functions joined its layers, and were watched."""

    def add_function_scopes(self, graph: Graph, model: Any) -> None:
        """Enter the calls of those functions in the model's graph."""

    def knows_its_settings(self, model: Any) -> bool: ...

    def settings_of(self, model: Any) -> dict[str | int, Settings]: ...

    def key_of(self, scope: Origin) -> str | int:
        """Where `settings_of` has this scope."""


def named_parameters(maker: Any) -> dict[str, inspect.Parameter]:
    """Those of a class's constructor, or of a function, that can be passed by name."""
    is_class = inspect.isclass(maker)
    try:
        parameters = list(
            inspect.signature(maker.__init__ if is_class else maker).parameters.values()
        )
    except ValueError:  # a built-in function may have no signature
        return {}
    if is_class:
        parameters = parameters[1:]
    return {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def is_plain(value: object) -> bool:
    """Whether it is only numbers, flags and text."""
    if isinstance(value, Mapping):
        return all(map(is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, numbers.Real | str)


def settings_among(kind: type, values: Mapping[str, Any]) -> Settings:
    """The numbers that are named as the parameters of this class, in their order."""
    found = {name: values.get(name) for name in named_parameters(kind)}
    return {name: python_number(value) for name, value in found.items() if is_number(value)}


def python_number(value: Any) -> int | float:
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def numbers_in(place: tuple[str | int, ...], value: object) -> Iterator[tuple[Any, object]]:
    """Entries of an outline, for an attribute that is a number or a list of them."""
    if is_number(value):
        yield place, python_number(value)
    elif isinstance(value, list | tuple) and value and all(map(is_number, value)):
        yield (*place, "length"), len(value)
        for index, item in enumerate(value):
            yield (*place, index), python_number(item)
