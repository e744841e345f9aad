"""What PyTorch modules hold between calls."""

from typing import Any

import numpy as np
import torch
from torch import nn

from ports.frameworks.slots import Access, Kind, Owner, State
from ports.frameworks.structures import flatten, mapped
from ports.graph.text import as_numbers, is_text

# A BatchNorm's count of batches changes no output.
INTERNALS = frozenset([*vars(nn.Module()), "num_batches_tracked"])


def state_of(modules: dict[str, nn.Module]) -> State:
    owners = [
        Owner(name, [module._parameters, module._buffers, vars(module)], INTERNALS, type(module))
        for name, module in modules.items()
    ]
    return State(owners, _access_to, [torch.default_generator, *torch.cuda.default_generators])


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A view where that can be. NumPy has no bfloat16."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def as_argument(array: np.ndarray) -> Any:
    """A tensor, but for text, which a port takes as it is."""
    return array if is_text(array) else torch.tensor(array)


def without_text(outputs: Any) -> Any:
    """With numbers for any text among a model's outputs, as the judge needs."""
    if not any(map(is_text, flatten(outputs))):
        return outputs
    return mapped(lambda y: torch.tensor(as_numbers(y)) if is_text(y) else y, outputs)


def _access_to(item: object) -> Access | None:
    if isinstance(item, torch.Generator):
        return Access(
            Kind.STREAM,
            lambda: item.get_state().numpy().tobytes(),
            lambda at: item.set_state(torch.frombuffer(bytearray(at), dtype=torch.uint8)),
        )
    if not isinstance(item, torch.Tensor) or item.layout != torch.strided or item.is_meta:
        return None

    def write(array: np.ndarray) -> None:
        values = torch.tensor(array, dtype=item.dtype, device=item.device)
        if values.shape == item.shape:
            item.detach().copy_(values)  # in place, since the graph's weights are views of these
        else:
            item.data = values

    is_weight = isinstance(item, nn.Parameter) and item.requires_grad
    return Access(Kind.WEIGHT if is_weight else Kind.VALUES, lambda: as_array(item), write)
