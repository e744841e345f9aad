"""Inputs that are indices, as a graph's edges are: they must stay below some axis's length."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ports.checking.inputs import Domain
from ports.graph.core import Graph, Node, Value
from ports.graph.formulas import BATCH, Formula
from ports.graph.signature import Shapes
from ports.ops.elementwise import Cast, Elementwise
from ports.ops.gather import TakeAt
from ports.ops.indexing import Gather, Index
from ports.ops.lengths import Lengths
from ports.ops.scatter import Scatter, Segments
from ports.ops.shape import Join, Repeat, Reshape, Split, Transpose
from ports.ops.sizes import Create
from ports.ops.sorting import SearchSorted

ONLY_MOVING = Cast, Index, Join, Repeat, Reshape, Split, Transpose


@dataclass
class Indices:
    graph: Graph

    def __post_init__(self) -> None:
        self._lengths, self._consumers = Lengths(self.graph), self.graph.consumers()
        # For each input: the lengths of the axes that it indexes.
        self.limits = [
            [limit for limit in self._limits(value) if limit.is_known]
            if "int" in value.dtype
            else []
            for value in self.graph.inputs
        ]

    def _limits(self, value: Value) -> Iterator[Formula]:
        for node in self._consumers.get(value, ()):
            # `keras.ops.take` chooses between an index and the same from the other end.
            is_chosen = node.op == Elementwise("SelectV2") and value in node.inputs[1:]
            if is_chosen or (isinstance(node.op, ONLY_MOVING) and value in node.inputs):
                for output in node.outputs:
                    yield from self._limits(output)
            for place, given in enumerate(node.inputs):
                if given is value and (limit := self._limit(node, place)):
                    yield limit

    def _limit(self, node: Node, place: int) -> Formula | None:
        """What a node's input at that place must stay below."""
        x, of_axis = node.inputs[0], self._lengths.of_axis
        match node.op:
            case Gather(axis) if place == 1:
                return of_axis(x, axis)
            case TakeAt() if place > 0:
                return of_axis(x, place - 1)
            case Scatter(axis=axis) if place > 1:
                return of_axis(x, place - 2 if axis is None else axis)
            case Segments(count=count) if place == 1:
                return self._lengths.of_size(count)
            case SearchSorted() if place == 0:  # the offsets of bags, among positions
                positions = node.inputs[1]
                if positions.node and isinstance(positions.node.op, Create):
                    return of_axis(positions, 0)
        return None

    def follow_sizes(self, place: int) -> bool:
        """Whether that input indexes an open axis."""
        return any(limit.constant is None for limit in self.limits[place])

    @property
    def rows_are_samples(self) -> bool:
        """Whether any rows of the inputs make a batch. A graph's only make sense together."""
        names_rows = any(BATCH in limit.axes for limits in self.limits for limit in limits)
        return self.graph.signature.is_one_batch and not names_rows

    def narrow(self, domains: list[Domain]) -> None:
        """To the ids that are valid at every size."""
        for domain, limits in zip(domains, self.limits, strict=True):
            for limit in limits:
                count = limit.constant or 1
                domain.ids = min(domain.ids or count, count)

    def kept(self, changed: list[np.ndarray], before: list[np.ndarray]) -> list[np.ndarray]:
        """The changed inputs, but with the indices into open axes as they were."""
        return [before[n] if self.follow_sizes(n) else array for n, array in enumerate(changed)]

    def _count(self, place: int, shapes: Shapes) -> int:
        lengths = self.graph.signature.lengths(shapes)
        return max(min(limit.at(lengths) for limit in self.limits[place]), 1)

    def drawn(self, arrays: list[np.ndarray], random: np.random.Generator) -> list[np.ndarray]:
        """These inputs, with indices from all over the open axes."""
        shapes = [array.shape for array in arrays]
        return [
            random.integers(0, self._count(place, shapes), array.shape).astype(array.dtype)
            if self.follow_sizes(place)
            else array
            for place, array in enumerate(arrays)
        ]

    def revealing(self, arrays: list[np.ndarray]) -> Iterator[tuple[str, list[np.ndarray]]]:
        """The same inputs with other indices, after words that complete "on inputs ..."."""
        if not any(self.limits):
            return
        pairs = [*zip(arrays, self.limits, strict=True)]
        yield "whose indices repeat", [np.full_like(x, x.flat[0]) if n else x for x, n in pairs]
        if any(isinstance(node.op, Segments) for node in self.graph.all_nodes()):
            left_out = [
                np.where(x == x.flat[0], -1, x).astype(x.dtype) if n else x for x, n in pairs
            ]
            yield "with an index of -1", left_out

    def rescaled(self, arrays: list[np.ndarray], before: Shapes) -> list[np.ndarray]:
        """For inputs that were stretched from those shapes. Indices keep their order."""
        shapes, found = [array.shape for array in arrays], list(arrays)
        for place, array in enumerate(arrays):
            if self.follow_sizes(place):
                old, new = self._count(place, before), self._count(place, shapes)
                scaled = np.where(array < 0, array, array.astype(np.int64) * new // old)
                found[place] = scaled.astype(array.dtype)
        return found
