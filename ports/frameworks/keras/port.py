"""Saving a written Keras port with its weights, and running what was saved."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras  # noqa: F401  (while the source is still being read)
import numpy as np

from ports.errors import users_code
from ports.frameworks.keras import layers
from ports.frameworks.keras.write import STAGED_WEIGHTS
from ports.frameworks.loaded import LoadedPort, Result, Sample, execute, sample
from ports.frameworks.structures import flatten


def _save(folder: Path) -> None:
    with users_code():
        model = execute(folder / "model.py").build()
    by_name = {layer.name: layer for layer in model.layers}
    with np.load(folder.parent / STAGED_WEIGHTS) as staged:
        for name, keys in itertools.groupby(staged.files, lambda key: key.rpartition("/")[0]):
            by_name[name].set_weights([staged[key] for key in keys])
    model.save(folder / "model.keras")


def load(folder: Path) -> LoadedPort:
    _save(folder)
    with users_code():
        return LoadedPort(folder, execute(folder / "model.py").load())


def run(port: LoadedPort, arrays: list[np.ndarray]) -> Result:
    model, tensors = port.model, list[Sample]()

    def listen(layer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        results = call(*args, **kwargs)
        tensors.extend(sample(np.asarray(item)) for item in flatten(results) if item is not None)
        return results

    trainable = sum(int(np.prod(weight.shape)) for weight in model.trainable_weights)
    with (
        layers.patched([layers.listening(item, listen) for item in model.operations]),
        users_code(),
    ):
        outputs = model(arrays[0] if len(arrays) == 1 else arrays)
    return Result([np.asarray(y) for y in flatten(outputs)], tensors, trainable)
