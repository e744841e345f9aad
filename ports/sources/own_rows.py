"""Inputs whose first axes are not one batch, as a graph's nodes and its edges are not."""

import numpy as np

from ports.errors import ModelError
from ports.frameworks.source import Source
from ports.frameworks.structures import in_order
from ports.graph.core import Value
from ports.graph.text import has_text
from ports.sources.given import Given
from ports.sources.sizes import first_length

BATCH = 2


def find_own_rows(source: Source, given: Given) -> None:
    """Set each input's `rows_of` by the example, if the model takes other unequal lengths too."""
    inputs = source.inputs
    if not given.arrays or len(given.arrays) != len(inputs) or inputs[0].shape[0]:
        return
    arrays = in_order(given.arrays, inputs)
    lengths = [len(array) for array in arrays]
    if len(set(lengths)) == 1 or has_text(inputs):
        return
    shapes = [value.shape for value in inputs]
    for value, length in zip(inputs, lengths, strict=True):
        value.rows_of = lengths.index(length)
        if _is_list_of_edges(value, length):
            value.shape = (2, value.shape[1] if given.hints else None)
    if not _runs_at_other_lengths(source, arrays):
        for value, shape in zip(inputs, shapes, strict=True):
            value.shape, value.rows_of = shape, 0


def _is_list_of_edges(value: Value, length: int) -> bool:
    """A row of senders and a row of receivers, as in PyTorch Geometric."""
    return value.rows_of > 0 and length == value.rank == 2 and "int" in value.dtype


def _runs_at_other_lengths(source: Source, example: list[np.ndarray]) -> bool:
    arrays = []
    for value, array in zip(source.inputs, example, strict=True):
        arrays.append(np.zeros((first_length(value, BATCH), *array.shape[1:]), value.dtype))
    try:
        source.run(arrays)
    except ModelError:
        return False
    return True
