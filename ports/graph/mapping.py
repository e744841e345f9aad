"""Weight mappings: invertible steps from Keras's layout of a tensor to PyTorch's.

One definition serves both directions, and gradients and optimizer state as well as weights.
"""

import math
from dataclasses import dataclass
from typing import Any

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
class Reorder:
    """Rearranges equal blocks of the first axis: the gates of a recurrent layer."""

    blocks: tuple[int, ...]

    def apply(self, array: np.ndarray) -> np.ndarray:
        parts = np.split(array, len(self.blocks))
        return np.concatenate([parts[index] for index in self.blocks])

    def undo(self, array: np.ndarray) -> np.ndarray:
        return Reorder(tuple(np.argsort(self.blocks))).apply(array)


@dataclass(frozen=True)
class AsComplex:
    """Keras holds the real and imaginary parts along a last axis."""

    def apply(self, array: np.ndarray) -> np.ndarray:
        return array[..., 0] + 1j * array[..., 1]

    def undo(self, array: np.ndarray) -> np.ndarray:
        return np.stack([array.real, array.imag], -1)


@dataclass(frozen=True)
class Mapping:
    steps: tuple[Permute | Reshape | Reorder | AsComplex, ...] = ()

    def to_torch(self, array: np.ndarray) -> np.ndarray:
        for step in self.steps:
            array = step.apply(array)
        return array

    def to_keras(self, array: np.ndarray) -> np.ndarray:
        for step in reversed(self.steps):
            array = step.undo(array)
        return array


UNCHANGED = Mapping()
COMPLEX = Mapping((AsComplex(),))


@dataclass(frozen=True)
class Location:
    """A tensor or variable that holds a weight, or a share of it. Two whole locations add up."""

    name: str
    mapping: Mapping = UNCHANGED
    rows: tuple[int, int] | None = None  # where the tensor stacks several weights
    column: int | None = None  # where the weight, once mapped, has a column for each location


def gather(locations: tuple[Location, ...], tensors: dict[str, Any]) -> np.ndarray:
    """A weight, from PyTorch's tensors by name."""
    parts = [tensors[h.name][slice(*h.rows)] if h.rows else tensors[h.name] for h in locations]
    stacked = locations[0].column is not None
    return locations[0].mapping.to_keras(
        np.stack(parts, 1) if stacked else sum(parts[1:], parts[0])
    )


def scatter(
    locations: tuple[Location, ...], array: np.ndarray, tensors: dict[str, np.ndarray]
) -> None:
    """Write a weight into PyTorch's tensors. Of two that add up, the second gets zeros."""
    array = locations[0].mapping.to_torch(array)
    for place, location in enumerate(locations):
        if location.column is not None:
            part = array[:, location.column]
        elif place == 0:
            part = array
        else:
            part = np.zeros_like(array)
        tensors[location.name][slice(*location.rows) if location.rows else ...] = part


def gather_one(locations: tuple[Location, ...], tensors: dict[str, Any]) -> np.ndarray:
    """For a gradient or a moment, which is the same in two locations that add up."""
    return gather(locations if locations[0].column is not None else locations[:1], tensors)


def scatter_all(
    locations: tuple[Location, ...], array: np.ndarray, tensors: dict[str, np.ndarray]
) -> None:
    """The reverse of `gather_one`."""
    for location in locations:
        scatter((location,), array, tensors)


def kernel(rank: int) -> Mapping:
    """A conv or dense kernel: (*window, in, out) to (out, in, *window)."""
    return Mapping((Permute((rank - 1, rank - 2, *range(rank - 2))),))


def depthwise_kernel(shape: tuple[int, ...]) -> Mapping:
    """(*window, in, multiplier) to (in * multiplier, 1, *window)."""
    *window, inputs, multiplier = shape
    rank = len(shape)
    return Mapping(
        (
            Permute((rank - 2, rank - 1, *range(rank - 2))),
            Reshape((inputs, multiplier, *window), (inputs * multiplier, 1, *window)),
        )
    )


def kernel_after_flatten(
    features: tuple[int, ...], units: int, order: tuple[int, ...] | None = None
) -> Mapping:
    """A dense kernel on flattened `features`, which PyTorch holds in `order`: channels first."""
    size, rank = math.prod(features), len(features)
    order = order or (rank - 1, *range(rank - 1))
    return Mapping(
        (
            Reshape((size, units), (*features, units)),
            Permute((rank, *order)),
            Reshape((units, *(features[axis] for axis in order)), (units, size)),
        )
    )


def reordered_rows(features: tuple[int, ...], units: int, order: tuple[int, ...]) -> Mapping:
    """The same, for a kernel that stays (in, out)."""
    return Mapping((*kernel_after_flatten(features, units, order).steps, Permute((1, 0))))


def matrix(shape: tuple[int, ...], input_axes: int) -> Mapping:
    """A kernel whose leading axes are inputs and the rest outputs, to (out, in)."""
    flat = math.prod(shape[:input_axes]), math.prod(shape[input_axes:])
    return Mapping((Reshape(shape, flat), Permute((1, 0))))


def vector(shape: tuple[int, ...]) -> Mapping:
    return Mapping((Reshape(shape, (math.prod(shape),)),))
