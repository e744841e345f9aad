"""Running a written PyTorch port."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch  # noqa: F401  (every port needs it, and there is time to spare here)
import torch

from ports.errors import users_code
from ports.frameworks.loaded import LoadedPort, Result, Sample, execute, sample
from ports.frameworks.structures import flatten, output_keys


class Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Sample] = []

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = func(*args, **(kwargs or {}))
        for item in flatten(returned):
            if isinstance(item, torch.Tensor):
                self.tensors.append(sample(item.detach().numpy()))
        return returned


def load(folder: Path) -> LoadedPort:
    with users_code():
        return LoadedPort(folder, execute(folder / "model.py").load())


def run(port: LoadedPort, arrays: list[np.ndarray]) -> Result:
    model = port.model
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    with torch.no_grad(), users_code():
        # Twice, since being recorded turns PyTorch's fast paths off.
        outputs = model(*map(torch.tensor, arrays))
        with Recorder() as recorder:
            model(*map(torch.tensor, arrays))
    port.output_keys = output_keys(outputs)
    return Result([y.detach().numpy() for y in flatten(outputs)], recorder.tensors, trainable)
