"""Models take and give tensors in lists, tuples and dicts. We work with flat lists."""

from collections.abc import Callable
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


def output_keys(outputs: Any) -> list[str] | None:
    """The keys, where a model gives a plain dict of tensors."""
    nested = dict | list | tuple
    if isinstance(outputs, dict) and not any(isinstance(y, nested) for y in outputs.values()):
        return [str(key) for key, output in outputs.items() if output is not None]
    return None


def in_order(given: Any, inputs: list[Value]) -> list[Any]:
    """One item for each input: by name where a dict has the inputs' names, else by position."""
    if isinstance(given, dict):
        names = [value.name for value in inputs]
        given = [given[name] for name in names] if {*names} == {*given} else [*given.values()]
    if len(given) != len(inputs):
        raise PortsError(f"The model has {len(inputs)} input(s), and got {len(given)}.")
    return given
