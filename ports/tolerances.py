"""How close counts as equal. Every check, in the product and in `parity/`, takes its bound here.

Bounds apply to `relative_error`. float32 rounds at 6e-8, and two frameworks add in different
orders, so exact ports differ by 1e-7 to 1e-6; porting mistakes cost 1e-3 or more.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Arrays = Mapping[Any, np.ndarray]

# Scaling rounds once or twice: Keras multiplies by 1/255 where `ToTensor` divides.
PIXELS = 1e-6
# Sampling coordinates are float32, good to 2e-6 of a pixel at 32, and an edge spans the full range.
AUGMENTED_PIXELS = 2e-5
# Activations, logits and losses of the reference pairs: four or five layers of sums.
PAIR_OUTPUTS = 1e-5
# A model of any size against its export or port: wider sums and more layers round more.
OUTPUTS = 1e-4
# Some models, such as deep untrained ones, amplify rounding past that. Their bound is this many
# times what rounding is measured to do to the source itself.
NOISE_MARGIN = 4
# Far from its usual values, a channel may be all but zero, and have no scale of its own.
LAST_DIGIT = 1e-6
# Two tensors this close are taken for the same one, to pair them. It decides no verdict.
UNSTEADY_OUTPUTS = 1e-3
# Where rounding alone moves most of an output by this much, agreeing with it proves nothing.
CHAOTIC_OUTPUTS = 1e-2
# Gradients sum over the batch and every position as well. An update is the difference of two
# weights far larger than itself, so it keeps fewer digits.
GRADIENTS = UPDATES = 1e-4
# Of a step's number, in the few float32 operations that lead from it to a learning rate.
STEP_ROUNDING = 4e-7
# In a large model some ReLU is always within rounding of zero, and tips its gradient either way.
UNSTEADY_GRADIENTS = 3e-2
# Whole epochs run freely, and rounding compounds from step to step.
EPOCH_LOSS = 1e-3
# Weights that move less than this stand still, as under a learning rate of zero.
NO_MOVE = 1e-12


def gaps(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each value's difference. An infinity or a NaN is right only where the same is expected."""
    kind = np.result_type(actual, expected, np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        found = np.asarray(np.abs(np.subtract(actual, expected, dtype=kind)))
    if np.isfinite(found).all():
        return found
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(same, 0, np.where(np.isnan(found), np.inf, found))


def relative_error(actual: ArrayLike, expected: ArrayLike, scale: float | None = None) -> float:
    """The largest difference, as a share of `scale` or the largest expected magnitude.

    Infinite where the shapes differ, nothing was compared, or a value is not finite.
    """
    got, wanted = np.asarray(actual), np.asarray(expected)
    if got.shape != wanted.shape or not got.size:
        return float("inf")
    kind = np.result_type(got, wanted, np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = _largest(np.subtract(got, wanted, dtype=kind))
    return gap / max(scale or _largest(wanted), 1e-30) if np.isfinite(gap) else float("inf")


def _largest(array: np.ndarray) -> float:
    return max(float(array.max()), -float(array.min()))


def _norm(arrays: Iterable[np.ndarray]) -> float:
    return float(
        np.linalg.norm([np.linalg.norm(array.astype(np.float64).ravel()) for array in arrays])
    )


def norm_error(actual: Arrays, expected: Arrays) -> float:
    """Against all of `expected`, since the gradient of a bias before BatchNorm is only rounding."""
    error = _norm(actual[key] - array for key, array in expected.items()) / max(
        _norm(expected.values()), 1e-30
    )
    return error if np.isfinite(error) else float("inf")


def update_error(actual: Arrays, expected: Arrays, before: Arrays, steps: int = 1) -> float:
    """Of weights after some steps, against how far they moved. A step may round each twice."""
    gaps = (
        np.maximum(np.abs(actual[key] - array) - 2 * steps * np.spacing(np.abs(array)), 0)
        for key, array in expected.items()
    )
    moves = (array - before[key] for key, array in expected.items())
    error = _norm(gaps) / max(_norm(moves), NO_MOVE)
    return error if np.isfinite(error) else float("inf")
