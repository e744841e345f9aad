"""Saving a written Keras port with its weights, and running what was saved."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras  # noqa: F401  (while the source is still being read)
import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from ports.errors import our_code, users_code
from ports.frameworks.keras import half_file, layers
from ports.frameworks.keras.construction import building_quickly
from ports.frameworks.keras.half_precision import CHECKPOINT_DTYPE
from ports.frameworks.keras.listener import listening
from ports.frameworks.keras.port_inputs import packed
from ports.frameworks.keras.write import STAGED_WEIGHTS
from ports.frameworks.loaded import Expected, LoadedPort, Recorder, Result, execute
from ports.frameworks.source import CallKey
from ports.frameworks.structures import flatten


def build(folder: Path, arguments: dict[str, Any], weights: Mapping[str, np.ndarray]) -> LoadedPort:
    with building_quickly(), users_code():  # `load` runs it as a user would
        model = execute(folder / "model.py").build(**arguments)
        by_name = {layer.name: layer for layer in model.layers}
        for name, keys in itertools.groupby(weights, lambda key: key.rpartition("/")[0]):
            by_name[name].set_weights([weights[key] for key in keys])
    return LoadedPort(folder, model)


def load(folder: Path) -> LoadedPort:
    with np.load(folder.parent / STAGED_WEIGHTS) as staged:
        model = build(folder, {}, staged).model
    for layer in model.layers:
        # The model's graph builds it on loading. With saved shapes Keras would try too, and warn.
        if not layers.STOCK_MODULES.match(type(layer).__module__):
            layer.get_build_config = lambda: None
    if dtype := getattr(execute(folder / "model.py"), CHECKPOINT_DTYPE, None):
        half_file.save(model, folder / "model.keras", dtype)
    else:
        model.save(folder / "model.keras")
    with users_code():
        code = execute(folder / "model.py")
        return LoadedPort(folder, code.load(), code=code)


def load_in(folder: Path, dtype: str) -> LoadedPort:
    """For the port of a source in half precision."""
    with users_code():
        return LoadedPort(folder, execute(folder / "model.py").load(dtype))


def outputs(port: LoadedPort, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Any state is left as it was."""
    may_change = port.model.non_trainable_weights if hasattr(port.model, "reset_state") else []
    with layers.keeping(may_change), users_code():
        results = port.model(packed(port.model, arrays))
    return [np.asarray(y) for y in flatten(results)]


def generated(
    port: LoadedPort, inputs: dict[str, np.ndarray], count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens come from the compiled function, and the logits from the same in eager steps."""
    code, model, logits = port.code, port.model, []
    first, *others = port.model.input
    arguments = inputs[first], count
    keywords = {name: inputs[name] for name in others}

    def recorded(scores: Any) -> Any:
        logits.append(np.asarray(scores))
        return code.greedy(scores)

    with users_code():
        tokens = code.generate(model, *arguments, **keywords)
        tf.config.run_functions_eagerly(True)
        try:
            code.generate(model, *arguments, recorded, **keywords)
        finally:
            tf.config.run_functions_eagerly(False)
    return tokens[:, -len(logits) :], np.stack(logits, 1)


def run(port: LoadedPort, arrays: list[np.ndarray], expected: list[Expected]) -> Result:
    """With what it computes on the way. It goes on from those `expected` that it comes close to."""
    recorder = Recorder(expected)

    def on_layer(key: CallKey, results: list[Any]) -> list[np.ndarray | None]:
        return [None if item is None else recorder.record(np.asarray(item)) for item in results]

    with layers.patched(listening(port.model, on_layer, None)), _inner_results(port, recorder):
        results = outputs(port, arrays)
    trainable = sum(int(np.prod(weight.shape)) for weight in port.model.trainable_weights)
    return Result(results, recorder.tensors, trainable)


@contextmanager
def _inner_results(port: LoadedPort, recorder: Recorder) -> Iterator[None]:
    """Records the result of each op in the `call` of a generated layer."""
    every = layers.operations(port.model)
    generated = {id(x) for x in every if layers.is_layer(x) and not layers.stock_class(x)}
    running: list[int] = []

    def on_call(layer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        running.append(id(layer))
        try:
            return call(*args, **kwargs)
        finally:
            running.pop()

    def on_op(kind: str, inputs: Any, attributes: Any, results: Any, *_: Any, **__: Any) -> None:
        if running and running[-1] in generated and tf.executing_eagerly():
            with our_code():
                for result in results:
                    if result.dtype.is_numeric or result.dtype.is_bool:
                        recorder.record(result.numpy())

    if not generated:
        yield
        return
    op_callbacks.add_op_callback(on_op)
    try:
        with layers.patched([layers.listening(item, on_call) for item in every]):
            yield
    finally:
        op_callbacks.remove_op_callback(on_op)
