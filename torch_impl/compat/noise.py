"""Keras's dropout and noise layers that PyTorch lacks."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class SharedDropout(nn.Dropout):
    """Dropout that keeps or drops all values along `shared_dims` together."""

    def __init__(self, p: float, shared_dims: tuple[int, ...]) -> None:
        super().__init__(p)
        self.shared_dims = shared_dims

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return x
        shape = [1 if dim in self.shared_dims else size for dim, size in enumerate(x.shape)]
        return x * F.dropout(x.new_ones(shape), self.p)


class GaussianNoise(nn.Module):
    def __init__(self, std: float) -> None:
        super().__init__()
        self.std = std

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.std * torch.randn_like(x) if self.training else x


class GaussianDropout(nn.Module):
    """Multiplies by noise of mean 1, and of the variance that dropout at this rate has."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.std = math.sqrt(rate / (1 - rate))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * (1 + self.std * torch.randn_like(x)) if self.training else x
