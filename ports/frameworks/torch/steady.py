"""Training mode with nothing left to chance, so that two frameworks can be compared in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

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


@contextmanager
def steady(model: nn.Module, draws: Draws | None = None) -> Iterator[None]:
    modules = list(model.modules())
    modes = [module.training for module in modules]
    rates = [
        (m, n, r)
        for m in modules
        for n in ("dropout", "recurrent_dropout")
        if isinstance(r := vars(m).get(n), float)
    ]
    model.train()
    for module, name, _ in rates:
        setattr(module, name, 0.0)
    # Noise, augmentation and stochastic depth. This holds where `train()` is called again.
    plain = [
        m
        for m in modules
        if not (
            m._modules or m._parameters or m._buffers or type(m).__module__.startswith("torch.nn.")
        )
    ]
    hooks = [m.register_forward_pre_hook(lambda m, _: setattr(m, "training", False)) for m in plain]
    try:
        with Steady(draws):
            yield
    finally:
        for hook in hooks:
            hook.remove()
        for module, name, rate in rates:
            setattr(module, name, rate)
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
