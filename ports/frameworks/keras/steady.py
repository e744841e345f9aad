"""Training mode with nothing left to chance, so that two frameworks can be compared in it."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import nn_ops

from ports.errors import our_code
from ports.frameworks.keras import layers
from ports.frameworks.keras.modes import TRAINING_ONLY
from ports.frameworks.replay import ACTIVE, activated

# Each Dropout layer's input, and the uniform draws that made its mask.
Draws = list[tuple[np.ndarray, np.ndarray]]


@contextmanager
def steady(model: Any, draws: Draws | None = None, keeping: bool = False) -> Iterator[None]:
    """Dropout is off. With `draws`, Dropout layers drop by masks that are entered there. With
    `keeping` it has the outcome that every value is kept, and scaled, so that its rate shows."""

    original, thread = nn_ops._dropout, threading.get_ident()
    operations = layers.operations(model)
    in_attention = {id(vars(layer).get("_dropout_layer")) for layer in operations}
    graphs: set[tf.Graph] = set()  # those that the model's layers are being traced into

    def dropout(x: tf.Tensor, rate: float | tf.Tensor, **options: object) -> tf.Tensor:
        """Stands in for the function that every dropout of TensorFlow and Keras ends in."""
        # Another graph may be a `tf.function` of the caller's, which would keep the stand-in.
        is_ours = tf.executing_eagerly() or tf.compat.v1.get_default_graph() in graphs
        if threading.get_ident() != thread or not is_ours:
            return original(x=x, rate=rate, **options)
        return tf.convert_to_tensor(x) / (1 - rate) if keeping else tf.convert_to_tensor(x)

    def on_call(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        graphs.add(tf.compat.v1.get_default_graph())
        kind = layers.stock_class(layer).__name__
        x = args[0] if args else next(iter(kwargs.values()), None)
        if kind.startswith(("Dropout", "SpatialDropout")):
            trains = args[1] if args[1:] else kwargs.get("training")
            if draws is not None and layer.rate and trains and id(layer) not in in_attention:
                with our_code():
                    return _dropped(layer, x, draws)
        elif any(word in kind for word in TRAINING_ONLY) and not _is_replayed(layer):
            with activated(None):  # some draw even when they are off
                return call(x, training=False)
        return call(*args, **kwargs)

    patches = [(nn_ops, "_dropout", dropout)]
    for layer in filter(layers.is_layer, operations):
        if layers.stock_class(layer) is None:
            patches += _uncompiled(layer)
        elif not _wraps_code(layer):
            patches.append(layers.listening(layer, on_call))
    with layers.patched(patches):
        yield


def _is_replayed(layer: Any) -> bool:
    """A stock layer that was traced through has its draws ported, as a custom one has."""
    replay = ACTIVE.get()
    return replay is not None and type(layer).__name__ in replay.classes


def _wraps_code(layer: Any) -> bool:
    """Listening to such a layer would turn AutoGraph off for the user's code inside."""
    return any(hasattr(layer, name) for name in ("layers", "layer", "function"))


def _uncompiled(layer: Any) -> list[layers.Patch]:
    """A custom layer's methods under `tf.function`, as plain Python."""
    compiled = tf.types.experimental.PolymorphicFunction
    own = (base for base in type(layer).__mro__ if not layers.STOCK_MODULES.match(base.__module__))
    names = {
        name for base in own for name, item in vars(base).items() if isinstance(item, compiled)
    }
    methods = {name: inspect.getattr_static(layer, name) for name in names}
    return [
        (layer, name, method.python_function.__get__(layer))
        for name, method in methods.items()
        if isinstance(method, compiled)
    ]


def _dropped(layer: Any, x: tf.Tensor, made: Draws) -> tf.Tensor:
    """As the layer does, by draws that the other framework can use too."""
    given = getattr(layer, "_get_noise_shape", lambda x: layer.noise_shape)(x)
    sizes = zip([None] * x.ndim if given is None else given, x.shape, strict=True)
    shape = [whole if size is None else int(size) for size, whole in sizes]
    draws = np.random.default_rng(len(made)).random(shape, np.float32)
    made.append((x.numpy(), np.broadcast_to(draws, x.shape)))
    return x * (draws >= layer.rate) / (1 - layer.rate)
