"""Taking steps with a written PyTorch port's `training.py`."""

import contextlib
import functools
import inspect
import types
from typing import Any

import numpy as np
import torch

from ports.errors import users_code
from ports.frameworks.learner import Trial
from ports.frameworks.loaded import LoadedPort, execute
from ports.frameworks.structures import as_one
from ports.frameworks.torch.steady import Draws
from ports.frameworks.torch.training.learner import Arrays, Learner, differentiated
from ports.frameworks.torch.training.port_optimizers import PortOptimizers
from ports.frameworks.torch.training.trial_step import trial_step
from ports.graph.training import Gradients


class PortLearner(Learner):
    def __init__(self, port: LoadedPort) -> None:
        with users_code():
            self.training = execute(port.folder / "training.py")
        # The source is run in float32, so the port is too.
        self.autocast = getattr(self.training, "mixed_precision", contextlib.nullcontext)
        vars(self.training)["mixed_precision"] = lambda *_: contextlib.nullcontext()
        self.optimizers = PortOptimizers(self.training, port.model, port.rates)
        self.output_keys = port.output_keys
        self.sample_weight: torch.Tensor | None = None
        self.logs: dict[str, float] = {}  # of the last batch, in a model's own step
        super().__init__(port.model, self._train_step, self.optimizers.step)

    def weigh(self, sample_weight: np.ndarray | None) -> None:
        self.sample_weight = None if sample_weight is None else torch.tensor(sample_weight)

    @property
    def has_own_step(self) -> bool:
        return hasattr(self.training, "train_step") and not hasattr(self.training, "compute_loss")

    def _train_step(self, inputs: list[torch.Tensor], targets: list[torch.Tensor]) -> torch.Tensor:
        given = as_one(targets, self.output_keys)
        idle = types.SimpleNamespace(zero_grad=self.model.zero_grad, step=lambda: None)
        x = inputs if len(inputs) > 1 else inputs[0]
        if self.has_own_step:
            made, optimizers = self.optimizers.made, self.optimizers.all
            step = functools.partial(self.training.train_step, self.model, made, x, given)
            outcome = trial_step(step, self.model, optimizers, Trial())
            outcome.leave_gradients(self.model, optimizers)
            logs = outcome.result if isinstance(outcome.result, dict) else {"loss": outcome.result}
            self.logs = {name: float(value) for name, value in logs.items()}
            return torch.zeros(())
        options: dict[str, Any] = {}
        if _requires(self.training.train_step, "loss"):
            options["loss"] = lambda outputs, targets: torch.zeros((), requires_grad=True)
        if self.sample_weight is None:
            return self.training.train_step(self.model, idle, x, given, **options)
        loss = self.training.compute_loss(self.model, x, given, self.sample_weight)
        loss.backward()
        return loss

    def gradients(
        self, inputs: list[np.ndarray], targets: list[np.ndarray], draws: Draws | None = None
    ) -> Gradients:
        found = super().gradients(inputs, targets, draws)
        found.sparse = self.optimizers.note_lookups()
        found.logs = self.logs
        return found

    def mixed_losses(
        self, inputs: list[np.ndarray], targets: list[np.ndarray]
    ) -> tuple[float, float]:
        """In mixed precision, and in float32."""
        plain = self.training.mixed_precision
        try:
            vars(self.training)["mixed_precision"] = self.autocast
            mixed = self.gradients(inputs, targets).loss
        finally:
            vars(self.training)["mixed_precision"] = plain
        return mixed, self.gradients(inputs, targets).loss

    def apply_sparse(self, gradients: Arrays) -> Arrays:
        """The same, with each gradient shared out among the ids that the last batch looked up."""
        self.optimizers.share_out(gradients)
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
