"""The sizes of open axes that a model is tried at."""

import math
import time
from collections.abc import Iterator, Sequence

import numpy as np

from ports.errors import PortsError
from ports.frameworks.structures import in_order
from ports.graph.core import Shape, Value
from ports.graph.signature import Shapes
from ports.sources.given import Given

MAX_INPUT_VALUES = 1 << 28
BATCH_SIZES = (1, 3)
# Lengths to try for open axes. Odd and unequal ones come first, since they show padding faults.
LENGTHS = [
    (7, 5),
    (12, 10),
    (16, 16),
    (21, 21),
    (32, 32),
    (64, 64),
    (128, 128),
    (256, 256),
    (512, 512),
    (1024, 1024),
]
SIDES = [
    (37, 42),
    (46, 35),
    (77, 82),
    (32, 64),
    (96, 32),
    (64, 128),
    (128, 64),
    (96, 96),
    (224, 224),
    (256, 256),
    (512, 512),
]
# For a model that takes none of those. Raw audio needs many steps, often in whole frames.
LONG_LENGTHS = [2400, 4096, 8192, 16000, 32768, 44100, 48000, 65536, 131072, 288000, 1 << 20]
LONG_SIDES = [192, 240, 336, 384, 448, 480, 640, 1024]
MULTIPLES = range(33, 129)  # of any number up to 128
MAX_SEARCHED_VALUES = 1 << 23
MAX_SEARCH_SECONDS = 1.0


def shapes_to_try(
    values: list[Value], batch: int, hints: Sequence[Shape] = (), skip: int = 0
) -> Iterator[Shapes]:
    """Shapes for the inputs, best first. The caller goes on to the next where the model fails."""

    def shapes(pair: tuple[int, int], hints: Sequence[Shape] = ()) -> Shapes:
        rows = zip(values, hints or [()] * len(values), strict=True)
        return [(first_length(value, batch), *_filled(value, hint, pair)) for value, hint in rows]

    open_inputs = [value for value in values if None in value.shape[1:]]
    images = any(value.rank > 3 for value in open_inputs)
    usual = (SIDES if images else LENGTHS)[skip:]
    yield shapes(usual[0], hints)
    if not open_inputs:
        return
    yield from map(shapes, usual)
    if hints:
        doubled = [tuple(2 * size if size else None for size in hint) for hint in hints]
        yield shapes(usual[0], doubled)
    for series in (LONG_SIDES if images else LONG_LENGTHS, MULTIPLES):
        for length in series:
            row, started = shapes((length, length)), time.process_time()
            if sum(map(math.prod, row)) > MAX_SEARCHED_VALUES:
                break
            yield row
            # Attention over the next length would take four times the time and the memory.
            if time.process_time() - started > MAX_SEARCH_SECONDS:
                break


def first_length(value: Value, batch: int) -> int:
    """An open first axis of an input's own gets a length that no other has."""
    if value.rows_of and value.shape[0]:
        return value.shape[0]
    return 2 * batch + 3 * value.rows_of if value.rows_of else batch


def _filled(value: Value, hint: Shape, pair: tuple[int, int]) -> Iterator[int]:
    for axis, size in enumerate(value.shape[1:], start=1):
        hinted = hint[axis] if axis < len(hint) else None
        yield size or hinted or pair[(axis - 1) % 2]


def _hints(values: list[Value], given: Given) -> list[Shape]:
    """The shapes that the user said would work, if any."""
    if given.hints or not given.arrays:
        return given.hints
    return [array.shape for array in in_order(given.arrays, values)]


def for_tracing(values: list[Value], given: Given) -> Iterator[Iterator[Shapes]]:
    """Series of shapes to trace at. The second shares with the first only what the user chose."""
    hints = _hints(values, given)
    refuse_large([shape[1:] for shape in next(shapes_to_try(values, 1, hints))])
    fixed_batch = values[0].shape[0]
    yield shapes_to_try(values, fixed_batch or 2, hints)
    yield shapes_to_try(values, fixed_batch or 5, hints, skip=1)


def refuse_large(shapes: Shapes) -> None:
    if sum(np.prod(shape, dtype=float) for shape in shapes) > MAX_INPUT_VALUES:
        raise PortsError(f"Inputs of {shapes} hold over {MAX_INPUT_VALUES:,} values, the limit.")
