"""Running a written PyTorch port."""

from pathlib import Path
from typing import Any

import safetensors.torch  # noqa: F401  (every port needs it, and there is time to spare here)
import torch

from ports.frameworks.fresh import Result, Sample, Session, execute, sample
from ports.frameworks.structures import flatten


class Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Sample] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = func(*args, **(kwargs or {}))
        for item in flatten(returned):
            if isinstance(item, torch.Tensor):
                self.tensors.append(sample(item.detach().numpy()))
        return returned


def run_port(folder: Path) -> Session:
    model = execute(folder / "model.py").load()
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    arrays = yield None
    while True:
        with torch.no_grad():
            # Twice, since being recorded turns PyTorch's fast paths off.
            outputs = flatten(model(*map(torch.tensor, arrays)))
            with Recorder() as recorder:
                model(*map(torch.tensor, arrays))
        arrays = yield Result([y.detach().numpy() for y in outputs], recorder.tensors, trainable)
