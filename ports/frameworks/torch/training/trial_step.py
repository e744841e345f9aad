"""A port's own `train_step`, with each update replaced as it is in `keras/training/own_step.py`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ports.frameworks.learner import TRIAL_MOVE


class TrialOptimizer:
    def __init__(self, optimizer: Any, received: dict[torch.Tensor, torch.Tensor]) -> None:
        self.param_groups, self.zero_grad = optimizer.param_groups, optimizer.zero_grad
        self.received = received

    @torch.no_grad()
    def step(self) -> None:
        reached = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        largest = max(float(p.grad.abs().max()) for p in reached)
        for p in reached:
            self.received[p] = self.received.get(p, 0) + p.grad.to_dense()
            p -= p.grad * (TRIAL_MOVE / max(largest, 1))


def trial_step(
    train_step: Callable[..., Any], model: nn.Module, optimizer: Any, *batch: Any
) -> dict[str, float]:
    """Gives its logs. The weights end as they began, with the sum of their updates' gradients."""
    before = {p: p.detach().clone() for p in model.parameters()}
    received: dict[torch.Tensor, torch.Tensor] = {}
    trial: Any
    if isinstance(optimizer, dict):
        trial = {name: TrialOptimizer(each, received) for name, each in optimizer.items()}
    else:
        trial = TrialOptimizer(optimizer, received)
    try:
        return {name: float(x) for name, x in train_step(model, trial, *batch).items()}
    finally:
        for p, values in before.items():
            p.data.copy_(values)
            p.grad = received.get(p)
