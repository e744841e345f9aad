"""Tables of positions, as in the Transformer and in rotary embeddings."""

import torch


def inverse_frequencies(width: int, base: float = 10000) -> torch.Tensor:
    """One for each pair of channels, falling from 1 towards 1 / base."""
    return base ** -(torch.arange(0, width, 2) / width)


def position_angles(length: int, width: int, base: float = 10000) -> torch.Tensor:
    return torch.arange(length)[:, None] * inverse_frequencies(width, base)


def sinusoids(
    length: int, width: int, base: float = 10000, interleaved: bool = True
) -> torch.Tensor:
    """A row for each position: sines and cosines in turn, or else all the sines first."""
    angles = torch.arange(length)[:, None] * base ** -(torch.arange(0, width, 2) / width)
    waves = torch.stack([angles.sin(), angles.cos()], dim=2 if interleaved else 1)
    return waves.flatten(1)[:, :width]
