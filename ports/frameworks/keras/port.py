"""Saving a written Keras port with its weights, and running what was saved."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ports.frameworks.fresh import Result, Sample, Session, execute, sample
from ports.frameworks.keras import layers
from ports.frameworks.keras.load import deep_recursion
from ports.frameworks.keras.write import STAGED_WEIGHTS
from ports.frameworks.structures import flatten


def _save(folder: Path) -> None:
    model = execute(folder / "model.py").build()
    by_name = {layer.name: layer for layer in model.layers}
    with np.load(folder.parent / STAGED_WEIGHTS) as staged:
        for name, keys in itertools.groupby(staged.files, lambda key: key.rpartition("/")[0]):
            by_name[name].set_weights([staged[key] for key in keys])
    model.save(folder / "model.keras")


def run_port(folder: Path) -> Session:
    tensors: list[Sample] = []

    def listen(layer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        results = call(*args, **kwargs)
        tensors.extend(sample(np.asarray(item)) for item in flatten(results) if item is not None)
        return results

    with deep_recursion():
        _save(folder)
        model = execute(folder / "model.py").load()
    trainable = sum(int(np.prod(weight.shape)) for weight in model.trainable_weights)
    arrays = yield None
    while True:
        tensors = []
        with layers.patched([layers.listening(item, listen) for item in model.operations]):
            outputs = model(arrays[0] if len(arrays) == 1 else arrays)
        arrays = yield Result([np.asarray(y) for y in flatten(outputs)], tensors, trainable)
