"""Taking steps with a written Keras port's `training.py`."""

from typing import Any

import keras
import numpy as np

from ports.errors import users_code
from ports.frameworks.keras import layers
from ports.frameworks.keras.port_inputs import packed
from ports.frameworks.keras.training.learner import Learner
from ports.frameworks.loaded import LoadedPort, execute
from ports.frameworks.structures import mapped


def learner_of(port: LoadedPort) -> Learner:
    model = port.model
    with users_code():
        execute(port.folder / "training.py").compile_model(model, run_eagerly=True)

    def pack(inputs: list[np.ndarray], targets: list[np.ndarray]) -> tuple[Any, Any]:
        x, remaining = [*map(keras.ops.array, inputs)], map(keras.ops.array, targets)
        return packed(model, x), mapped(lambda _: next(remaining), model.output)

    return Learner(model, layers.port_variables(model), pack)
