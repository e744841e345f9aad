"""Where a model's buffers are, and which of them share memory."""

import itertools

import torch
from torch import nn


def buffer_places(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The module and the attribute of each, by name. A shared module counts once."""
    return {
        f"{path}.{attribute}" if path else attribute: (module, attribute)
        for path, module in model.named_modules()
        for attribute, buffer in module._buffers.items()
        if buffer is not None
    }


def sharing_memory(model: nn.Module, names: list[str]) -> tuple[str, str] | None:
    """One of these buffers, and another buffer or a parameter on the same storage."""
    if not names:
        return None
    tensors = {name: getattr(*place) for name, place in buffer_places(model).items()}
    storages = {
        name: tensor.untyped_storage().data_ptr()
        for name, tensor in (*tensors.items(), *model.named_parameters())
        if tensor.layout == torch.strided and tensor.numel()
    }
    for name, other in itertools.product(names, storages):
        if name != other and storages.get(name) == storages[other]:
            return name, other
    return None
