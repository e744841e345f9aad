"""The numbers at which a running model acts otherwise. Inputs are drawn on both sides of them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

NO_END = 1 << 30  # exporters write numbers past this for a slice without an end
MAX_EDGES = 64  # of buckets
SAMPLE = 16  # values that tell one tensor from another


@dataclass
class Thresholds:
    limits: set[float] = field(default_factory=set)  # floats are compared with or clipped at these
    whole_limits: set[int] = field(default_factory=set)  # and integers: ids, positions or lengths
    markers: set[float] = field(default_factory=set)  # tested for equality: padding, or "missing"
    lengths: set[int] = field(default_factory=set)  # an axis that is longer gets cut
    table_sizes: set[int] = field(default_factory=set)  # the rows of each table of embeddings
    resized_to: set[int] = field(default_factory=set)  # sides that images are enlarged to
    # NaN or infinity, after some values of each tensor that was searched for it.
    searched: dict[tuple[float, ...], set[float]] = field(default_factory=dict)

    def add_limits(self, numbers: Iterable[float], of_integers: bool) -> None:
        finite = [number for number in numbers if math.isfinite(number)]
        if of_integers:
            self.whole_limits.update(int(number) for number in finite if abs(number) < NO_END)
        else:
            self.limits.update(map(float, finite))

    def add_markers(self, numbers: Iterable[float]) -> None:
        self.markers.update(float(number) for number in numbers if math.isfinite(number))

    def add_search(self, array: np.ndarray, numbers: Iterable[float]) -> None:
        self.searched.setdefault(tuple(array.flat[:SAMPLE].tolist()), set()).update(numbers)

    def searched_in(self, arrays: list[np.ndarray]) -> set[float]:
        """What these inputs themselves may hold. A guard further on says nothing about them."""
        return {
            number
            for sample, numbers in self.searched.items()
            if any(sample) and any(np.isin(sample, x).all() for x in arrays if x.dtype != object)
            for number in numbers
        }

    def add_resize(self, before: Iterable[int], after: Iterable[int]) -> None:
        """A whole factor enlarges any input, but a fixed size shrinks a larger one."""
        self.resized_to.update(b for a, b in zip(before, after, strict=True) if 0 < a < b and b % a)

    def add_slice(
        self, start: int, stop: int, before: tuple[int, ...] = (), after: tuple[int, ...] = ()
    ) -> None:
        """A slice that has cut nothing yet may cut a longer input. Zero stands for no bound."""
        span = stop - start if 0 < stop < NO_END else -start
        has_cut = span in after and before != after
        if 1 < span < NO_END and not has_cut:
            self.lengths.add(span)
