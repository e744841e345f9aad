"""Giving PyTorch's dropouts the masks that Keras's drew."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ports import tolerances
from ports.comparison.models.arrangement import MAX_PERMUTATIONS


class Draw(NamedTuple):
    """One call of a Keras dropout."""

    input: np.ndarray
    uniform: np.ndarray  # the random numbers that made its mask, in the input's shape


class Replay:
    """Gives each PyTorch dropout the numbers of the Keras dropout that had the same input."""

    def __init__(self, draws: list[tuple[np.ndarray, np.ndarray]]) -> None:
        self.unused = [Draw(*draw) for draw in draws]

    def __call__(self, x: np.ndarray) -> np.ndarray | None:
        """The uniform numbers for a dropout on `x`, or None if Keras had no such dropout."""
        best, best_index, least_error = None, 0, np.inf
        for index, draw in enumerate(self.unused):
            for arranged in _arrangements(draw, x):
                error = _error(arranged.input, x)
                if error < least_error:
                    best, best_index, least_error = arranged, index, error
        if best is None or least_error > tolerances.UNSTEADY_OUTPUTS:
            return None
        del self.unused[best_index]
        return best.uniform


def _arrangements(draw: Draw, x: np.ndarray) -> Iterator[Draw]:
    """The draw in each layout that `x` could have."""
    if draw.input.shape == x.shape and x.ndim == 2:  # flattened features, in another order
        for columns in _feature_orders(draw.input, x):
            yield Draw(draw.input[:, columns], draw.uniform[:, columns])
    for order in itertools.islice(itertools.permutations(range(draw.input.ndim)), MAX_PERMUTATIONS):
        moved = draw.input.transpose(order)
        if moved.squeeze().shape == x.squeeze().shape:
            yield Draw(moved.reshape(x.shape), draw.uniform.transpose(order).reshape(x.shape))


def _feature_orders(keras: np.ndarray, torch: np.ndarray) -> Iterator[np.ndarray]:
    """Channels first for each possible number of channels, and then whatever the values suggest."""
    features = torch.shape[1]
    for channels in range(1, features):
        if features % channels == 0:
            yield np.arange(features).reshape(-1, channels).T.ravel()
    torch_ranks = np.argsort(np.argsort(torch.sum(0), kind="stable"))
    yield np.argsort(keras.sum(0), kind="stable")[torch_ranks]


def _error(keras: np.ndarray, torch: np.ndarray) -> float:
    as_they_are = tolerances.relative_error(keras, torch)
    # A ReLU may stand on either side of a dropout.
    after_relu = tolerances.relative_error(keras.clip(0), torch.clip(0))
    # All errors within rounding count as equal, so that the earlier of two fits wins.
    return max(min(as_they_are, after_relu), tolerances.OUTPUTS)
