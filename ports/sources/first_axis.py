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


def only_length(source: Source, given: Given) -> int | None:
    """The example's first length, or else 1, if the model runs at that and at no other."""
    if source.framework is not Framework.TORCH:  # a Keras model has its batch first
        return None
    if given.arrays:
        arrays = in_order(given.arrays, source.inputs)
    else:
        shapes = next(next(for_tracing(source.inputs, given)))
        arrays = [np.ones((1, *shape[1:])) for shape in shapes]
    length = len(arrays[0])
    if any(len(array) != length for array in arrays):
        return None

    def runs_at(rows: int) -> bool:
        pairs = zip(arrays, source.inputs, strict=True)
        try:
            source.run([as_input(x[np.arange(rows) % length], value) for x, value in pairs])
        except ModelError:
            return False
        return True

    others = {*SMALL_BATCHES, length + 1, 2 * length} - {length}
    return length if runs_at(length) and not any(map(runs_at, sorted(others))) else None
