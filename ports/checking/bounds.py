"""How far each value of a tensor may be from the source's."""

import functools
from collections.abc import Callable

import numpy as np

from ports import tolerances

MIN_SAMPLE = 3  # fewer values may all be near zero by chance, and tell nothing of a scale
SMALLEST = 1e-30  # some kernels round what lies below to zero


def _finite(array: np.ndarray) -> np.ndarray:
    magnitudes = np.abs(array.astype(np.result_type(array, np.float32), copy=False))
    return np.where(np.isfinite(magnitudes), magnitudes, 0)


def largest(array: np.ndarray) -> float:
    """The largest finite magnitude."""
    found = max(float(array.max()), -float(array.min()))
    return found if np.isfinite(found) else float(_finite(array).max())


def _least_of_slices(array: np.ndarray, summary: Callable[..., np.ndarray]) -> np.ndarray:
    """For each value, the least summary among its row, its channel and its other slices."""
    found = [summary(array)]
    for axis, length in enumerate(array.shape):
        if axis == 0 or array.size // length >= MIN_SAMPLE:
            others = tuple(other for other in range(array.ndim) if other != axis)
            found.append(summary(array, others, keepdims=True))
    return np.broadcast_to(functools.reduce(np.minimum, found), array.shape)


def own_scales(expected: np.ndarray) -> np.ndarray:
    """So that a large row or channel hides no fault in a small one."""
    return np.maximum(_least_of_slices(_finite(expected), np.max), SMALLEST / tolerances.OUTPUTS)


def for_noise(noisy: list[np.ndarray], expected: np.ndarray) -> np.ndarray:
    """From the source's results with other rounding. It is tight wherever the source is steady."""
    moved = np.max([tolerances.gaps(array, expected) for array in noisy], axis=0)
    # A value may have stayed put by chance, while those around it moved.
    typical = 2 * _least_of_slices(_finite(moved), np.mean)
    return tolerances.NOISE_MARGIN * np.maximum(moved, typical)
