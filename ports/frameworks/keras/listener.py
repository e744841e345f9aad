"""Standing between a running Keras model and each of its layers."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ports.errors import our_code
from ports.frameworks.keras import layers
from ports.frameworks.rounding import Rounding, rounds, saturates
from ports.frameworks.source import OnLayer
from ports.frameworks.structures import flatten

ATTACHED = ("_keras_mask", "_keras_logits")  # what Keras hands on with a tensor


def listening(
    model: Any, on_layer: OnLayer | None, rounding: Rounding | None
) -> list[layers.Patch]:
    """The patches that put a listener before each of the model's layers."""
    listener, operations = Listener(on_layer, rounding), layers.operations(model)
    patches = [layers.listening(item, listener) for item in operations]
    for cell in operations if rounding else ():
        # A gate's rounding is multiplied by the state, which an activation may leave unbounded.
        if gate := vars(cell).get("recurrent_activation"):
            patches.append((cell, "recurrent_activation", functools.partial(_gate, rounding, gate)))
    return patches


def _gate(rounding: Any, gate: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    result = gate(x)
    with our_code():
        return _changed(result, rounding.after)


class Listener:
    """A layer's key is its id, and which of its calls it is."""

    def __init__(self, on_layer: OnLayer | None, rounding: Rounding | None) -> None:
        self.on_layer, self.rounding = on_layer, rounding
        self.counts: Counter[int] = Counter()
        self.distributed = 0  # inside TimeDistributed, whose calls may be one for each step

    def __call__(self, layer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        counted, wrapper = not self.distributed, type(layer).__name__ == "TimeDistributed"
        if counted:
            self.counts[id(layer)] += 1
        key = id(layer), self.counts[id(layer)]
        if self.rounding:
            with our_code():
                args = _rounded_inputs(self.rounding, layer, args)
        depth = self.distributed
        if wrapper:
            self.distributed += 1
        try:
            results = _call(layer, call, args, kwargs)
        finally:
            self.distributed = depth
        with our_code():
            if self.rounding:
                results = _rounded_results(self.rounding, layer, results)
            if self.on_layer and counted and tf.executing_eagerly():
                if hasattr(results, "_keras_logits"):  # which a saturated softmax would hide
                    self.on_layer((key, "logits"), [results._keras_logits])
                if given := self.on_layer(key, flatten(results)):
                    results = _replaced(results, given)
        return results


def _call(layer: Any, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        return call(*args, **kwargs)
    except (tf.errors.UnimplementedError, tf.errors.InvalidArgumentError):
        # TensorFlow's own CPU kernels lack some cases of these.
        dilated = np.max(getattr(layer, "dilation_rate", 1)) > 1
        if not (dilated or getattr(layer, "data_format", None) == "channels_first"):
            raise
        return tf.function(lambda: call(*args, **kwargs), jit_compile=True)()


def _replaced(results: Any, arrays: list[np.ndarray | None]) -> Any:
    """The results with these values, in the order of `flatten`. None leaves one as it is."""
    by_id = {id(result): array for result, array in zip(flatten(results), arrays, strict=True)}
    return tf.nest.map_structure(lambda item: _with_values(item, by_id.get(id(item))), results)


def _with_values(tensor: object, array: np.ndarray | None) -> object:
    if array is None or not isinstance(tensor, tf.__internal__.EagerTensor):
        return tensor
    new = tf.constant(array, tensor.dtype)
    for name in ATTACHED:
        if hasattr(tensor, name):
            setattr(new, name, getattr(tensor, name))
    return new


def _changed(structure: Any, change: Callable[[np.ndarray], np.ndarray]) -> Any:
    def changed(item: object) -> object:
        is_float32 = isinstance(item, tf.__internal__.EagerTensor) and item.dtype == tf.float32
        return _with_values(item, change(np.asarray(item))) if is_float32 else item

    return tf.nest.map_structure(changed, structure)


def _kind(layer: Any) -> str | None:
    """What a stock layer does, in words. None for a custom layer."""
    stock = layers.stock_class(layer)
    if stock is None or stock.__name__ == "Lambda":
        return None
    activation = layers.activation_name(vars(layer).get("activation"))
    return f"{stock.__name__} {getattr(layer, 'symbol', '')} {activation or ''}"


def _rounded_inputs(rounding: Rounding, layer: Any, args: Any) -> Any:
    kind = _kind(layer)
    if kind and not rounds(kind):
        return args
    has_weights = bool(kind and layers.is_layer(layer) and layers.own_weights(layer))
    return _changed(args, lambda array: rounding.before(kind or "", array, has_weights))


def _rounded_results(rounding: Rounding, layer: Any, results: Any) -> Any:
    kind = _kind(layer)
    if kind:
        return _changed(results, rounding.after) if saturates(kind) else results
    if len(layers.operations(layer)) > 1:  # its own layers have rounded
        return results

    def as_if_saturating(array: np.ndarray) -> np.ndarray:
        scale = min(1.0, float(np.abs(array).max(initial=0)))
        return np.where(array == array.round(), array, rounding.after(array, scale))

    return _changed(results, as_if_saturating)
