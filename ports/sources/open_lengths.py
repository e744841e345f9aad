"""Which sequences of a `transformers` model may have other lengths than in its example."""

import numpy as np

from ports.errors import ModelError
from ports.frameworks.source import Source
from ports.frameworks.structures import in_order
from ports.graph.core import Shape, Value
from ports.graph.text import as_input
from ports.sources.given import Given

IMAGE_RANK = 4


def open_lengths(source: Source, given: Given) -> None:
    """Open each sequence's length, if the source takes it doubled or one step shorter."""
    inputs = source.inputs
    if given.hints:  # the user has said which are open
        for places in _going_together(inputs, given.hints):
            if all(inputs[place].shape[1] is None for place in places):
                _open(inputs, places, axis=1)
    elif given.arrays:
        pairs = zip(in_order(given.arrays, inputs), inputs, strict=True)
        arrays = [as_input(array[:1], value) for array, value in pairs]
        for places in _going_together(inputs, [array.shape for array in arrays]):
            # Sound may have its channels or its frequencies before its steps.
            axes = range(1, arrays[places[0]].ndim if len(places) == 1 else 2)
            if axis := next((a for a in axes if _may_vary(source, arrays, places, a)), None):
                _open(inputs, places, axis)


def at_the_examples_lengths(source: Source, given: Given) -> list[str]:
    """The `--input-shape` of each input that fixes what `open_lengths` opened, if it did."""
    inputs = source.inputs
    if given.hints or not given.arrays or not any(None in value.shape[1:] for value in inputs):
        return []
    pairs = zip(in_order(given.arrays, inputs), inputs, strict=True)
    return [f"{','.join(map(str, array.shape[1:]))}:{value.dtype}" for array, value in pairs]


def _open(inputs: list[Value], places: list[int], axis: int) -> None:
    for place in places:
        value = inputs[place]
        value.shape = (*value.shape[:axis], None, *value.shape[axis + 1 :])
        value.length_of = places[0] if axis == 1 else None


def _going_together(inputs: list[Value], shapes: list[Shape]) -> list[list[int]]:
    """Inputs of one length are one sequence and its masks, unless only one is the decoder's."""
    groups: dict[tuple[bool, int | None], list[int]] = {}
    has_a_decoder = any(value.name.startswith("decoder_") for value in inputs)
    for place, (value, shape) in enumerate(zip(inputs, shapes, strict=True)):
        if 1 < len(shape) < IMAGE_RANK:
            is_decoded = value.name.startswith(("decoder_", "labels")) and has_a_decoder
            key = is_decoded, shape[1]
            groups.setdefault(key, []).append(place)
    return list(groups.values())


def _may_vary(source: Source, arrays: list[np.ndarray], places: list[int], axis: int) -> bool:
    length = arrays[places[0]].shape[axis]
    for other in filter(None, (length - 1, 2 * length)):
        steps = np.arange(other) % length
        try:
            source.run([x.take(steps, axis) if p in places else x for p, x in enumerate(arrays)])
        except ModelError:
            continue
        return True
    return False
