"""Copies of the caller's module, so that running it changes nothing of theirs."""

import copy
from typing import Any

import torch
from torch import nn

from ports.errors import PortsError, explained


def copy_sharing_parameters(model: nn.Module) -> nn.Module:
    """A model whose flags, hooks, buffers and caches may change, and leave the original alone."""
    memo: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()}
    for module in model.modules():  # `weight_norm` leaves tensors that refuse to be copied
        computed = (t for t in vars(module).values() if isinstance(t, torch.Tensor) and t.grad_fn)
        memo |= {id(tensor): tensor.detach() for tensor in computed}
    return copy.deepcopy(model, memo)


def on_the_cpu(model: nn.Module) -> nn.Module:
    """A float32 copy. Parameters that are so already share their memory with the caller's."""
    with explained(f"{type(model).__name__} cannot be copied"):
        copied = copy_sharing_parameters(model)
    moved: dict[torch.Tensor, nn.Parameter] = {}
    for module in copied.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if isinstance(parameter, nn.UninitializedParameter):
                raise PortsError("The model has lazy layers. Call it once, or give it weights.")
            if parameter not in moved:
                moved[parameter] = nn.Parameter(parameter.detach(), parameter.requires_grad)
            setattr(module, name, moved[parameter])
    return copied.cpu().float()
