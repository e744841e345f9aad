"""What two graphs of one model have in common, such as its own and that of its training step."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable

import numpy as np

from ports.graph.core import Graph, Node, Value, Weight


def twins(graph: Graph, model: Graph, known: dict[Value, Value]) -> dict[Value, list[Value]]:
    """For each value of `graph`, those of `model` that follow alike from the `known` pairs."""
    table: dict[Hashable, int] = defaultdict(itertools.count().__next__)
    theirs = _numbered(model, {value: table[value] for value in model.inputs}, table)
    given = {value: table[value] for value in graph.inputs}
    ours = _numbered(graph, given | {a: theirs[b] for a, b in known.items() if b in theirs}, table)
    by_number = defaultdict(list)
    for value, number in theirs.items():
        by_number[number].append(value)
    return {value: by_number[number] for value, number in ours.items() if number in by_number}


def keeps_statistics(node: Node) -> bool:
    weights = (part for part in node.op.parts() if isinstance(part, Weight))
    return node.op.updates_in_training and not all(weight.trainable for weight in weights)


def _numbered(
    graph: Graph, given: dict[Value, int], table: dict[Hashable, int]
) -> dict[Value, int]:
    numbers, calls = dict(given), Counter[Hashable]()
    for node in graph.nodes:
        key = _key(node, numbers)
        calls[key] += node.op.updates_in_training  # a second call draws, or updates, anew
        for place, value in enumerate(node.outputs):
            numbers[value] = table[key, calls[key], place]
    return numbers


def _key(node: Node, numbers: dict[Value, int]) -> Hashable:
    inside: dict[Value, int] = {}  # of its regions

    def of(part: object) -> Hashable:
        match part:
            case Value() if part.constant is not None:
                return of(part.constant)
            case Value():
                return (
                    numbers[part] if part in numbers else -inside.setdefault(part, len(inside) + 1)
                )
            case Weight():
                return part.root.locations, of(part.array)
            case Node():
                return of(part.op), of(part.inputs), of(part.outputs)
            case np.ndarray():
                return part.shape, part.dtype, hash(part.tobytes())
            case slice():
                return slice, of((part.start, part.stop, part.step))
            case tuple() | list():
                return tuple(map(of, part))
        if dataclasses.is_dataclass(part):
            fields = dataclasses.fields(part)
            return type(part).__name__, of([getattr(part, field.name) for field in fields])
        return repr(part)

    return of(node.op), of(node.inputs), tuple(value.dtype for value in node.outputs)
