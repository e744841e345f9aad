"""Judging gradients: each tensor on its own scale, against the source's measured rounding noise."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ports import tolerances

Key = TypeVar("Key")  # what the caller knows a tensor by
Arrays = Mapping[Key, np.ndarray]
Nudge = Callable[[np.ndarray], np.ndarray]

# A ReLU within rounding of zero tips its gradient either way. These move each value a little
# further than rounding does, and both ways, so that what the port can tip, one of them tips.
NUDGES = (2e-6, -2e-6, 2e-5, -2e-5)
PATTERN = np.random.default_rng(0).uniform(-1, 1, 10_007).astype(np.float32)
# Where large terms cancel, as for a bias before BatchNorm, what is left depends on the order of
# the sum: one framework may leave this many times what the other does.
CANCELLATION_MARGIN = 100
# Where they cancel exactly in the source, the port may leave this share of the largest tensor.
RESIDUE = 1e-5
UNDERFLOW = 1e-25  # TensorFlow takes for zero what is under 1e-38, and PyTorch goes on with it
PLAIN = 1e-3  # of the largest tensor


@dataclass(frozen=True)
class Gap:
    """How far a tensor is from the source's, and how far it may be, as shares of its size."""

    error: float
    limit: float

    @property
    def ok(self) -> bool:
        return self.error <= self.limit


def judge(
    actual: Arrays[Key],
    expected: Arrays[Key],
    rerun: Callable[[Nudge], Arrays[Key]],
    keeps_zeros: bool = False,
) -> dict[Key, Gap]:
    """The gap of each tensor in `expected`.

    `rerun(nudge)` gives `expected` anew, with `nudge` applied to each input and weight of the
    source. It is called only while some tensor is too far off for the noise measured so far.
    With `keeps_zeros`, what lies exactly on a kink stays there, and so does not pass for noise.
    """
    sizes = {key: _size(array) for key, array in expected.items()}
    distances = {key: _distance(actual[key], array) for key, array in expected.items()}
    largest, noise = max(sizes.values(), default=0.0), dict.fromkeys(expected, 0.0)

    def gaps() -> dict[Key, Gap]:
        return {key: _gap(distances[key], sizes[key], noise[key], largest) for key in expected}

    for amount in NUDGES:
        doubtful = [key for key, gap in gaps().items() if not gap.ok and gap.error < math.inf]
        if not doubtful:
            break
        again = rerun(functools.partial(_nudged, amount=amount, keeps_zeros=keeps_zeros))
        for key, array in expected.items():
            if (moved := _distance(again[key], array)) < math.inf:
                noise[key] = max(noise[key], moved)
    return gaps()


def plainly_different(actual: Arrays[Key], expected: Arrays[Key]) -> list[Key]:
    """The tensors that are off by much, even beside the largest of them."""
    limit = PLAIN * max(map(_size, expected.values()))
    return [key for key, array in expected.items() if _distance(actual[key], array) > limit]


def _gap(distance: float, size: float, noise: float, largest: float) -> Gap:
    negligible = tolerances.GRADIENTS * largest
    allowed = max(
        UNDERFLOW,
        tolerances.GRADIENTS * size,
        tolerances.NOISE_MARGIN * noise,
        min(CANCELLATION_MARGIN * noise, negligible) if size else RESIDUE * largest,
    )
    # A tensor that holds only rounding has no size of its own.
    is_rounding = size * tolerances.UNSTEADY_GRADIENTS <= allowed <= negligible
    scale = max(largest if is_rounding else size, UNDERFLOW / tolerances.GRADIENTS)
    return Gap(distance / scale, allowed / scale)


def _size(array: np.ndarray) -> float:
    """The root mean square of its finite values."""
    size = _root_mean_square(array)
    return size if math.isfinite(size) else _root_mean_square(array[np.isfinite(array)])


def _distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """Where the source is finite. It is infinite if the port is not, or has another shape."""
    if np.shape(actual) != np.shape(expected):
        return math.inf
    with np.errstate(invalid="ignore", over="ignore"):
        difference = np.subtract(actual, expected, dtype=np.result_type(expected, np.float32))
    distance = _root_mean_square(difference)
    if not math.isfinite(distance):
        distance = _root_mean_square(difference[np.isfinite(expected)])
    return distance if math.isfinite(distance) else math.inf


def _root_mean_square(array: np.ndarray) -> float:
    flat = np.ravel(array, order="K")
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64) / max(flat.size, 1))


def _nudged(array: np.ndarray, amount: float, keeps_zeros: bool = False) -> np.ndarray:
    """Whole numbers stay, since they may be ids, masks or padding."""
    if array.dtype.kind != "f":
        return array
    # A new bias puts a row of zeros right on a kink.
    if array.ndim == 1 and not (keeps_zeros or array.any()):
        return np.full_like(array, amount * 1e-9)
    moved = array * np.resize(1 + amount * PATTERN, array.shape)
    return np.where(array == np.round(array), array, moved).astype(array.dtype, copy=False)
