"""Taking steps with a written PyTorch port's `training.py`."""

import types
from pathlib import Path
from typing import Any

from ports.frameworks.loaded import LoadedPort, execute
from ports.frameworks.torch.learner import Learner


def learn(port: LoadedPort, method: str, *arguments: Any) -> Any:
    port.learner = port.learner or _learner(port.model, port.folder, port.output_keys)
    return getattr(port.learner, method)(*arguments)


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
