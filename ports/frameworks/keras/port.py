"""Saving a written Keras port with its weights, and running what was saved."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ports.frameworks.fresh import Result, Sample, Session, execute, sample, training_session
from ports.frameworks.keras import layers
from ports.frameworks.keras.load import deep_recursion
from ports.frameworks.keras.write import STAGED_WEIGHTS
from ports.frameworks.structures import flatten, mapped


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
    while isinstance(arrays, list):
        tensors = []
        with layers.patched([layers.listening(item, listen) for item in model.operations]):
            outputs = model(arrays[0] if len(arrays) == 1 else arrays)
        arrays = yield Result([np.asarray(y) for y in flatten(outputs)], tensors, trainable)
    yield from training_session(_learner(model, folder), arrays)


def _learner(model: Any, folder: Path) -> Any:
    from ports.frameworks.keras.learner import Learner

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
