"""The optimizers of a written PyTorch port's `training.py`, made as a user would make them."""

import inspect
import types
from typing import Any

from torch import nn

from ports.errors import users_code
from ports.frameworks.loaded import Rates


class PortOptimizers:
    def __init__(self, training: types.ModuleType, model: nn.Module, rates: Rates) -> None:
        """`rates` are the source's own, for each optimizer whose schedule the file lacks."""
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
            optimizer.step()
