"""Losses that a model computes inside its `forward`."""

import math
from typing import Any

import torch
from torch import Tensor

from ports.frameworks.torch.decomposition.table import decomposes

NONE, MEAN, SUM = range(3)  # as ATen numbers the reductions
LOWEST_LOG = -100.0  # in a binary cross-entropy


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == NONE:
        return losses
    return losses.mean() if reduction == MEAN else losses.sum()


@decomposes("binary_cross_entropy")
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    """A probability of exactly 0 or 1 gets no gradient, where a plain logarithm gives NaN."""
    is_zero, is_one = x == 0, x == 1
    log_yes = torch.where(is_zero, LOWEST_LOG, x.masked_fill(is_zero, 1).log())
    log_no = torch.where(is_one, LOWEST_LOG, (-x.masked_fill(is_one, 0)).log1p())
    losses = (target - 1) * log_no - target * log_yes
    return _reduced(losses if weight is None else losses * weight, reduction)


@decomposes("gaussian_nll_loss", whole=True)
def gaussian_nll_loss(
    x: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """PyTorch's own looks for negative variances, and sets their floor behind autograd's back."""
    var = torch.as_tensor(var)
    if var.dim() == x.dim() - 1:
        var = var.unsqueeze(-1)
    var = _with_floor(var, eps)
    losses = 0.5 * (var.log() + (x - target) ** 2 / var)
    if full:
        losses = losses + 0.5 * math.log(2 * math.pi)
    return _reduced(losses, ("none", "mean", "sum").index(reduction))


@decomposes("linear_cross_entropy", whole=True)
def linear_cross_entropy(
    x: Tensor, linear_weight: Tensor, target: Tensor, **settings: Any
) -> Tensor:
    """Its `options` only save memory, by kernels that have no decomposition."""
    settings.pop("options", None)
    return torch.nn.functional.linear_cross_entropy(x, linear_weight, target, **settings)


def _with_floor(x: Tensor, floor: float) -> Tensor:
    """The gradient passes as if there were none."""
    return x.clamp(min=floor).detach() + (x - x.detach())
