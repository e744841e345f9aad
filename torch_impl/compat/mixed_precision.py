"""Keras's mixed-precision policies and its `LossScaleOptimizer`."""

from typing import Any

import torch
from torch import nn


def mixed_precision(model: nn.Module, dtype: torch.dtype) -> Any:
    return torch.autocast(next(model.parameters()).device.type, dtype)


def in_float32(outputs: Any) -> Any:
    """As Keras gives them to a loss."""
    if isinstance(outputs, dict):
        return {key: in_float32(item) for key, item in outputs.items()}
    if isinstance(outputs, list | tuple):
        return tuple(map(in_float32, outputs))
    return outputs.float() if outputs.is_floating_point() else outputs


def add_scaler(optimizer: Any, scale: float, growth_interval: int, good_steps: int = 0) -> None:
    """Give it a `scaler`, which is saved in its state dict."""
    device = optimizer.param_groups[0]["params"][0].device
    scaler = torch.amp.GradScaler(device.type, scale, growth_interval=growth_interval)
    scaler.load_state_dict(scaler.state_dict() | {"_growth_tracker": good_steps})
    optimizer.scaler = scaler
    optimizer.register_state_dict_post_hook(lambda _, s: s | {"scaler": scaler.state_dict()})
    optimizer.register_load_state_dict_pre_hook(lambda _, s: scaler.load_state_dict(s["scaler"]))


def scaled_step(optimizer: Any, loss: torch.Tensor) -> None:
    """`backward` and `step`. A step whose gradients overflow is skipped, and lowers the scale."""
    scaler = getattr(optimizer, "scaler", None) or torch.amp.GradScaler(enabled=False)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
