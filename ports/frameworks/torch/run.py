"""A live PyTorch model, called on flat lists of arrays."""

import inspect
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from ports.errors import PortsError, users_code
from ports.frameworks.structures import flatten
from ports.frameworks.torch.copies import copy_sharing_parameters, on_the_cpu
from ports.frameworks.torch.trace import call_name, tensors_in
from ports.graph import mapping
from ports.graph.core import Value, Weight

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
        self.original, self.model = model, on_the_cpu(model)
        parameters = inspect.signature(model.forward).parameters.values()
        names = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        self.by_name = isinstance(given, dict) and {*given} <= {*names}
        self.inputs = [Value(v.shape, v.dtype, v.name) for v in flatten(given)]
        if not self.by_name:
            for value, name in zip(self.inputs, names, strict=False):
                value.name = name

    def call(self, model: nn.Module, tensors: list[torch.Tensor]) -> Any:
        if self.by_name:
            return model(**{v.name: t for v, t in zip(self.inputs, tensors, strict=True)})
        return model(*tensors)

    def assign(self, weights: list[Weight], for_good: bool = False) -> Callable[[], Any]:
        """Put these into our copy, and `for_good` into the caller's model too."""
        state = self.model.state_dict(keep_vars=True)
        names = {home.name for weight in weights for home in weight.homes}
        arrays = {name: state[name].detach().numpy().copy() for name in names}
        for weight in weights:
            mapping.scatter(weight.homes, weight.array, arrays)
        for name, array in arrays.items():
            state[name].data = torch.from_numpy(array)
        if for_good:
            self.original.load_state_dict(self.model.state_dict())
        return lambda: None

    def unfilled(self, weights: list[Weight]) -> list[str]:
        """Parameters and statistics. Other buffers, and frozen zeros and ones, are the code's."""
        filled = {home.name for weight in weights for home in weight.homes}
        parameters = self.model.named_parameters()
        names = [
            n for n, p in parameters if p.requires_grad or not bool(((p == 0) | (p == 1)).all())
        ]
        names += [name for name, _ in self.model.named_buffers() if ".running_" in f".{name}"]
        return [name for name in names if name not in filled]

    def save_weights(self, path: Path) -> None:
        state = {
            name: tensor.clone(memory_format=torch.contiguous_format)
            for name, tensor in self.model.state_dict().items()
        }
        (safetensors.torch.save_file if path.suffix == ".safetensors" else torch.save)(state, path)

    def outputs(self, arrays: list[np.ndarray]) -> Any:
        """As the model gives them."""
        model = copy_sharing_parameters(self.model)
        model.eval()
        with torch.no_grad(), users_code():
            return self.call(model, [*map(torch.tensor, arrays)])

    def run(self, arrays: list[np.ndarray], on_layer: OnLayer) -> list[np.ndarray]:
        model, tensors = copy_sharing_parameters(self.model), [*map(torch.tensor, arrays)]
        model.eval()
        with torch.no_grad(), Listener(on_layer), users_code():
            outputs = self.call(model, tensors)
        return [tensor.detach().numpy() for tensor in tensors_in(outputs)]
