"""Finding the frequencies that a table of positions was made from."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

ROUNDING = 4 * float(np.finfo(np.float32).eps)  # of the few steps that make such a table
MAX_DIGITS = 7  # of a base; float32 shows no more
WAVES = {"sin": np.sin, "cos": np.cos, "angles": np.positive}
INVERSES = {"sin": math.asin, "cos": math.acos, "angles": float}


@dataclass(frozen=True)
class Frequencies:
    """One for each pair of channels, falling from 1 towards 1 / base; with `endpoint`, to it."""

    width: int
    base: float
    endpoint: bool

    def give(self, table: np.ndarray, wave: str) -> bool:
        """Whether the table is this wave of position times frequency, to float32's rounding."""
        length = len(table)
        last_row_fits = self._give_rows(table[-1:], np.array([length - 1]), wave)
        return last_row_fits and self._give_rows(table, np.arange(length), wave)

    def _give_rows(self, rows: np.ndarray, positions: np.ndarray, wave: str) -> bool:
        exponents = 2 * np.arange(rows.shape[1]) / _span(self.width, self.endpoint)
        logarithms = exponents * math.log(self.base)
        angles = positions[:, None] * np.exp(-logarithms)
        expected = WAVES[wave](angles)
        # An error in an exponent grows with the exponent, and one in an angle with the angle.
        limit = ROUNDING * (np.abs(expected) + angles * (1 + logarithms))
        return bool(np.all(np.abs(rows - expected) <= limit))


def frequencies_of(table: np.ndarray, wave: str, width: int) -> Frequencies | None:
    """`table` has a row for each position from 0, and a column for each frequency."""
    if min(table.shape) < 2 or np.any(table[0] != WAVES[wave](0)):
        return None
    second = _frequency(table[:, 1], wave)
    if second is None:
        return None
    return next((found for found in _candidates(second, width) if found.give(table, wave)), None)


def _span(width: int, endpoint: bool) -> int:
    return width - 2 if endpoint else width


def _frequency(column: np.ndarray, wave: str) -> float | None:
    if not 0 < column[1] < 1:
        return None
    rough = INVERSES[wave](column[1])
    # A small angle hardly shows in its cosine, so look again where the angle is near 1.
    position = min(max(int(1 / rough), 1), len(column) - 1)
    if not 0 < column[position] <= 1:
        return rough
    return INVERSES[wave](column[position]) / position


def _candidates(second: float, width: int) -> Iterator[Frequencies]:
    """Those with about this second frequency. The roundest base comes first."""
    if not 0 < second < 1 or -math.log(second) * width / 2 > math.log(np.finfo(np.float32).max):
        return
    for digits in range(1, MAX_DIGITS + 1):
        for endpoint in (False, True):
            base = float(f"{second ** (-_span(width, endpoint) / 2):.{digits}g}")
            yield Frequencies(width, base, endpoint)
