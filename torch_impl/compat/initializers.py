"""Keras's initial weights."""

import math

import torch
from torch import nn


def init_like_keras(model: nn.Module) -> None:
    """Give every conv and linear layer a Glorot-uniform weight and a zero bias."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)


def variance_scaling_(
    weight: torch.Tensor, scale: float, mode: str, distribution: str = "truncated_normal"
) -> None:
    """Keras's `VarianceScaling`, and so its He, LeCun and Glorot initialisers."""
    window = math.prod(weight.shape[2:])
    fan_out, fan_in = weight.shape[0] * window, weight.shape[1] * window
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    std = math.sqrt(scale / fans[mode])
    if distribution == "uniform":
        nn.init.uniform_(weight, -std * math.sqrt(3), std * math.sqrt(3))
    elif distribution == "truncated_normal":
        std /= 0.87962566  # what cutting at two deviations leaves of one
        nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)
    else:
        nn.init.normal_(weight, std=std)
