"""Tables of positions, as in the Transformer and in rotary embeddings."""

import numpy as np


def inverse_frequencies(width: int, base: float = 10000) -> np.ndarray:
    """One for each pair of channels, falling from 1 towards 1 / base."""
    return (base ** -(np.arange(0, width, 2) / width)).astype("float32")


def position_angles(length: int, width: int, base: float = 10000) -> np.ndarray:
    return np.arange(length, dtype="float32")[:, None] * inverse_frequencies(width, base)


def sinusoids(length: int, width: int, base: float = 10000, interleaved: bool = True) -> np.ndarray:
    """A row for each position: sines and cosines in turn, or else all the sines first."""
    angles = np.arange(length)[:, None] / base ** (np.arange(0, width, 2) / width)
    waves = np.stack([np.sin(angles), np.cos(angles)], axis=2 if interleaved else 1)
    return waves.reshape(length, -1)[:, :width].astype("float32")
