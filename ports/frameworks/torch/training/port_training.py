"""Taking steps with a written PyTorch port's `training.py`."""

import inspect
import types
from typing import Any

import numpy as np
import torch

from ports.errors import users_code
from ports.frameworks.loaded import LoadedPort, execute
from ports.frameworks.torch.training.learner import Arrays, Learner, differentiated
from ports.frameworks.torch.training.port_optimizers import PortOptimizers
from ports.graph.training import Gradients


class PortLearner(Learner):
    def __init__(self, port: LoadedPort) -> None:
        with users_code():
            self.training = execute(port.folder / "training.py")
        self.optimizers = PortOptimizers(self.training, port.model, port.rates)
        self.output_keys = port.output_keys
        self.sample_weight: torch.Tensor | None = None
        super().__init__(port.model, self._train_step, self.optimizers.step)

    def weigh(self, sample_weight: np.ndarray | None) -> None:
        self.sample_weight = None if sample_weight is None else torch.tensor(sample_weight)

    def _train_step(self, inputs: list[torch.Tensor], targets: list[torch.Tensor]) -> torch.Tensor:
        given: Any = targets if len(targets) > 1 else targets[0]
        if self.output_keys:
            given = dict(zip(self.output_keys, targets, strict=True))
        idle = types.SimpleNamespace(zero_grad=self.model.zero_grad, step=lambda: None)
        x = inputs if len(inputs) > 1 else inputs[0]
        options: dict[str, Any] = {}
        if _requires(self.training.train_step, "loss"):
            options["loss"] = lambda outputs, targets: torch.zeros((), requires_grad=True)
        if self.sample_weight is None:
            return self.training.train_step(self.model, idle, x, given, **options)
        loss = self.training.compute_loss(self.model, x, given, self.sample_weight)
        loss.backward()
        return loss

    def apply_sparse(self, gradients: Arrays) -> Arrays:
        """PyTorch's optimizer gets an embedding's gradient whole, as any other."""
        return self.apply(gradients)

    def penalty(self) -> Gradients:
        """The share of the loss that the weights alone decide, and the gradients that it has."""
        if not hasattr(self.training, "penalty"):
            return Gradients(0.0, {})

        def backward() -> torch.Tensor:
            total = self.training.penalty(self.model)
            if total.requires_grad:
                total.backward()
            return total

        return differentiated(self.model, backward)


def _requires(function: Any, name: str) -> bool:
    """Whether that is a part which the user must supply."""
    parameter = inspect.signature(function).parameters.get(name)
    return parameter is not None and parameter.default is parameter.empty
