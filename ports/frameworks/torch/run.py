"""A live PyTorch model, called on flat lists of arrays."""

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from ports.errors import PortsError, explained
from ports.frameworks.structures import flatten
from ports.frameworks.torch.trace import call_name, copy_sharing_parameters, tensors_in
from ports.graph.core import Value

OnLayer = Callable[[Any, list[Any]], None]  # ((function, which call), its results)


class Listener(torch.overrides.TorchFunctionMode):
    """Changes nothing, but for turning PyTorch's fused paths off."""

    def __init__(self, on_layer: OnLayer) -> None:
        super().__init__()
        self.on_layer, self.counts = on_layer, Counter[str]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = call_name(func)
        self.counts[name] += 1
        returned = func(*args, **(kwargs or {}))
        if results := tensors_in(returned):
            self.on_layer((name, self.counts[name]), [tensor.detach() for tensor in results])
        return returned


class Source:
    framework = "PyTorch"

    def __init__(self, model: nn.Module, given: Any) -> None:
        """`given` is the inputs as Values, in a list or a dict."""
        self.name = type(model).__name__ * (type(model) is not nn.Sequential)
        if given is None:
            raise PortsError(
                "A PyTorch model does not say what it takes. Pass --input-shape or --example."
            )
        self.model = _on_the_cpu(model)
        parameters = inspect.signature(model.forward).parameters.values()
        names = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        self.by_name = isinstance(given, dict) and {*given} <= {*names}
        self.inputs: list[Value] = flatten(given)
        if not self.by_name:
            for value, name in zip(self.inputs, names, strict=False):
                value.name = name

    def call(self, model: nn.Module, tensors: list[torch.Tensor]) -> Any:
        if self.by_name:
            return model(**{v.name: t for v, t in zip(self.inputs, tensors, strict=True)})
        return model(*tensors)

    def run(self, arrays: list[np.ndarray], on_layer: OnLayer) -> list[np.ndarray]:
        model, tensors = copy_sharing_parameters(self.model), [*map(torch.tensor, arrays)]
        model.eval()
        with torch.no_grad(), Listener(on_layer):
            outputs = self.call(model, tensors)
        return [tensor.detach().numpy() for tensor in tensors_in(outputs)]


def _on_the_cpu(model: nn.Module) -> nn.Module:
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
