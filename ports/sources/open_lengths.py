"""Which sequences of a `transformers` model may have other lengths than in its example."""

import numpy as np

from ports.errors import ModelError
from ports.frameworks.source import Source
from ports.frameworks.structures import in_order
from ports.graph.text import as_input
from ports.sources.given import Given

IMAGE_RANK = 4


def open_lengths(source: Source, given: Given) -> None:
    """Open each sequence's length, if the source takes it doubled or one step shorter."""
    if not given.arrays or given.hints:
        return
    inputs = source.inputs
    pairs = zip(in_order(given.arrays, inputs), inputs, strict=True)
    arrays = [as_input(array[:1], value) for array, value in pairs]
    for places in _going_together(source, arrays):
        length = arrays[places[0]].shape[1]
        others = (length - 1, 2 * length)
        if any(n > 0 and _runs(source, arrays, places, n) for n in others):
            for place in places:
                inputs[place].shape = (inputs[place].shape[0], None, *inputs[place].shape[2:])
                inputs[place].length_of = places[0]


def _going_together(source: Source, arrays: list[np.ndarray]) -> list[list[int]]:
    """Inputs of one length are one sequence and its masks, unless only one is the decoder's."""
    groups: dict[tuple[bool, int], list[int]] = {}
    for place, (value, array) in enumerate(zip(source.inputs, arrays, strict=True)):
        if 1 < array.ndim < IMAGE_RANK:
            key = value.name.startswith(("decoder_", "labels")), array.shape[1]
            groups.setdefault(key, []).append(place)
    return list(groups.values())


def _runs(source: Source, arrays: list[np.ndarray], places: list[int], length: int) -> bool:
    steps = np.arange(length) % arrays[places[0]].shape[1]
    try:
        source.run([x[:, steps] if place in places else x for place, x in enumerate(arrays)])
    except ModelError:
        return False
    return True
