"""A live PyTorch model, called on flat lists of arrays."""

import copy
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from ports import tolerances
from ports.errors import ModelError, PortsError, users_code
from ports.framework import Framework
from ports.frameworks.rounding import Rounding
from ports.frameworks.source import InputSpecs, OnLayer
from ports.frameworks.structures import Naming, flatten
from ports.frameworks.thresholds import Thresholds
from ports.frameworks.torch import ties
from ports.frameworks.torch.calls import tensors_in
from ports.frameworks.torch.copies import copy_sharing_parameters, on_the_cpu
from ports.frameworks.torch.listener import Listener
from ports.frameworks.torch.sampling import unvalidated
from ports.frameworks.torch.slots import as_argument, as_array, without_text
from ports.frameworks.torch.thresholds import Watcher
from ports.graph import mapping
from ports.graph.core import Value, Weight


class Source:
    framework = Framework.TORCH

    def __init__(self, model: nn.Module, given: InputSpecs) -> None:
        """`given` is the inputs as Values, in a list or a dict."""
        self.name = "" if type(model) is nn.Sequential else type(model).__name__
        if given is None:
            raise PortsError(
                "A PyTorch model does not say what it takes. Pass --input-shape or --example."
            )
        self.original, self.model = model, on_the_cpu(model)
        parameters = inspect.signature(model.forward).parameters.values()
        names = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        self.by_name = isinstance(given, dict) and {*given} <= {*names}
        self.takes_a_dict = self._is_called_with_a_dict() and isinstance(given, dict)
        self.by_name |= self.takes_a_dict
        self.inputs = [Value(v.shape, v.dtype, v.name) for v in flatten(given)]
        if not self.by_name:
            for value, name in zip(self.inputs, names, strict=False):
                value.name = name
        self.input_naming = Naming([value.name for value in self.inputs], self.by_name)
        self.output_naming = Naming()
        self.state: list[str] = []
        self._tie_breakers: set[str] = set()  # the functions of `ties` that it has called

    def _is_called_with_a_dict(self) -> bool:
        """Whether its users pass what a tokenizer or a processor gives, as keywords."""
        return False

    def as_traced(self) -> AbstractContextManager[None]:
        """Around a call that is to take the same steps whatever the values of its inputs."""
        return nullcontext()

    def call(self, model: nn.Module, tensors: list[torch.Tensor]) -> Any:
        if self.by_name:
            return model(**{v.name: t for v, t in zip(self.inputs, tensors, strict=True)})
        return model(*tensors)

    def assign(self, weights: list[Weight], for_good: bool = False) -> Callable[[], object]:
        """Put these into our copy, and `for_good` into the caller's model too."""
        state = self.model.state_dict(keep_vars=True)
        names = {location.name for weight in weights for location in weight.locations}
        arrays = {name: state[name].detach().numpy().copy() for name in names}
        for weight in weights:
            mapping.scatter(weight.locations, weight.array, arrays)
        for name, array in arrays.items():
            state[name].data = torch.from_numpy(array)
        if for_good:
            self.original.load_state_dict(self.model.state_dict())
        return lambda: None

    def unfilled(self, weights: list[Weight]) -> list[str]:
        """Parameters and statistics. Other buffers, and frozen zeros and ones, are the code's."""
        filled = {location.name for weight in weights for location in weight.locations}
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
            return self.call(model, [*map(as_argument, arrays)])

    def run(
        self,
        arrays: list[np.ndarray],
        on_layer: OnLayer | None = None,
        rounding: Rounding | None = None,
    ) -> list[np.ndarray]:
        model, tensors = copy_sharing_parameters(self.model), [*map(as_argument, arrays)]
        with users_code():
            model.eval()
            listener = Listener(on_layer, rounding)
            with listener.over_whole_calls(model), torch.no_grad(), unvalidated(), listener:
                outputs = without_text(self.call(model, tensors))
        self._tie_breakers |= ties.SETTLED.keys() & listener.counts
        self.output_naming = Naming.of(outputs, lambda leaf: isinstance(leaf, torch.Tensor))
        return [as_array(tensor) for tensor in tensors_in(outputs)]

    def watching(self, found: Thresholds) -> Watcher:
        return Watcher(found)

    def caveats(self, arrays: list[np.ndarray]) -> list[str]:
        return [*self._of_precision(arrays), *map(ties.CAVEAT.format, sorted(self._tie_breakers))]

    @property
    def half_precision(self) -> str | None:
        names = (str(p.dtype).removeprefix("torch.") for p in self.original.parameters())
        return next((name for name in names if name in ("float16", "bfloat16")), None)

    def _of_precision(self, arrays: list[np.ndarray]) -> list[str]:
        floats = (p.dtype for p in self.original.parameters() if p.is_floating_point())
        dtype = next((dtype for dtype in floats if dtype != torch.float32), None)
        if dtype is None:
            return [
                f"many calls in a row: {name} is float64, and its rounding adds up in float32"
                for name, buffer in self.original.named_buffers()
                if name in self.state and buffer.dtype == torch.float64
            ]
        name = str(dtype).removeprefix("torch.")
        said = f"the PyTorch model in its own {name}: a float32 copy was run"
        model = copy.deepcopy(self.original).cpu()
        model.load_state_dict(self.model.state_dict())  # which may have been lent other weights
        tensors = [
            torch.tensor(x, dtype=dtype) if x.dtype.kind == "f" else as_argument(x) for x in arrays
        ]
        try:
            with torch.no_grad(), users_code():
                outputs = tensors_in(without_text(self.call(model.eval(), tensors)))
        except ModelError:
            return [said]
        error = max(map(tolerances.relative_error, map(as_array, outputs), self.run(arrays)))
        return [f"{said}, from which the model itself differs by {error:.1e}"]
