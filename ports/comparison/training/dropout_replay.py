"""Giving PyTorch's dropouts the masks that Keras's drew."""

import itertools
from collections.abc import Iterator

import numpy as np

from ports import tolerances


class Replay:
    """For each PyTorch dropout, the draws of the Keras dropout whose input is most like its own."""

    def __init__(self, draws: list[tuple[np.ndarray, np.ndarray]]) -> None:
        """`draws` has each Keras dropout's input, and the uniform draws that made its mask."""
        self.waiting = list(draws)

    def __call__(self, x: np.ndarray) -> np.ndarray | None:
        options = [
            (error, place, drawn)
            for place, pair in enumerate(self.waiting)
            for error, drawn in _arranged(*pair, x)
        ]
        error, place, drawn = min(options, key=lambda option: option[0], default=(np.inf, 0, None))
        if error > tolerances.UNSTEADY_OUTPUTS:
            return None
        del self.waiting[place]
        return drawn


def _arranged(
    seen: np.ndarray, drawn: np.ndarray, x: np.ndarray
) -> Iterator[tuple[float, np.ndarray]]:
    """The draws in each arrangement that `x` could have, after how far `seen` then is from `x`."""
    if seen.shape == x.shape and x.ndim == 2:  # flattened features, in another order
        for places in _feature_orders(seen, x):
            yield _distance(seen[:, places], x), drawn[:, places]
    for order in itertools.islice(itertools.permutations(range(seen.ndim)), 120):
        if seen.transpose(order).squeeze().shape == x.squeeze().shape:
            moved, draws = (array.transpose(order).reshape(x.shape) for array in (seen, drawn))
            yield _distance(moved, x), draws


def _feature_orders(seen: np.ndarray, x: np.ndarray) -> Iterator[np.ndarray]:
    """Channels first for each possible number of channels, and then whatever the values suggest."""
    count = x.shape[1]
    for channels in range(1, count):
        if count % channels == 0:
            yield np.arange(count).reshape(-1, channels).T.ravel()
    ranks = np.argsort(np.argsort(x.sum(0), kind="stable"))
    yield np.argsort(seen.sum(0), kind="stable")[ranks]


def _distance(seen: np.ndarray, x: np.ndarray) -> float:
    """Rounding counts as none, so that the earlier of two fits wins."""
    # A ReLU may stand on either side of a dropout.
    error = min(
        tolerances.relative_error(seen, x), tolerances.relative_error(seen.clip(0), x.clip(0))
    )
    return max(error, tolerances.OUTPUTS)
