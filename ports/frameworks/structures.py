"""Models take and give tensors in lists, tuples and dicts. We work with flat lists."""

from typing import Any

from ports.errors import PortsError
from ports.graph.core import Value


def flatten(structure: Any) -> list[Any]:
    """The leaves. A dict keeps its own order."""
    if isinstance(structure, dict | list | tuple):
        items = structure.values() if isinstance(structure, dict) else structure
        return [leaf for item in items for leaf in flatten(item)]
    return [structure]


def output_keys(outputs: Any) -> list[str] | None:
    """The keys, where a model gives a plain dict of tensors."""
    nested = dict | list | tuple
    if isinstance(outputs, dict) and not any(isinstance(y, nested) for y in outputs.values()):
        return [str(key) for key in outputs]
    return None


def in_order(given: Any, inputs: list[Value]) -> list[Any]:
    """One item for each input: by name where a dict has the inputs' names, else by position."""
    if isinstance(given, dict):
        names = [value.name for value in inputs]
        given = [given[name] for name in names] if {*names} == {*given} else [*given.values()]
    if len(given) != len(inputs):
        raise PortsError(f"The model has {len(inputs)} input(s), and got {len(given)}.")
    return given
