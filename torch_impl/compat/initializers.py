"""Keras's initial weights."""

from torch import nn


def init_like_keras(model: nn.Module) -> None:
    """Give every conv and linear layer a Glorot-uniform weight and a zero bias."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
