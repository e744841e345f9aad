"""A PyTorch model's training step in two halves: the gradients, and the update from given ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from ports.errors import users_code
from ports.frameworks.torch.steady import Draws, steady
from ports.graph.text import is_text
from ports.graph.training import Gradients

Arrays = dict[str, np.ndarray]


@dataclass
class Learner:
    model: nn.Module
    backward: Callable[
        [list[torch.Tensor], list[torch.Tensor]], torch.Tensor
    ]  # of inputs and targets; gives the loss
    step: Callable[[], object]  # the whole update, from the parameters' gradients
    unreached: set[str] = field(default_factory=set)  # by the last batch

    def gradients(
        self, inputs: list[np.ndarray], targets: list[np.ndarray], draws: Draws | None = None
    ) -> Gradients:
        """In training mode, with nothing random but the dropout that `draws` gives masks to."""
        device = next(self.model.parameters()).device
        tensors = as_tensors(inputs, device), as_tensors(targets, device)
        with steady(self.model, draws):
            found = differentiated(self.model, self.backward, *tensors)
        zeros = {
            name: np.zeros(parameter.shape, np.float32)
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad and name not in found.gradients
        }
        self.unreached = set(zeros)
        return Gradients(found.loss, found.gradients | zeros)

    def apply(self, gradients: Arrays) -> Arrays:
        """Update the weights that the last batch reached, and give all weights."""
        for name, parameter in self.model.named_parameters():
            parameter.grad = None
            if parameter.requires_grad and name in gradients and name not in self.unreached:
                parameter.grad = torch.empty_like(parameter).copy_(torch.tensor(gradients[name]))
        with users_code():
            self.step()
        return self.weights()

    def weights(self) -> Arrays:
        return {name: as_array(tensor) for name, tensor in self._tensors().items()}

    def assign(self, arrays: Arrays) -> None:
        tensors = self._tensors()
        for name, array in arrays.items():
            tensors[name].data.copy_(torch.tensor(array))

    def _tensors(self) -> dict[str, torch.Tensor]:
        state = self.model.state_dict()
        return {name: item for name, item in state.items() if isinstance(item, torch.Tensor)}


def differentiated(
    model: nn.Module, backward: Callable[..., torch.Tensor], *arguments: object
) -> Gradients:
    """The loss that `backward` gives, and the gradients that it leaves."""
    model.zero_grad()
    with users_code():
        loss = backward(*arguments).item()
    parameters = model.named_parameters()
    return Gradients(loss, {name: as_array(p.grad) for name, p in parameters if p.grad is not None})


def as_tensors(arrays: list[np.ndarray], device: torch.device | None = None) -> list[Any]:
    """Text stays as it is."""
    return [x if is_text(x) else torch.tensor(x, device=device).contiguous() for x in arrays]


def as_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().to_dense().cpu().numpy().copy()
