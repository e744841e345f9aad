"""Keras's dropout, noise layers and distributions that PyTorch lacks."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


def truncated_normal(shape: tuple[int, ...], **options: Any) -> torch.Tensor:
    """Standard normal numbers within two deviations of zero."""
    centred = 2 * torch.rand(shape, **options) - 1
    return math.sqrt(2) * torch.erfinv(centred * math.erf(math.sqrt(2)))


def random_gamma(shape: tuple[int, ...], concentration: float, **options: Any) -> torch.Tensor:
    concentrations = torch.full(shape, float(concentration), **options)
    return torch.distributions.Gamma(concentrations, 1.0).sample()


def shared_dropout(x: torch.Tensor, p: float, shared_dims: tuple[int, ...]) -> torch.Tensor:
    """Keeps or drops all values along `shared_dims` together, in either mode."""
    shape = [1 if dim in shared_dims else size for dim, size in enumerate(x.shape)]
    return x * F.dropout(x.new_ones(shape), p)


class SharedDropout(nn.Dropout):
    """Dropout that keeps or drops all values along `shared_dims` together."""

    def __init__(self, p: float, shared_dims: tuple[int, ...]) -> None:
        super().__init__(p)
        self.shared_dims = shared_dims

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return shared_dropout(x, self.p, self.shared_dims) if self.training else x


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
