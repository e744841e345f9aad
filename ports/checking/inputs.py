"""Ordinary inputs, made up to suit a model: valid ids, pixels, and some steps to mask."""

from dataclasses import dataclass

import numpy as np

from ports.checking.tables import TABLE_OPS, Column
from ports.graph.core import Graph, Node, Unsupported, Value
from ports.graph.text import TEXT
from ports.ops.adapted import Normalization
from ports.ops.dense import Embedding
from ports.ops.elementwise import COMPARISONS, Elementwise
from ports.ops.indexing import Gather, OneHot
from ports.ops.reduce import Reduce
from ports.ops.selection import Nonzero
from ports.ops.sizes import Create, Length
from ports.ops.sorting import SearchSorted, Sort, TopK

MAX_EARLY_NODES = 200
BINNING = ("RealDiv", "FloorDiv", "Floor", "Round", "Log", "Log1p")


@dataclass
class Domain:
    """The values that one input takes."""

    dtype: str
    ids: int | None = None  # how many there are, if it looks rows up
    highest: float | None = None  # if it takes only positive numbers: 255 for pixels
    padding: float | None = None  # the value of a masked step
    binned: bool = False  # its ids may be computed from a quantity
    column: Column | None = None  # if it is text, or is looked up, hashed or put in buckets

    def draw(self, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
        array: np.ndarray
        if self.dtype == TEXT:
            return (self.column or Column(TEXT)).draw(shape, random)
        if self.column and not self.ids:
            array = self.column.draw(shape, random)
        elif self.ids:
            array = random.integers(0, self.ids, shape)
        elif self.highest:
            array = random.uniform(0.1, self.highest, shape)
        elif self.dtype.startswith("float"):
            array = random.normal(size=shape)
        else:
            array = random.integers(0, 2, shape)
        if self.padding is not None and len(shape) > 1:
            array[padded_steps(shape, random)] = self.padding
        return array.astype(self.dtype)


def padded_steps(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """At the end of the first row, and anywhere in the others. Each row keeps a step."""
    rows, length = shape[:2]
    steps = random.random((rows, length)) < 0.3
    steps[0] = np.arange(length) >= max(1, length - 2)
    steps[1:2, 0] = True
    steps[steps.all(1), -1] = False
    return steps


def domains(graph: Graph) -> list[Domain]:
    consumers = graph.consumers()
    return [_domain(value, consumers) for value in graph.inputs]


def _domain(value: Value, consumers: dict[Value, list[Node]]) -> Domain:
    counts, padding, pixels, positive = [], None, value.dtype == "uint8", False
    early = _early_nodes(value, consumers)
    for node, reached in early:
        op, constants = node.op, [v.constant for v in node.inputs if v.constant is not None]
        if isinstance(op, Embedding | OneHot):
            counts.append(len(op.table.array) if isinstance(op, Embedding) else op.depth)
        elif isinstance(op, Gather) and reached is node.inputs[1]:
            counts.append(node.inputs[0].shape[op.axis] or 1)
        elif isinstance(op, Normalization):
            pixels |= 50 < np.abs(np.asarray(op.mean.constant)).max() < 256
        elif isinstance(op, Elementwise):
            largest = np.abs(constants[0]).max() if constants else 1
            pixels |= op.name == "Mul" and 0 < largest < 0.02
            pixels |= op.name in ("RealDiv", "Sub") and 50 < largest < 256
            positive |= op.name in ("Log", "Log1p", "Sqrt", "Rsqrt", "Pow")
            if op.name in ("NotEqual", "Equal") and constants:
                padding = constants[0].flat[0]
    highest = None
    if pixels:
        highest = 255
    elif positive and value.dtype.startswith("float"):
        highest = 1
    binned = value.dtype.startswith("float") and any(_may_bin(node) for node, _ in early)
    column = Column.of(value.dtype, [node.op for node, _ in early])
    return Domain(value.dtype, min(counts, default=None), highest, padding, binned, column)


def _may_bin(node: Node) -> bool:
    op = node.op
    return isinstance(op, Unsupported) or (isinstance(op, Elementwise) and op.name in BINNING)


def _early_nodes(value: Value, consumers: dict[Value, list[Node]]) -> list[tuple[Node, Value]]:
    """The nodes that an input reaches before it has passed through any weights or table."""
    found: list[tuple[Node, Value]] = []
    pending, seen = [value], {value}
    while pending and len(found) < MAX_EARLY_NODES:
        value = pending.pop(0)
        for node in consumers.get(value, ()):
            found.append((node, value))
            has_weights = any(hasattr(part, "trainable") for part in node.op.parts())
            if not (has_weights or isinstance(node.op, TABLE_OPS)):
                pending += [output for output in _passed_on(node) if output not in seen]
                seen.update(node.outputs)
    return found


def _passed_on(node: Node) -> tuple[Value, ...]:
    """Its results, but for places, sizes and truth values: those do not make its input an id."""
    match node.op:
        case Nonzero() | SearchSorted() | Sort(indices=True) | Reduce("argmax" | "argmin"):
            return ()
        case Length() | Create():  # which take only its sizes
            return ()
        case Elementwise(name) if name in COMPARISONS.values() and "float" in node.inputs[0].dtype:
            return ()
        case TopK():
            return node.outputs[:1]
    return node.outputs
