"""The code that takes a PyTorch model from a batch to its loss."""

import copy
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from ports.frameworks.structures import flatten

Tensors = list[torch.Tensor]


class Step(Protocol):
    @property
    def written(self) -> Any:
        """The user's function or module, for its names."""

    @property
    def takes_targets(self) -> bool: ...

    def on_model(self, model: nn.Module, inputs: Tensors, targets: Any) -> Any:
        """The loss. `model` is the user's, or a copy of it."""

    def on_outputs(self, model: nn.Module, inputs: Tensors, outputs: Any, targets: Any) -> Any:
        """The same, as if the model had given these outputs."""

    def check(self, model: nn.Module, inputs: Tensors, targets: Any) -> None:
        """Raises `UnportableError` if a later call may compute something else."""


@dataclass
class LossStep:
    """`loss(model(inputs), targets)`."""

    written: Callable[[Any, Any], Any]
    model: nn.Module  # the user's, which the loss may refer to
    call: Callable[[nn.Module, Tensors], Any]
    takes_targets: bool = True

    def on_model(self, model: nn.Module, inputs: Tensors, targets: Any) -> Any:
        outputs = self.call(model, inputs)
        with _standing_in(model, self.model):
            return self.written(outputs, targets)

    def on_outputs(self, model: nn.Module, inputs: Tensors, outputs: Any, targets: Any) -> Any:
        return self.written(outputs, targets)

    def check(self, model: nn.Module, inputs: Tensors, targets: Any) -> None:
        """It is given nothing that tells it the time."""


@contextmanager
def _standing_in(copied: nn.Module, original: nn.Module) -> Iterator[None]:
    """Meanwhile, code that refers to the original gets the copy's weights and attributes."""
    with ExitStack() as stack:
        for ours, theirs in zip(copied.modules(), original.modules(), strict=True):
            stack.callback(object.__setattr__, theirs, "__dict__", vars(theirs))
            object.__setattr__(theirs, "__dict__", vars(ours))
        yield


def refilled(structure: Any, tensors: Tensors) -> Any:
    """With these in place of its tensors. Named tuples and subclasses of dict keep their types."""
    remaining = iter(tensors)

    def filled(item: Any) -> Any:
        if isinstance(item, dict):
            copied = copy.copy(item)
            for key, part in item.items():
                copied[key] = filled(part)
            return copied
        if isinstance(item, list | tuple):
            return getattr(item, "_make", type(item))([*map(filled, item)])
        return next(remaining) if isinstance(item, torch.Tensor) else item

    return filled(structure)


def numbers_held(code: object) -> list[float]:
    """Those in its attributes or its closure, where a count or an average of its calls would be."""
    owner = getattr(code, "__self__", code)
    held = list(getattr(owner, "__dict__", {}).values())
    if inspect.isfunction(code):
        named = inspect.getclosurevars(code)
        held += [*named.nonlocals.values(), *named.globals.values()]
    if isinstance(owner, nn.Module):
        held += (vars(module) for module in owner.modules() if not _has_statistics(module))
    with torch.no_grad():
        values = [x.sum().item() if _is_kept(x) else x for x in flatten(held)]
    return [value for value in values if isinstance(value, int | float) and math.isfinite(value)]


def _is_kept(item: object) -> bool:
    return isinstance(item, torch.Tensor) and item.grad_fn is None


def _has_statistics(module: nn.Module) -> bool:
    """Those are updated by the port's layers too."""
    return any(name in module._buffers for name in ("running_mean", "_u", "weight_u"))
