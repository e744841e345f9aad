"""Weight mappings: invertible steps from Keras's layout of a tensor to PyTorch's.

One definition serves both directions, and gradients and optimizer state as well as weights.
"""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Permute:
    axes: tuple[int, ...]

    def apply(self, array: np.ndarray) -> np.ndarray:
        return array.transpose(self.axes)

    def undo(self, array: np.ndarray) -> np.ndarray:
        return array.transpose(np.argsort(self.axes))


@dataclass(frozen=True)
class Reshape:
    before: tuple[int, ...]
    after: tuple[int, ...]

    def apply(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(self.after)

    def undo(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(self.before)


@dataclass(frozen=True)
class Mapping:
    steps: tuple[Permute | Reshape, ...] = ()

    def to_torch(self, array: np.ndarray) -> np.ndarray:
        for step in self.steps:
            array = step.apply(array)
        return array

    def to_keras(self, array: np.ndarray) -> np.ndarray:
        for step in reversed(self.steps):
            array = step.undo(array)
        return array


def kernel(rank: int) -> Mapping:
    """A conv or dense kernel: (*window, in, out) to (out, in, *window)."""
    return Mapping((Permute((rank - 1, rank - 2, *range(rank - 2))),))


def kernel_after_flatten(features: tuple[int, ...], units: int) -> Mapping:
    """A dense kernel on flattened `features`: channels last in Keras, first in PyTorch."""
    size = math.prod(features)
    (permute,) = kernel(len(features) + 1).steps
    return Mapping(
        (
            Reshape((size, units), (*features, units)),
            permute,
            Reshape((units, features[-1], *features[:-1]), (units, size)),
        )
    )
