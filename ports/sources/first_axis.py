"""Modules that run at one length of their first axis: it is no batch, or the batch is fixed."""

import numpy as np

from ports.errors import ModelError
from ports.framework import Framework
from ports.frameworks.source import Source
from ports.frameworks.structures import in_order
from ports.graph.text import as_input
from ports.sources.given import Given
from ports.sources.sizes import for_tracing

SMALL_BATCHES = (1, 2, 3, 4)


def has_unlike_first_axes(source: Source, given: Given) -> bool:
    """Whether the example's differ in length, though they are not free to, as a graph's are."""
    if not given.arrays or any(value.rows_of for value in source.inputs):
        return False
    return len({len(array) for array in in_order(given.arrays, source.inputs)}) > 1


def only_lengths(source: Source, given: Given) -> list[int] | None:
    """The example's first lengths, or else ones, if the model takes those and no other batch."""
    if source.framework is not Framework.TORCH:  # a Keras model has its batch first
        return None
    if given.arrays:
        arrays = in_order(given.arrays, source.inputs)
    else:
        shapes = next(next(for_tracing(source.inputs, given)))
        arrays = [np.ones((1, *shape[1:])) for shape in shapes]

    def runs_at(lengths: list[int]) -> bool:
        rows = zip(arrays, lengths, source.inputs, strict=True)
        try:
            source.run([as_input(x[np.arange(n) % len(x)], value) for x, n, value in rows])
        except ModelError:
            return False
        return True

    own = [len(array) for array in arrays]
    # A batch of one input's own length may fit by chance, as where that is the batch size.
    batches = sorted({*SMALL_BATCHES, own[0] + 1, 2 * own[0]} - {*own})
    if not runs_at(own) or any(runs_at([batch] * len(own)) for batch in batches):
        return None
    return own


def fix_first_axes(source: Source, lengths: list[int]) -> None:
    for value, length in zip(source.inputs, lengths, strict=True):
        value.shape, value.rows_of = (length, *value.shape[1:]), lengths.index(length)
