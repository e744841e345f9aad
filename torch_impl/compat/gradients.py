"""A gradient of one's own, as `tf.custom_gradient` gives it."""

from collections.abc import Callable
from typing import Any

import torch


class ReplacedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: torch.Tensor, gradients: Callable[..., Any], *inputs: Any) -> Any:
        ctx.gradients = gradients
        return y.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, None, *ctx.gradients(gradient)


def with_gradient(
    y: torch.Tensor, inputs: Any, backward: Callable[..., Any], *saved: Any
) -> torch.Tensor:
    """`y`, whose gradient goes only to `inputs`, as `backward(gradient, *saved)` gives it."""
    if not torch.is_grad_enabled():
        return y.clone()
    several = isinstance(inputs, tuple)

    def gradients(gradient: torch.Tensor) -> Any:
        found = backward(gradient, *saved)
        return found if several else (found,)

    return ReplacedGradient.apply(y.detach(), gradients, *(inputs if several else (inputs,)))
