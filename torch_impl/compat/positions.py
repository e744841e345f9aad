"""Tables of positions, as in the Transformer and in rotary embeddings."""

import torch


def inverse_frequencies(width: int, base: float = 10000, endpoint: bool = False) -> torch.Tensor:
    """One for each pair of channels, falling from 1 towards 1 / base; with `endpoint`, to it."""
    return base ** -(torch.arange(0, width, 2) / (width - 2 if endpoint else width))


def position_angles(
    length: int, width: int, base: float = 10000, endpoint: bool = False
) -> torch.Tensor:
    return torch.arange(length)[:, None] * inverse_frequencies(width, base, endpoint)


def sinusoids(
    length: int, width: int, base: float = 10000, endpoint: bool = False, interleaved: bool = True
) -> torch.Tensor:
    """A row for each position: sines and cosines in turn, or else all the sines first."""
    angles = position_angles(length, width, base, endpoint)
    waves = torch.stack([angles.sin(), angles.cos()], dim=2 if interleaved else 1)
    return waves.flatten(1)[:, :width]
