"""Inputs that give the length of each sequence. A model rejects any that are out of range."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ports.frameworks.rehearsal import Arrays
from ports.graph.core import Graph, Value
from ports.ops.elementwise import Cast
from ports.ops.indexing import Gather, Index
from ports.ops.recurrent import Recurrent
from ports.ops.shape import Reshape
from ports.ops.sorting import Sort


@dataclass
class SequenceLengths:
    graph: Graph

    def __post_init__(self) -> None:
        self.steps: dict[int, int | None] = {}  # that its sequences have, by an input's place
        for node in self.graph.all_nodes():
            if isinstance(node.op, Recurrent) and (mask := node.op.mask) and mask.node:
                for origin in map(_vector_behind, mask.node.inputs):
                    if origin in self.graph.inputs:
                        self.steps[self.graph.inputs.index(origin)] = mask.shape[1]

    def valid(self, arrays: Arrays) -> Arrays:
        """With lengths that fall from all of the steps to one, as `enforce_sorted` wants them."""
        arrays = list(arrays)
        for place, steps in self.steps.items():
            lengths = np.linspace(steps or self._open_length(arrays), 1, len(arrays[place]))
            arrays[place] = lengths.round().astype(arrays[place].dtype)
        return arrays

    def others(self, arrays: Arrays) -> Iterator[tuple[str, Arrays]]:
        """Valid ones with other lengths, by words that complete "on inputs ..."."""
        if not self.steps:
            return
        shorter, shuffled = list(arrays), list(arrays)
        for place in self.steps:
            shorter[place] = np.maximum(arrays[place] - 1, 1)
            shuffled[place] = np.roll(arrays[place], 1)
        yield "that all end before the last step", shorter
        yield "of lengths in no order", shuffled

    def _open_length(self, arrays: Arrays) -> int:
        pairs = zip(self.graph.inputs, arrays, strict=True)
        found = (x.shape[a] for v, x in pairs for a in range(1, v.rank) if v.shape[a] is None)
        return min(found, default=1)


def _vector_behind(value: Value) -> Value | None:
    """The input of one axis that a value is, but for its type, its shape and its order."""
    while value.node and value.node.inputs:
        if not isinstance(value.node.op, Cast | Index | Reshape | Gather | Sort):
            return None
        value = value.node.inputs[0]
    return value if value.rank == 1 else None
