"""Running a written PyTorch port."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch  # noqa: F401  (every port needs it, and there is time to spare here)
import torch

from ports.errors import users_code
from ports.frameworks.loaded import Expected, LoadedPort, Recorder, Result, execute
from ports.frameworks.source import CallKey
from ports.frameworks.structures import flatten, output_keys
from ports.frameworks.torch.copies import copy_sharing_parameters
from ports.frameworks.torch.listener import Listener
from ports.frameworks.torch.slots import as_argument, without_text

# Listening turns the fused paths of these off, and users will have them on.
FUSING = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)


def load(folder: Path) -> LoadedPort:
    with users_code():
        return LoadedPort(folder, execute(folder / "model.py").load())


def build(folder: Path, arguments: dict[str, Any], weights: dict[str, np.ndarray]) -> LoadedPort:
    with users_code():
        model = execute(folder / "model.py").build(**arguments)
        model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return LoadedPort(folder, model.eval())


def outputs(port: LoadedPort, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Any state is left as it was."""
    has_state = hasattr(port.model, "reset_state")
    model = copy_sharing_parameters(port.model) if has_state else port.model
    with torch.no_grad(), users_code():
        results = without_text(model(*map(as_argument, arrays)))
    port.output_keys = output_keys(results)
    return [y.detach().numpy() for y in flatten(results)]


def run(port: LoadedPort, arrays: list[np.ndarray], expected: list[Expected]) -> Result:
    """With what it computes on the way. It goes on from those `expected` that it comes close to."""
    recorder = Recorder(expected)

    def on_layer(key: CallKey, results: list[torch.Tensor]) -> list[np.ndarray | None]:
        return [recorder.record(result.numpy()) for result in results]

    with torch.no_grad(), Listener(on_layer, None):
        results = outputs(port, arrays)
    if not expected and any(isinstance(module, FUSING) for module in port.model.modules()):
        results = outputs(port, arrays)
    trainable = sum(weight.numel() for weight in port.model.parameters() if weight.requires_grad)
    return Result(results, recorder.tensors, trainable)
