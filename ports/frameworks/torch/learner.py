"""A PyTorch model's training step in two halves: the gradients, and the update from given ones."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from ports.graph.training import Gradients

Draws = Callable[[np.ndarray], np.ndarray | None]  # the uniform draws for a dropout on this input


class Steady(torch.overrides.TorchFunctionMode):
    """Dropout is off, or takes its mask from given draws."""

    def __init__(self, draws: Draws | None) -> None:
        super().__init__()
        self.draws = draws

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name == "scaled_dot_product_attention":
            args, kwargs = (
                (*args[:4], *[0.0] * len(args[4:5]), *args[5:]),
                kwargs | {"dropout_p": 0.0} if len(args) < 5 else kwargs,
            )
        if "dropout" not in name:
            return func(*args, **kwargs)
        x, rate = args[0], kwargs.get("p", 0)
        active = self.draws and rate and kwargs.get("training") and "alpha" not in name
        draws = self.draws(x.detach().cpu().numpy()) if self.draws and active else None
        return x if draws is None else x * torch.tensor(draws >= rate, device=x.device) / (1 - rate)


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
        with self._steady(), Steady(draws):
            loss = self.backward(*tensors)
        named = ((name, p) for name, p in self.model.named_parameters() if p.requires_grad)
        found = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in named}
        return Gradients(
            float(loss), {name: g.to_dense().cpu().numpy().copy() for name, g in found.items()}
        )

    @contextmanager
    def _steady(self) -> Iterator[None]:
        modules = list(self.model.modules())
        modes = [module.training for module in modules]
        rates = [
            (m, n, r)
            for m in modules
            for n in ("dropout", "recurrent_dropout")
            if isinstance(r := vars(m).get(n), float)
        ]
        self.model.train()
        for module, name, _ in rates:
            setattr(module, name, 0.0)
        # Noise, augmentation and stochastic depth. This holds where `train()` is called again.
        plain = [
            m
            for m in modules
            if not (
                m._modules
                or m._parameters
                or m._buffers
                or type(m).__module__.startswith("torch.nn.")
            )
        ]
        hooks = [
            m.register_forward_pre_hook(lambda m, _: setattr(m, "training", False)) for m in plain
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
            for module, name, rate in rates:
                setattr(module, name, rate)
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode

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
