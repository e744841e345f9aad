"""A PyTorch model's training step in two halves: the gradients, and the update from given ones."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from ports.frameworks.torch.steady import Draws, steady
from ports.graph.training import Gradients


@dataclass
class Learner:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    backward: Callable[[list[Any], list[Any]], Any]  # of inputs and targets; gives the loss
    before_step: Callable[[], Any] = lambda: None
    after_step: Callable[[], Any] = lambda: None

    def gradients(
        self, inputs: list[np.ndarray], targets: list[Any], draws: Draws | None = None
    ) -> Gradients:
        """In training mode, with nothing random but the dropout that `draws` gives masks to."""
        device = next(self.model.parameters()).device
        tensors = (
            [x if x is None else torch.tensor(x, device=device) for x in xs]
            for xs in (inputs, targets)
        )
        self.model.zero_grad()
        with steady(self.model, draws):
            loss = self.backward(*tensors)
        named = ((name, p) for name, p in self.model.named_parameters() if p.requires_grad)
        found = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in named}
        return Gradients(
            float(loss), {name: g.to_dense().cpu().numpy().copy() for name, g in found.items()}
        )

    def apply(self, gradients: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """One step of the optimizer. Gives the weights after it."""
        for name, parameter in self.model.named_parameters():
            given = gradients.get(name) if parameter.requires_grad else None
            parameter.grad = (
                None if given is None else torch.empty_like(parameter).copy_(torch.tensor(given))
            )
        self.before_step()
        self.optimizer.step()
        self.after_step()
        return self.weights()

    def weights(self) -> dict[str, np.ndarray]:
        return {name: t.cpu().numpy().copy() for name, t in self.model.state_dict().items()}

    def assign(self, arrays: dict[str, np.ndarray]) -> None:
        self.model.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})

    @contextmanager
    def restoring(self, *others: Any) -> Iterator[None]:
        """The model, the optimizer and any `others` with a state dict end as they began."""
        parts: list[Any] = [self.model, self.optimizer, *filter(None, others)]
        states = [copy.deepcopy(part.state_dict()) for part in parts]
        gradients = [(parameter, parameter.grad) for parameter in self.model.parameters()]
        try:
            yield
        finally:
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)
            for parameter, gradient in gradients:
                parameter.grad = gradient
