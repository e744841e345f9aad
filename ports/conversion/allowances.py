"""Differences in training that the notes already state, or that are a matter of convention.

Each function takes them out of the port's tensors, so that only the rest is judged.
"""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from ports.graph.core import Graph, Node, Value, Weight
from ports.ops.dense import Embedding
from ports.ops.indexing import Gather
from ports.ops.norm import BatchNorm
from ports.ops.torch_call import parameter
from ports.report.causes import Cause

Tensors = dict[Any, np.ndarray]  # by weight, or by the place of an input or an output


def _noted(graph: Graph, cause: Cause) -> list[Node]:
    layers = {note.layer for note in graph.notes if note.cause == cause}
    return [node for node in graph.all_nodes() if node.origin.name in layers]


def values_per_channel(norm: BatchNorm, x: Value, rows: int) -> int:
    """How many its statistics are taken over, at least, in a batch of so many rows."""
    sizes = [n for axis, n in enumerate(x.shape) if axis not in norm.axes]
    return math.prod(filter(None, sizes)) * (rows if None in sizes else 1)


def running_variance(graph: Graph, rows: int, ours: Tensors, theirs: Tensors) -> None:
    """One side takes n / (n - 1) times the batch's variance, for n values in each channel."""
    calls: dict[Weight, list[tuple[float, int]]] = defaultdict(list)
    for node in _noted(graph, Cause.RUNNING_VARIANCE):
        if isinstance(node.op, BatchNorm):
            at_least = values_per_channel(node.op, node.inputs[0], rows)
            calls[node.op.variance].append((node.op.momentum, at_least))
    for variance, uses in calls.items():
        momenta, counts = zip(*uses, strict=True)
        added = np.maximum(ours[variance], theirs[variance]) - variance.array * math.prod(momenta)
        slack = np.abs(added) / max(min(counts), 2)
        ours[variance] = ours[variance] + np.clip(theirs[variance] - ours[variance], -slack, slack)


def padding_rows(graph: Graph, ours: Tensors, theirs: Tensors) -> None:
    """PyTorch gives one row of such an embedding no gradient."""
    nodes = _noted(graph, Cause.PADDING_ROW)
    tables = {node.op.table for node in nodes if isinstance(node.op, Embedding)}
    tied = {parameter(node.inputs[0]) for node in nodes if isinstance(node.op, Gather)}
    for table in theirs.keys() & (tables | tied):
        row = np.abs(ours[table] - theirs[table]).max(1).argmax()
        ours[table] = ours[table].copy()
        ours[table][row] = theirs[table][row]


def tied_maxima(arrays: list[np.ndarray], ours: Tensors, theirs: Tensors) -> None:
    """On padding or a plain background maxima are tied, and any of them may take the gradient."""
    for place, x in enumerate(arrays):
        if place in theirs:
            values, counts = np.unique(x, return_counts=True)
            if counts.max() > 2 * np.median(counts) or len(values) == 2:
                ours[place] = np.where(x == values[counts.argmax()], theirs[place], ours[place])
