"""How far each value of a tensor may be from the source's."""

import functools

import numpy as np

from ports import tolerances

MIN_SAMPLE = 3  # fewer values may all be near zero by chance, and tell nothing of a scale
SCRAMBLED_SHARE = 0.5
SMALLEST = 1e-30  # some kernels round what lies below to zero


def _finite(array: np.ndarray) -> np.ndarray:
    magnitudes = np.abs(array.astype(np.result_type(array, np.float32), copy=False))
    return np.where(np.isfinite(magnitudes), magnitudes, 0)


def largest(array: np.ndarray) -> float:
    """The largest finite magnitude."""
    found = max(float(array.max()), -float(array.min()))
    return found if np.isfinite(found) else float(_finite(array).max())


def _own_largest(array: np.ndarray) -> np.ndarray:
    """For each value, the least of the largest magnitudes in its row, its channel and so on."""
    magnitudes = _finite(array)
    found = [magnitudes.max()]
    for axis, length in enumerate(array.shape):
        if axis == 0 or array.size // length >= MIN_SAMPLE:
            others = tuple(other for other in range(array.ndim) if other != axis)
            found.append(magnitudes.max(others, keepdims=True))
    return np.broadcast_to(functools.reduce(np.minimum, found), array.shape)


def own_scales(expected: np.ndarray) -> np.ndarray:
    """So that a large row or channel hides no fault in a small one."""
    return np.maximum(_own_largest(expected), SMALLEST / tolerances.OUTPUTS)


def negligible(usual: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """For a tensor of this shape: what is lost in the rounding of each channel's `usual` values."""
    magnitudes = _finite(usual)
    found = [magnitudes.max(initial=0)]
    for axis in range(1, usual.ndim) if usual.ndim == len(shape) else ():
        if usual.shape[axis] == shape[axis]:
            others = tuple(other for other in range(usual.ndim) if other != axis)
            found.append(magnitudes.max(others, keepdims=True, initial=0))
    return tolerances.LAST_DIGIT * functools.reduce(np.minimum, found)


def for_noise(noisy: list[np.ndarray], expected: np.ndarray) -> np.ndarray:
    """From the source's results with other rounding. It is tight wherever the source is steady."""
    moved = np.max([tolerances.gaps(array, expected) for array in noisy], axis=0)
    # A value may have stayed put by chance, while those around it moved.
    moved = np.atleast_1d(np.maximum(moved, _own_largest(moved)))
    # Where rounding scrambles much of a vector, the rest stays put only while it is saturated.
    is_scrambled = moved > tolerances.CHAOTIC_OUTPUTS * own_scales(expected)
    in_scrambled_vector = is_scrambled.mean(-1, keepdims=True) > SCRAMBLED_SHARE
    moved = np.where(in_scrambled_vector, moved.max(-1, keepdims=True), moved)
    return tolerances.NOISE_MARGIN * moved.reshape(expected.shape)
