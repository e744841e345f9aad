"""Comparing nodes apart from the values that they use, and giving them other values."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from ports.graph.core import Node, Region, Value, Weight


def outline(node: Node) -> Hashable:
    """Equal for nodes that compute the same, if they are given the same `uses`."""
    numbers = {value: number for number, value in enumerate(dict.fromkeys(node.uses))}

    def of(part: object) -> Hashable:
        match part:
            case Value():
                return numbers.setdefault(part, len(numbers)), part.shape, part.dtype
            case Weight() | frozenset():
                return part
            case Node():
                return part.origin.name, of(part.op), of(part.inputs), of(part.outputs)
            case np.ndarray():
                return part.shape, part.dtype, part.tobytes()
            case slice():
                return slice, of((part.start, part.stop, part.step))
            case tuple() | list():
                return tuple(map(of, part))
        if dataclasses.is_dataclass(part):
            fields = dataclasses.fields(part)
            return type(part).__name__, of([getattr(part, field.name) for field in fields])
        return repr(part)

    return of(node)


def rewire(node: Node, changes: Mapping[Value, Value]) -> None:
    """Have it use other values, within its regions too."""

    def changed(part: Any) -> Any:
        match part:
            case Value():
                return changes.get(part, part)
            case slice():
                return slice(*changed((part.start, part.stop, part.step)))
            case tuple():
                return tuple(map(changed, part))
            case Region():
                for inner in part.nodes:
                    rewire(inner, changes)
                part.results = [*map(changed, part.results)]
        return part

    if changes.keys().isdisjoint(node.uses):
        return
    fields = {
        item.name: changed(getattr(node.op, item.name)) for item in dataclasses.fields(node.op)
    }
    node.op, node.inputs = dataclasses.replace(node.op, **fields), changed(node.inputs)
