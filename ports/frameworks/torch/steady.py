"""Training mode with nothing left to chance, so that two frameworks can be compared in it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from ports.errors import our_code, users_code
from ports.frameworks.replay import ACTIVE, activated
from ports.frameworks.structures import mapped
from ports.frameworks.torch import dropping
from ports.frameworks.torch.slots import state_of
from ports.frameworks.torch.ties import call_settled

Draws = Callable[[np.ndarray], np.ndarray | None]  # the uniform draws for a dropout on this input
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class Steady(torch.overrides.TorchFunctionMode):
    """Takes the place of every dropout, also those inside attention and recurrent layers."""

    def __init__(self, draws: Draws | None, keeping: bool) -> None:
        super().__init__()
        self.draws, self.keeping = draws, keeping

    def scale(self, rate: float) -> float:
        return 1 / (1 - rate) if self.keeping and rate < 1 else 1.0

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name == "multi_head_attention_forward":  # opened, for the dropout inside
            with Steady(None, self.keeping):
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if name == "scaled_dot_product_attention":
            rate = args[4] if args[4:] else kwargs.get("dropout_p", 0.0)
            if args[4:]:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
            return func(*args, **kwargs) * self.scale(rate)
        if name in RECURRENT:
            return self._recurrent(func, *args)
        if "dropout" in name and name != "native_dropout":
            return self._dropout(name, *args, **kwargs)
        return call_settled(func, args, kwargs)

    def _dropout(
        self,
        name: str,
        input: torch.Tensor,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
        train: bool = True,
    ) -> torch.Tensor:
        if not (p and training and train) or "alpha" in name:
            return input
        if p == 1:  # which leaves nothing to chance
            return input.mul_(0) if inplace or name.endswith("_") else input * 0
        with our_code():
            draws = self.draws(input.detach().cpu().numpy()) if self.draws else None
        if draws is not None:
            return input * torch.tensor(draws >= p, device=input.device) / (1 - p)
        if not self.keeping:
            return input
        return input.mul_(self.scale(p)) if inplace or name.endswith("_") else input * self.scale(p)

    def _recurrent(self, func: Any, *args: Any) -> Any:
        """To scale the input of each layer after the first is to scale its input weights."""
        at = 2 if isinstance(args[3], bool) else 3  # a packed sequence is two arguments
        weights, has_biases, depth, rate, training, two_way = args[at : at + 6]
        each = len(weights) // (depth * (2 if two_way else 1))
        if rate and training and self.keeping:
            later = range(len(weights) // depth, len(weights), each)
            weights = [w * self.scale(rate) if i in later else w for i, w in enumerate(weights)]
        return func(*args[:at], weights, has_biases, depth, 0.0, *args[at + 4 :])


@contextmanager
def steady(model: nn.Module, draws: Draws | None = None, keeping: bool = False) -> Iterator[None]:
    """Dropout is off, but where `draws` gives a mask. With `keeping` it has the outcome that
    every value is kept, and scaled, so that its rate shows."""
    mode = Steady(draws, keeping)
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            if _may_be_noise(module):
                _silence(module, mode, stack)
        with users_code():
            model.train()
        with mode:
            yield


def _may_be_noise(module: nn.Module) -> bool:
    if (replay := ACTIVE.get()) and type(module).__name__ in replay.classes:
        return False
    holds = module._modules or module._parameters
    is_stock = type(module).forward.__module__.startswith("torch.nn.")
    return isinstance(module, nn.RReLU) or not (holds or is_stock)


def _silence(module: nn.Module, mode: Steady, stack: ExitStack) -> None:
    """Noise, augmentation and stochastic depth run as in inference. They are known by drawing."""
    scales: list[float | None] = []

    def before(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        with activated(None):
            rate = _noise_rate(module, args, kwargs, mode) if module.training else None
        scales.append(None if rate is None else mode.scale(rate))
        module.training = module.training and rate is None

    def after(module: nn.Module, args: tuple[object, ...], output: Any) -> Any:
        if (scale := scales.pop()) is None:
            return output
        module.training = True
        return output if scale == 1 else output * scale

    stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
    stack.enter_context(module.register_forward_hook(after, prepend=True))


def _noise_rate(module: nn.Module, args: Any, kwargs: Any, mode: Steady) -> float | None:
    """From a trial call: the rate of stochastic depth, zero for other noise, or None for none."""
    with our_code(), torch._C.DisableTorchFunction():
        state = state_of({"": module})
        positions = state.positions()
        args, kwargs = mapped(_detached, (args, kwargs))
    with Steady(None, False):  # which uses up no dropout mask
        module.forward(*args, **kwargs)
    with our_code(), torch._C.DisableTorchFunction():
        rate = None if state.positions() == positions else 0.0
        if rate is not None and mode.keeping and args and torch.is_tensor(args[0]):
            rate = dropping.measure(module, args).get("rate", 0.0)
        if rate:  # these draws are a dropout's, which a port has too
            state.rewind(positions)
        state.restore()
    return rate


def _detached(item: object) -> object:
    return item.detach().clone() if torch.is_tensor(item) else item
