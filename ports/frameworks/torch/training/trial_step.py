"""Taking a whole PyTorch step as a `Trial`, after which the model is as it began."""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import nn

from ports.frameworks.learner import Trial
from ports.frameworks.torch.training.learner import as_array

Received = dict[torch.Tensor, torch.Tensor]  # for each parameter, its gradients in all updates


@dataclass
class Outcome:
    result: Any = None  # what the step returned
    received: dict[Any, Received] = field(default_factory=dict)  # by the optimizer
    stepped: list[Any] = field(default_factory=list)  # the optimizers and schedulers, in turn
    after: dict[str, torch.Tensor] = field(default_factory=dict)  # the state that it ended with

    def leave_gradients(self, model: nn.Module, optimizers: Iterable[Any]) -> None:
        """Each parameter gets the sum of those that these optimizers were given."""
        model.zero_grad()
        for optimizer in optimizers:
            for p, gradient in self.received.get(optimizer, {}).items():
                p.grad = gradient if p.grad is None else p.grad + gradient


def trial_step(
    step: Callable[[], Any],
    model: nn.Module,
    optimizers: Iterable[Any],
    trial: Trial,
    schedulers: Iterable[Any] = (),
) -> Outcome:
    outcome = Outcome()

    def update(optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        outcome.stepped.append(optimizer)
        received = outcome.received.setdefault(optimizer, {})
        for p in (p for group in optimizer.param_groups for p in group["params"]):
            if p.grad is not None:
                received[p] = received.get(p, 0) + p.grad.to_dense()
                p.data.copy_(torch.tensor(trial.move(as_array(p), as_array(p.grad))))
        return loss

    before = _state(model)
    with ExitStack() as stack:
        for each in optimizers:
            stack.enter_context(mock.patch.object(each, "step", functools.partial(update, each)))
        for each in schedulers:
            note = mock.Mock(side_effect=lambda *_, each=each: outcome.stepped.append(each))
            stack.enter_context(mock.patch.object(each, "step", note))
        for p in model.parameters():
            if p.requires_grad and trial.gain != 1:
                stack.enter_context(p.register_hook(lambda gradient: trial.gain * gradient))
        try:
            outcome.result, outcome.after = step(), _state(model)
        finally:
            for name, tensor in _tensors(model).items():
                tensor.copy_(before[name])
    return outcome


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: item for name, item in model.state_dict().items() if torch.is_tensor(item)}


def _state(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor.clone() for name, tensor in _tensors(model).items()}
