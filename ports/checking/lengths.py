"""Sizes that show what ordinary ones hide: the shortest, and those past each threshold."""

import itertools
import math
from collections.abc import Iterator

from ports.frameworks.thresholds import Thresholds
from ports.graph.core import Graph
from ports.graph.signature import Shapes
from ports.ops.attention import Attending
from ports.ops.conv_lstm import ConvLSTM
from ports.ops.loop import Loop
from ports.ops.recurrent import Recurrent

SHORT = (1, 2)
LONG = 1100  # where no threshold is known, past the usual limits of 512 and 1,024 steps
ONE_ROW = 500  # from this length on, a second row costs more than it shows
MAX_THRESHOLDS = 6
# What one batch may take, in values that its layers give. Attention takes the square of a length.
MAX_COST, QUICK_COST = 1 << 30, 1 << 24
MAX_ATTENDED_LENGTH = 4200
MAX_UNLIKE = 14  # every way to lengthen some of four inputs
MAX_SIDE = 1024


class Lengths:
    def __init__(self, graph: Graph, usual: Shapes, row_cost: int, thresholds: Thresholds) -> None:
        """`row_cost` is that of one row of inputs of the `usual` shapes."""
        self.graph, self.usual, self.row_cost = graph, usual, row_cost
        self.is_sequence = all(value.rank <= 3 for value in graph.inputs)
        self.cuts = thresholds.lengths
        self.resized_to = {side for side in thresholds.resized_to if side <= MAX_SIDE}
        self.limits = {abs(limit) for limit in thresholds.whole_limits}
        self.out_of_reach: list[int] = []  # thresholds that it would take too long to pass

    def __iter__(self) -> Iterator[tuple[str, Shapes]]:
        """Each with words that complete "on inputs ..."."""
        if self.graph.has_open_axes:
            yield from ((f"of length {n:,}", self._of_length(n)) for n in self._lengths())
            yield from self._unlike()
        signature = self.graph.signature
        for threshold in sorted(self.cuts)[:MAX_THRESHOLDS]:
            is_a_length = threshold in signature.of_inner_axes - signature.of_the_batch
            for rows in self._around(threshold):
                if rows * self.row_cost <= (QUICK_COST if is_a_length else MAX_COST):
                    yield f"in a batch of {rows:,}", [(rows, *shape[1:]) for shape in self.usual]
                elif not self.graph.has_open_axes:
                    self.out_of_reach.append(threshold)

    def _unlike(self) -> Iterator[tuple[str, Shapes]]:
        """Some inputs twice as long as the others. Those that go together make the source raise."""
        inputs = self.graph.inputs
        places = [place for place, value in enumerate(inputs) if None in value.shape[1:]]
        groups = (itertools.combinations(places, count) for count in range(1, len(places)))
        for longer in itertools.islice(itertools.chain.from_iterable(groups), MAX_UNLIKE):
            shapes = [(2, *shape[1:]) for shape in self.usual]
            for place in longer:
                pairs = zip(inputs[place].shape[1:], self.usual[place][1:], strict=True)
                shapes[place] = (2, *(fixed or 2 * usual for fixed, usual in pairs))
            yield f"of the shapes {' and '.join(map(str, shapes))}", shapes

    def _around(self, threshold: int) -> list[int]:
        """At it, and far enough past it for the rest to count."""
        return [threshold, threshold + 1 + threshold // 4] if threshold > 1 else []

    def _lengths(self) -> Iterator[int]:
        ops = (node.op for node in self.graph.all_nodes())
        steps_one_by_one = any(isinstance(op, Recurrent | Loop | ConvLSTM) for op in ops)
        if self.is_sequence or steps_one_by_one:
            yield from SHORT
        limits = sorted(self.limits - self.cuts) if self.is_sequence else []
        wanted = [n for n in (*sorted(self.cuts), *limits) if n > max(SHORT)][:MAX_THRESHOLDS]
        for threshold in wanted:
            lengths = self._around(threshold)
            if self._affords(lengths[-1], MAX_COST if threshold in self.cuts else QUICK_COST):
                yield from lengths
            elif threshold in self.cuts:
                self.out_of_reach.append(threshold)
        if self.is_sequence and not steps_one_by_one and self._affords(LONG, QUICK_COST):
            yield LONG
        largest = max(max(shape[1:], default=0) for shape in self.usual)
        if (side := max(self.resized_to, default=0)) > largest:
            yield self._around(side)[-1]

    def _of_length(self, length: int) -> Shapes:
        rows = 2 if length < ONE_ROW else 1
        return [(rows, *(size or length for size in v.shape[1:])) for v in self.graph.inputs]

    def _affords(self, length: int, cost: int) -> bool:
        pairs = zip(self._of_length(length), self.usual, strict=True)
        growth = max(math.prod(shape) / math.prod(usual[1:]) for shape, usual in pairs)
        attends = any(
            isinstance(node.op, Attending) or node.outputs[0].shape[1:].count(None) > 1
            for node in self.graph.all_nodes()
        )
        too_long = attends and self.is_sequence and length > MAX_ATTENDED_LENGTH
        return growth * self.row_cost <= cost and not too_long
