"""The library functions that are read whole, as stock layers are.

Each is made of dozens of TensorFlow ops on sizes, or of a loop, where PyTorch has one call.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import ctc_ops
from tensorflow.python.ops.signal import reconstruction_ops, shape_ops

from ports.frameworks.keras.layers import Patch

# Takes the reader's name, its options, its tensors, and what gives a tensor like the result.
CutOut = Callable[[str, dict[str, Any], dict[str, tf.Tensor], Callable[[], tf.Tensor]], tf.Tensor]
SIGNAL_HOMES = {"frame": shape_ops, "overlap_and_add": reconstruction_ops}
# Of its first arguments, where that is not one.
TENSOR_COUNTS = {"nn.ctc_loss_dense": 4, "nn.sigmoid_cross_entropy_with_logits": 2}
KERAS_HOMES = ("keras.src.backend.tensorflow.ops.nn", "keras.src.backend.tensorflow.nn")


def patches(cut_out: CutOut) -> list[Patch]:
    """Where users find each function, and where the rest of its library does."""
    places = [("signal", name, home) for name, home in SIGNAL_HOMES.items()]
    places += (("signal", name, tf.signal) for name in SIGNAL_HOMES)
    places.append(("nn", "ctc_loss_dense", ctc_ops))
    places += (("nn", "sigmoid_cross_entropy_with_logits", nn) for nn in (tf.nn, tf.compat.v2.nn))
    for home in filter(None, map(sys.modules.get, KERAS_HOMES)):
        places += (("nn", name, home) for name in ("fold", "unfold") if hasattr(home, name))
    return [
        (home, name, functools.partial(_call, cut_out, f"{library}.{name}", getattr(home, name)))
        for library, name, home in places
    ]


def _call(
    cut_out: CutOut, kind: str, function: Callable[..., tf.Tensor], /, *args: Any, **kwargs: Any
) -> tf.Tensor:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments, count = list(bound.arguments.items()), TENSOR_COUNTS.get(kind, 1)
    tensors = dict(arguments[:count])
    given = ((key, item) for key, item in arguments[count:] if key != "name" and item is not None)
    settings = {key: tf.get_static_value(item) for key, item in given}
    run = functools.partial(function, *args, **kwargs)
    is_symbolic = any(map(tf.is_symbolic_tensor, tensors.values()))
    if not is_symbolic or any(item is None for item in settings.values()):
        return run()
    options = {key: np.asarray(item).tolist() for key, item in settings.items()}
    tensors = {key: tf.convert_to_tensor(item) for key, item in tensors.items()}
    if kind == "nn.unfold" and (x := bound.args[0]).shape[0] is None:
        run = functools.partial(_at_any_batch_size, function, x, options)
    return cut_out(kind, options, tensors, run)


def _at_any_batch_size(
    function: Callable[..., tf.Tensor], x: tf.Tensor, options: dict[str, Any]
) -> tf.Tensor:
    """Keras's `unfold` reshapes to the static batch size, and so fails in a graph without one."""
    return tf.map_fn(lambda image: function(image[None], **options)[0], x)
