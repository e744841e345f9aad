"""Changes to ordinary inputs that show what those hide: limits, masks and small constants."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ports.checking.inputs import Domain, padded_steps
from ports.frameworks.thresholds import Thresholds
from ports.graph.text import TEXT

SCALES = (30.0, 1e-3)
MORE_SCALES = (5.0, 200.0, 1e3, 0.05)
MILD_SCALES = (1.0, 3.0, 0.3, 10.0, 0.1)
# Limits outside this range stand for zero or infinity, as in `log(x + 1e-12)` and in masks.
SMALLEST_LIMIT, LARGEST_LIMIT = 1e-6, 1e8
MAX_MARKERS = 6
LIMITS_AT_ONCE, MAX_GROUPS_OF_LIMITS = 2, 12


@dataclass(frozen=True)
class Variation:
    about: str  # completes "on inputs ..."
    change: Callable[[np.ndarray, Domain], np.ndarray]
    essential: bool = True  # even for a model that takes long over each row


@dataclass
class Variations:
    thresholds: Thresholds
    kept: list[float]  # markers that the user's example has: it shows where they may stand
    missing: list[float]  # NaN or infinity, where a model searches its inputs for them
    domains: list[Domain]  # of all the inputs
    random: np.random.Generator

    def __iter__(self) -> Iterator[Variation]:
        for scale in self._scales():
            change = functools.partial(self._scaled, scale)
            about = f"{scale:g} times the usual size"
            yield Variation(about, change, essential=scale not in MORE_SCALES)
        yield from self.paddings()
        if len(self.domains) > 1:
            yield Variation("with other masks", self._other_mask)
        yield from self._of_columns()
        for marker in (*self._markers(), *self.missing):
            yield Variation(f"that hold {marker:g}", functools.partial(self._holding, [marker]))
        for limits in self._limits():
            about = (
                f"near {' or '.join(f'{limit:g}' for limit in limits) or 'the first and last id'}"
            )
            yield Variation(about, functools.partial(self._near, limits), essential=False)
        yield Variation("of both signs", self._of_both_signs, essential=False)
        if 0 not in self.thresholds.markers:  # a row that is all padding means nothing
            yield Variation("of zeros", self._zeros, essential=False)

    def _of_columns(self) -> Iterator[Variation]:
        columns = (domain.column for domain in self.domains if domain.column)
        abouts = (about for column in columns for about, _ in column.revealing(self.random))
        for about in dict.fromkeys(abouts):
            yield Variation(about, functools.partial(self._filled, about))

    def _filled(self, about: str, array: np.ndarray, domain: Domain) -> np.ndarray:
        if not domain.column or domain.ids:
            return array
        return domain.column.filled(about, array, self.random)

    def shifts(self) -> Iterator[Variation]:
        """They move a whole batch's mean, size and extremes, which a branch may go by."""
        for scale in MILD_SCALES:
            about = f"{scale:g} times the usual size"
            yield Variation(about, functools.partial(self._scaled, scale))
            yield Variation(f"{about}, all positive", functools.partial(self._of_one_sign, scale))
            yield Variation(f"{about}, all negative", functools.partial(self._of_one_sign, -scale))

    def paddings(self) -> Iterator[Variation]:
        for marker in self._markers():
            yield Variation(f"padded with {marker:g}", functools.partial(self._padded, marker))

    def _markers(self) -> list[float]:
        return sorted(self.thresholds.markers - {*self.kept}, key=abs)[:MAX_MARKERS]

    def _limits(self) -> list[list[float]]:
        """A few at a time, so that even a narrow input holds the numbers around each."""
        limits = {*self.thresholds.limits, *self.thresholds.whole_limits}
        usable = sorted(limit for limit in limits if abs(limit) <= LARGEST_LIMIT)
        size = max(LIMITS_AT_ONCE, math.ceil(len(usable) / MAX_GROUPS_OF_LIMITS))
        return [[], *(usable[start : start + size] for start in range(0, len(usable), size))]

    def _scales(self) -> list[float]:
        """The usual ones, and a power of ten past each limit that those do not reach."""
        limits = {*self.thresholds.limits, *self.thresholds.whole_limits}
        sizes = {abs(limit) for limit in limits if SMALLEST_LIMIT <= abs(limit) <= LARGEST_LIMIT}
        large = {10.0 ** math.ceil(math.log10(4 * size)) for size in sizes if size > 100}
        small = {10.0 ** math.floor(math.log10(size)) for size in sizes if size < 1e-3}
        return list(dict.fromkeys([*SCALES, *MORE_SCALES, *sorted(large | small)]))

    def _is_quantity(self, array: np.ndarray, domain: Domain) -> bool:
        """Whether its values measure something, as ids and masks do not."""
        if domain.ids or array.dtype == bool or domain.dtype == TEXT:
            return False
        if domain.column and domain.column.only is not None:
            return False
        is_alone = len(self.domains) == 1  # and so no mask
        return is_alone or not np.isin(array, (0, 1)).all()

    def _instead(self, array: np.ndarray, domain: Domain, values: np.ndarray) -> np.ndarray:
        """These values in the array's type, but for its padding, which stays."""
        if array.dtype.kind in "iu":
            ends = np.iinfo(array.dtype)
            lowest, highest = (0, domain.ids - 1) if domain.ids else (ends.min, ends.max)
            values = values.round().clip(lowest, highest)
        elif domain.ids:
            values = values.round().clip(0, domain.ids - 1)
        padding = [*self.kept, *([] if domain.padding is None else [domain.padding])]
        stays = np.isin(array, padding) | np.isin(values, self.kept)
        return np.where(stays, array, values).astype(array.dtype)

    def _scaled(self, scale: float, array: np.ndarray, domain: Domain) -> np.ndarray:
        if not self._is_quantity(array, domain):
            return array
        if array.dtype.kind in "iu" and array.max() <= 1:  # made up, with nothing to go by
            return self._instead(array, domain, scale * self.random.random(array.shape))
        return self._instead(array, domain, scale * array.astype(np.float64))

    def _of_one_sign(self, scale: float, array: np.ndarray, domain: Domain) -> np.ndarray:
        if not self._is_quantity(array, domain):
            return array
        return self._instead(array, domain, scale * np.abs(array, dtype=np.float64))

    def _of_both_signs(self, array: np.ndarray, domain: Domain) -> np.ndarray:
        if not self._is_quantity(array, domain) or array.min() < 0:
            return array
        size = max(float(array.max()), 10.0)
        return self._instead(array, domain, size * self.random.uniform(-1, 1, array.shape))

    def _zeros(self, array: np.ndarray, domain: Domain) -> np.ndarray:
        """Whole vectors, but only steps of a sequence, whose spread would else be rounding."""
        if not (domain.ids or self._is_quantity(array, domain)):
            return array
        return np.zeros_like(array) if array.ndim <= 2 else self._padded(0, array, domain)

    def _other_mask(self, array: np.ndarray, domain: Domain) -> np.ndarray:
        """Rows that are padded on the left and on the right in turn. Each keeps a step."""
        is_mask = array.ndim == 2 and array.dtype.kind in "biu" and np.isin(array, (0, 1)).all()
        if not is_mask or domain.ids or domain.column:
            return array
        rows, length = array.shape
        kept = np.arange(length) >= self.random.integers(1, max(length, 2), (rows, 1)) % length
        kept[1::2] = kept[1::2, ::-1].copy()
        return kept.astype(array.dtype)

    def _may_hold(self, number: float, array: np.ndarray, domain: Domain) -> bool:
        if array.dtype.kind in "iu":
            ends = np.iinfo(array.dtype)
            if number % 1 or not ends.min <= number <= ends.max:
                return False
        return number % 1 == 0 if domain.ids else self._is_quantity(array, domain)

    def _padded(self, marker: float, array: np.ndarray, domain: Domain) -> np.ndarray:
        if array.ndim < 2 or not self._may_hold(marker, array, domain):
            return array
        array = array.copy()
        array[padded_steps(array.shape, self.random)] = marker
        return array

    def _holding(self, numbers: list[float], array: np.ndarray, domain: Domain) -> np.ndarray:
        """Some of its values are these numbers, but never a whole sequence."""
        numbers = [number for number in numbers if self._may_hold(number, array, domain)]
        if not numbers:
            return array
        chosen = self.random.random(array.shape) < 0.3
        chosen.flat[0] = True
        if array.ndim > 1 and array.shape[1] > 1:
            rows = np.arange(len(array))
            chosen[rows, (rows + 1) % array.shape[1]] = False
        chosen &= ~np.isin(array, self.kept)
        array = array.copy()
        array[chosen] = np.resize(self.random.permutation(numbers), np.count_nonzero(chosen))
        return array

    def _near(self, limits: list[float], array: np.ndarray, domain: Domain) -> np.ndarray:
        if domain.ids:
            near = {int(n) + step for n in limits or (0, domain.ids) for step in (-1, 0, 1)}
            numbers = [float(n) for n in near if 0 <= n < domain.ids]
        else:
            numbers = [limit * factor for limit in limits for factor in (0.99, 1, 1.01)]
        return self._holding(sorted({*numbers} - {*self.kept}), array, domain)
