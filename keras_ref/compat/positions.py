"""Tables of positions, as in the Transformer and in rotary embeddings."""

import numpy as np


def inverse_frequencies(width: int, base: float = 10000, endpoint: bool = False) -> np.ndarray:
    """One for each pair of channels, falling from 1 towards 1 / base; with `endpoint`, to it."""
    exponents = np.arange(0, width, 2) / (width - 2 if endpoint else width)
    return (base**-exponents).astype("float32")


def position_angles(
    length: int, width: int, base: float = 10000, endpoint: bool = False
) -> np.ndarray:
    return np.arange(length, dtype="float32")[:, None] * inverse_frequencies(width, base, endpoint)


def sinusoids(
    length: int, width: int, base: float = 10000, endpoint: bool = False, interleaved: bool = True
) -> np.ndarray:
    """A row for each position: sines and cosines in turn, or else all the sines first."""
    angles = position_angles(length, width, base, endpoint)
    waves = np.stack([np.sin(angles), np.cos(angles)], axis=2 if interleaved else 1)
    return waves.reshape(length, -1)[:, :width]
