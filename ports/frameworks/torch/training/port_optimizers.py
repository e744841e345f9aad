"""The optimizers of a written PyTorch port's `training.py`, made as a user would make them."""

import inspect
import types
from typing import Any

import numpy as np
import torch
from torch import nn

from ports.errors import users_code
from ports.frameworks.learner import shares_of
from ports.frameworks.loaded import Rates

COUNTS_OF_CALLS = ("iterations", "accumulations", "averagings")  # that the hooks keep


class PortOptimizers:
    def __init__(self, training: types.ModuleType, model: nn.Module, rates: Rates) -> None:
        """`rates` are the source's own, for each optimizer whose schedule the file lacks."""
        self.training, self.model = training, model
        self.ids: dict[str, torch.Tensor] = {}  # that each embedding looked up in the last batch
        self.made: Any = None  # as `train_step` takes it: one, a dict of several, or none
        if make := getattr(training, "make_optimizer", None):
            lr: Any = {name: table.__getitem__ for name, table in rates.items()}
            if inspect.signature(make).return_annotation.__name__ != "dict":
                lr = next(iter(lr.values()), None)
            with users_code():
                self.made = make(model, lr=lr)

    @property
    def all(self) -> list[Any]:
        return (
            [*self.made.values()] if isinstance(self.made, dict) else [*filter(None, [self.made])]
        )

    def step(self) -> None:
        """Each updates its own parameters, from the gradients that they have."""
        for optimizer in self.all:
            if hasattr(optimizer, "scaler"):
                self._scaled_step(optimizer)
            else:
                optimizer.step()

    def _scaled_step(self, optimizer: Any) -> None:
        """On a loss that has those gradients."""
        products = [(p * p.grad).sum() for p in self.model.parameters() if p.grad is not None]
        loss = torch.stack(products).sum()
        self.model.zero_grad()
        self.training.scaled_step(optimizer, loss)

    def note_lookups(self) -> bool:
        """Whether the last batch left the gradients of any lookups. Only their ids are kept."""
        self.ids = {}
        for name, module in self.model.named_modules():
            if hasattr(module, "lookup_gradients") and (found := module.lookup_gradients.found):
                self.ids[name] = torch.cat([ids for ids, _ in found])
                found.clear()
        return bool(self.ids)

    def share_out(self, gradients: dict[str, np.ndarray]) -> None:
        """Look up those ids again, each for a share of its row's gradient."""
        for name, ids in self.ids.items():
            shares = gradients[f"{name}.weight"][ids.numpy()] * shares_of(ids.numpy())[:, None]
            self.model.get_submodule(name)(ids).backward(torch.tensor(shares))

    def rates(self, function: str, steps: list[int]) -> list[float]:
        with users_code():
            return [*map(getattr(self.training, function), steps)]

    def skip_ahead(self, place: int, updates: int, calls: int) -> None:
        """Advance each count of one of them."""
        optimizer = self.all[place]
        for state in optimizer.state.values():
            if "step" in state:
                state["step"] = state["step"] + updates
        for group in optimizer.param_groups:
            group |= {key: group[key] + calls for key in COUNTS_OF_CALLS if key in group}

    def use_averages(self) -> None:
        with users_code():
            for optimizer in self.all:
                self.training.use_averages(optimizer)
