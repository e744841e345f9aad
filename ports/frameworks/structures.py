"""Models take and give tensors in lists, tuples and dicts. We work with flat lists."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ports.errors import PortsError
from ports.graph.core import Value


def flatten(structure: Any) -> list[Any]:
    """The leaves. A dict keeps its own order."""
    if isinstance(structure, dict | list | tuple):
        items = structure.values() if isinstance(structure, dict) else structure
        return [leaf for item in items for leaf in flatten(item)]
    return [structure]


def mapped(function: Callable[..., Any], structure: Any, *alike: Any) -> Any:
    """The structure with `function` applied to each leaf, and to the same leaf of any others."""
    if isinstance(structure, dict):
        return {k: mapped(function, v, *(a[k] for a in alike)) for k, v in structure.items()}
    if isinstance(structure, slice):
        ends = [(s.start, s.stop, s.step) for s in (structure, *alike)]
        return slice(*mapped(function, *ends))
    if isinstance(structure, list | tuple):
        items = [mapped(function, *row) for row in zip(structure, *alike, strict=True)]
        return items if isinstance(structure, list) else tuple(items)
    return function(structure, *alike)


def output_keys(outputs: object) -> list[str] | None:
    """The keys, where a model gives a plain dict of tensors."""
    nested = dict | list | tuple
    if isinstance(outputs, dict) and not any(isinstance(y, nested) for y in outputs.values()):
        return [str(key) for key, output in outputs.items() if output is not None]
    return None


@dataclass(frozen=True)
class Naming:
    """The names of a model's inputs or outputs, in their flat order."""

    names: list[str] = field(default_factory=list)
    keyed: bool = False  # callers go by these names, and not by position

    @classmethod
    def of(
        cls, structure: object, counts: Callable[[Any], bool] = lambda leaf: leaf is not None
    ) -> "Naming":
        leaves = zip(_paths(structure), flatten(structure), strict=True)
        names = ["/".join(path) for path, leaf in leaves if counts(leaf)]
        return cls(names, _holds_a_dict(structure))

    def places_in(self, other: "Naming") -> list[int]:
        """The place of each one's partner: by name where callers go by names, and else in turn."""
        places = range(len(other.names))
        if len(self.names) != len(other.names) or len({*self.names}) < len(self.names):
            return list(places)
        same_names = {*self.names} == {*other.names}
        if not ((self.keyed and other.keyed) or (same_names and (self.keyed or other.keyed))):
            return list(places)
        by_name = {name: place for place, name in enumerate(other.names) if name in self.names}
        rest = (place for place in places if place not in by_name.values())
        return [by_name[name] if name in by_name else next(rest) for name in self.names]


def _paths(structure: object) -> list[list[str]]:
    """The keys, field names or places that lead to each leaf."""
    if not isinstance(structure, dict | list | tuple):
        return [[]]
    if not isinstance(structure, dict):
        keys = getattr(structure, "_fields", range(len(structure)))
        structure = dict(zip(keys, structure, strict=True))
    return [[str(key), *path] for key, item in structure.items() for path in _paths(item)]


def _holds_a_dict(structure: object) -> bool:
    if isinstance(structure, list | tuple):
        return any(map(_holds_a_dict, structure))
    return isinstance(structure, dict)


def in_order(given: Any, inputs: list[Value]) -> list[Any]:
    """One item for each input: by name where a dict has the inputs' names, else by position."""
    if isinstance(given, dict):
        names = [value.name for value in inputs]
        given = [given[name] for name in names] if {*names} == {*given} else [*given.values()]
    if len(given) != len(inputs):
        raise PortsError(f"The model has {len(inputs)} input(s), and got {len(given)}.")
    return given


def as_one(items: list[Any], keys: list[str] | None = None) -> Any:
    """As a training step takes them: a dict if each has a key, or one, a tuple, or None."""
    if keys and len(keys) == len(items):
        return dict(zip(keys, items, strict=True))
    return tuple(items) if len(items) > 1 else next(iter(items), None)
