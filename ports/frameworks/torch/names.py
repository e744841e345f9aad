"""Which modules have code of their own, and which attribute a constant came from."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from ports.frameworks.names import attribute_holding
from ports.frameworks.torch.events import Event, Ref
from ports.graph.core import Origin

# The result of these is still the author's table or mask.
SLICES_AND_CASTS = frozenset(
    {"getitem", "narrow", "select", "view", "reshape", "unsqueeze", "squeeze", "expand"}
    | {"transpose", "permute", "t", "T", "contiguous", "clone", "detach", "data", "requires_grad"}
    | {"to", "type", "type_as", "float", "long", "int", "bool", "cpu"}
)


def has_own_forward(module: nn.Module) -> bool:
    """Whether someone other than PyTorch wrote what it does."""
    return not (getattr(type(module).forward, "__module__", None) or "").startswith("torch.")


class ConstantNames:
    """Each name is a path from the model, as a buffer's is."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.named_modules())
        self._inherited: dict[Ref, str] = {}

    def follow(self, event: Event) -> None:
        """Note a call whose results are constants."""
        if event.name in SLICES_AND_CASTS and event.refs:
            name = self.of(event.refs[0], event.origin)
            self._inherited.update(dict.fromkeys(event.results, name))

    def of(self, ref: Ref, origin: Origin) -> str:
        name = ref.name or self._inherited.get(ref, "")
        if name or ref.array is None:
            return name
        return attribute_holding(ref.array, self._arrays_around(origin))

    def _arrays_around(self, origin: Origin) -> Iterator[tuple[str, np.ndarray]]:
        for number in [*(scope.layer for scope in reversed(origin.scopes)), 0]:
            path, module = self._modules[number]
            for attribute, item in vars(module).items():
                name = f"{path}.{attribute}" if path else attribute
                if isinstance(item, np.ndarray):
                    yield name, item
                elif type(item) is torch.Tensor and item.layout is torch.strided:
                    yield (
                        name,
                        (item.float() if item.is_floating_point() else item).numpy(force=True),
                    )
