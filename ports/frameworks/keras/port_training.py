"""Taking steps with a written Keras port's `training.py`."""

from pathlib import Path
from typing import Any

import keras

from ports.frameworks.keras.learner import Learner
from ports.frameworks.loaded import LoadedPort, execute
from ports.frameworks.structures import flatten, mapped


def learn(port: LoadedPort, method: str, *arguments: Any) -> Any:
    port.learner = port.learner or _learner(port.model, port.folder)
    return getattr(port.learner, method)(*arguments)


def _learner(model: Any, folder: Path) -> Any:
    execute(folder / "training.py").compile_model(model)

    def compute_loss(inputs: list[Any], targets: list[Any]) -> Any:
        outputs = model(x := inputs if inputs[1:] else inputs[0], training=True)
        given = (
            y if t is None else keras.ops.array(t)
            for t, y in zip(targets, flatten(outputs), strict=True)
        )
        return model.compute_loss(x, mapped(lambda _: next(given), outputs), outputs)

    weights = (
        (f"{layer.name}/{place}", w)
        for layer in model.layers
        for place, w in enumerate(layer.weights)
    )
    return Learner(model, model.optimizer, dict(weights), compute_loss)
