"""The sizes of open axes that a model is tried at."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ports.errors import PortsError
from ports.frameworks.structures import flatten
from ports.graph.core import Value
from ports.sources.given import Given

MAX_INPUT_VALUES = 1 << 28
MAX_TRACED_LENGTH = 600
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
LONG_LENGTHS = [
    2400,
    4096,
    8192,
    16000,
    32768,
    44100,
    48000,
    65536,
    131072,
    288000,
    524288,
    1 << 20,
]
LONG_SIDES = [192, 240, 336, 384, 448, 480, 640, 1024]
MULTIPLES = range(33, 129)  # of any number up to 128
MAX_SEARCHED_VALUES = 1 << 23
MAX_SEARCH_SECONDS = 1.0


def shapes_to_try(
    values: list[Value], batch: int, hints: Sequence[tuple[int | None, ...]] = ()
) -> Iterator[list[tuple[int, ...]]]:
    """Shapes for the inputs, best first. The caller goes on to the next where the model fails."""

    def shapes(pair: tuple[int, int], hints: Sequence[Any] = ()) -> list[tuple[int, ...]]:
        rows = zip(values, hints or [()] * len(values), strict=True)
        return [(batch, *filled(value, 0, hint, pair)[1:]) for value, hint in rows]

    open_inputs = [value for value in values if None in value.shape[1:]]
    images = any(value.rank > 3 for value in open_inputs)
    usual = SIDES if images else LENGTHS
    yield shapes(usual[0], hints)
    if not open_inputs:
        return
    yield from map(shapes, usual)
    if hints:
        yield shapes(usual[0], [[n and 2 * n for n in hint] for hint in hints])
    for series in (LONG_SIDES if images else LONG_LENGTHS, MULTIPLES):
        for length in series:
            row, started = shapes((length, length)), time.process_time()
            if sum(map(math.prod, row)) > MAX_SEARCHED_VALUES:
                break
            yield row
            # Attention over the next length would take four times the time and the memory.
            if time.process_time() - started > MAX_SEARCH_SECONDS:
                break


def for_tracing(values: list[Value], given: Given) -> list[Iterator[list[np.ndarray]]]:
    """Two series of inputs, best first, the second far larger along every open axis.

    A stride must not make the two alike. Their values do not matter.
    """
    hints = given.hints or [array.shape for array in flatten(given.arrays or [])]
    images = any(value.rank > 3 for value in values)

    def shapes(hinted: bool, pair: tuple[int, int]) -> list[tuple[int, ...]]:
        rows = zip(values, hints if hinted else [()] * len(values), strict=True)
        return [filled(value, 0, hint, pair)[1:] for value, hint in rows]

    pairs = (SIDES if images else LENGTHS)[
        : None if any(None in v.shape[1:] for v in values) else 1
    ]
    first = ([shapes(True, pairs[0])] if hints else []) + [shapes(False, pair) for pair in pairs]

    def enlarged(row: list[tuple[int, ...]], times: int) -> list[tuple[int, ...]]:
        sizes = (zip(v.shape[1:], shape, strict=True) for v, shape in zip(values, row, strict=True))
        return [tuple(fixed or n * times for fixed, n in each) for each in sizes]

    def is_modest(row: list[tuple[int, ...]]) -> bool:
        sizes = (
            n
            for v, shape in zip(values, row, strict=True)
            for f, n in zip(v.shape[1:], shape, strict=True)
            if not f
        )
        return max(sizes, default=0) <= MAX_TRACED_LENGTH and max(map(math.prod, row)) <= 1 << 22

    def series(rows: list[Any], batch: int) -> Iterator[list[np.ndarray]]:
        for row in dict.fromkeys(map(tuple, rows)):
            refuse_large(row)
            yield [np.ones((batch, *shape), v.dtype) for v, shape in zip(values, row, strict=True)]

    larger = ((enlarged(row, times), times) for row in first for times in (64, 16, 8, 4, 2))
    second = [row for row, times in larger if times == 2 or is_modest(row)]
    return [series(first, 2), series(second + first, 3)]


def refuse_large(shapes: Any) -> None:
    if sum(np.prod(shape, dtype=float) for shape in shapes) > MAX_INPUT_VALUES:
        raise PortsError(f"Inputs of {shapes} hold over {MAX_INPUT_VALUES:,} values, the limit.")


def filled(value: Value, case: int, hint: Any, pair: tuple[int, int]) -> tuple[int, ...]:
    shape = [BATCH_SIZES[case]]
    for axis, size in enumerate(value.shape[1:], start=1):
        hinted = hint[axis] if hint else None
        shape.append(size or hinted or pair[(axis - 1) % 2])
    return tuple(shape)
