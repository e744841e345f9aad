"""Inputs whose first axes are not one batch, as a graph's nodes and its edges are not."""

import numpy as np

from ports.errors import ModelError
from ports.frameworks.source import Source
from ports.frameworks.structures import in_order
from ports.sources.given import Given
from ports.sources.sizes import first_length

BATCH = 2


def find_own_rows(source: Source, given: Given) -> None:
    """Set each input's `rows_of` by the example, if the model takes other unequal lengths too."""
    inputs = source.inputs
    if len(given.arrays or ()) != len(inputs) or any(value.shape[0] for value in inputs):
        return
    arrays = in_order(given.arrays, inputs)
    lengths = [len(array) for array in arrays]
    if len(set(lengths)) == 1:
        return
    for value, length in zip(inputs, lengths, strict=True):
        value.rows_of = lengths.index(length)
    pairs = zip(inputs, arrays, strict=True)
    shapes = [(first_length(value, BATCH), *array.shape[1:]) for value, array in pairs]
    try:
        source.run([np.zeros(shape, v.dtype) for shape, v in zip(shapes, inputs, strict=True)])
    except ModelError:
        for value in inputs:
            value.rows_of = 0
