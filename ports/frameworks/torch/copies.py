"""Copies of the caller's module, so that running it changes nothing of theirs."""

import copy
from typing import Any

import torch
from torch import nn

from ports.errors import PortsError, explained


class Detaching(torch.overrides.TorchFunctionMode):
    """A computed tensor, such as `weight_norm` leaves or a module keeps, refuses to be copied."""

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():  # copying is nothing for a listener around it to hear
            if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
                return args[0].detach().clone()
            return func(*args, **(kwargs or {}))


def copy_sharing_parameters(model: nn.Module) -> nn.Module:
    """A model whose flags, hooks, buffers and caches may change, and leave the original alone."""
    parameters = {id(parameter): parameter for parameter in model.parameters()}
    # A `train` method of its own may change weights, as when LoRA merges them for inference.
    own = (module for module in model.modules() if type(module).train is not nn.Module.train)
    changing = {id(parameter) for module in own for parameter in module.parameters()}
    return _copy(model, parameters | {key: _clone(parameters[key]) for key in changing})


def on_the_cpu(model: nn.Module) -> nn.Module:
    """A float32 copy with weights of its own, since a forward pass may change them."""
    if any(isinstance(parameter, nn.UninitializedParameter) for parameter in model.parameters()):
        raise PortsError("The model has lazy layers. Call it once, or give it weights.")
    with explained(f"{type(model).__name__} cannot be copied"):
        copied = _copy(model, {id(p): _clone(p) for p in model.parameters()})
    return copied.cpu().float()


def without_values(model: nn.Module) -> nn.Module:
    """A copy whose parameters have only shapes."""
    shapes = {id(p): nn.Parameter(torch.empty(p.shape, device="meta")) for p in model.parameters()}
    return _copy(model, shapes)


def _copy(model: nn.Module, parameters: dict[int, nn.Parameter]) -> nn.Module:
    with Detaching():
        return copy.deepcopy(model, parameters)


def _clone(parameter: nn.Parameter) -> nn.Parameter:
    """With the hooks on its gradient, which copying drops."""
    dtype = torch.float32 if parameter.is_floating_point() else parameter.dtype
    clone = nn.Parameter(parameter.detach().to("cpu", dtype, copy=True), parameter.requires_grad)
    if clone.requires_grad:
        for hook in (parameter._backward_hooks or {}).values():
            clone.register_hook(hook)
        for hook in (parameter._post_accumulate_grad_hooks or {}).values():
            clone.register_post_accumulate_grad_hook(hook)
    return clone
