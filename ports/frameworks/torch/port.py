"""Running a written PyTorch port."""

import types
from pathlib import Path
from typing import Any

import safetensors.torch  # noqa: F401  (every port needs it, and there is time to spare here)
import torch

from ports.frameworks.fresh import Result, Sample, Session, execute, sample, training_session
from ports.frameworks.structures import flatten, output_keys
from ports.frameworks.torch.learner import Learner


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


def run_port(folder: Path) -> Session:
    model = execute(folder / "model.py").load()
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    arrays = yield None
    while isinstance(arrays, list):
        with torch.no_grad():
            # Twice, since being recorded turns PyTorch's fast paths off.
            outputs = model(*map(torch.tensor, arrays))
            with Recorder() as recorder:
                model(*map(torch.tensor, arrays))
        arrays = yield Result(
            [y.detach().numpy() for y in flatten(outputs)], recorder.tensors, trainable
        )
    yield from training_session(_learner(model, folder, output_keys(outputs)), arrays)


def _learner(model: Any, folder: Path, names: list[str] | None) -> Learner:
    training = execute(folder / "training.py")
    idle = types.SimpleNamespace(zero_grad=model.zero_grad, step=lambda: None)

    def backward(inputs: list[Any], targets: list[Any]) -> Any:
        given = (
            dict(zip(names, targets, strict=True))
            if names
            else targets
            if targets[1:]
            else targets[0]
        )
        return training.train_step(model, idle, inputs if inputs[1:] else inputs[0], given)

    return Learner(model, training.make_optimizer(model), backward)
