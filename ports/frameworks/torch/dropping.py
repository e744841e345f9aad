"""Stochastic depth is written in many ways, so it is recognised by what it does."""

import math
from typing import Any

import torch
from torch import nn

from ports.errors import ModelError, users_code

SAMPLES = 20_000


def measure(module: nn.Module, args: Any) -> dict[str, Any]:
    """The rate and the shared axes, if in training the module acts as dropout does."""
    ones = torch.ones(SAMPLES, *(min(size, 2) for size in args[0].shape[1:]))
    try:
        with users_code():
            result = module.forward(ones, *args[1:])
    except ModelError:  # then it is something else, which gets reported
        return {}
    if not isinstance(result, torch.Tensor) or result.shape != ones.shape:
        return {}
    kept, scale = result != 0, float(result.max())
    if not 1 < scale < math.inf:
        return {}
    rate, dropped = round(1 - 1 / scale, 6), 1 - float(kept.float().mean())
    as_often = abs(dropped - rate) < 5 * math.sqrt(rate * (1 - rate) / SAMPLES)
    if not (as_often and bool((result[kept] == scale).all())):
        return {}
    axes = range(1, ones.dim())
    shared = (axis for axis in axes if bool((kept.all(axis) == kept.any(axis)).all()))
    return {"rate": rate, "shared_axes": tuple(shared)}
