"""Keras's initial weights."""

import torch
from torch import nn


def init_like_keras(model: nn.Module) -> None:
    """Give every conv and linear layer a Glorot-uniform weight and a zero bias."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)


def variance_scaling_(weight: torch.Tensor, scale: float, mode: str) -> None:
    """Keras's He, LeCun and Glorot normal initialisers, which cut at two deviations."""
    fan_in, fan_out = weight[0].numel(), weight[:, 0].numel()
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    std = (scale / fans[mode]) ** 0.5 / 0.87962566  # makes up for the cut
    nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)
