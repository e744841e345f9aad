"""Checks on open sizes, and resizing as PyTorch does it."""

from typing import Any

import keras
from keras import layers, ops


class Checking(layers.Layer):
    """Gives back its inputs, and raises on sizes for which the port does not hold."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # TensorFlow's XLA skips assertions.
        self.supports_jit = keras.backend.backend() != "tensorflow"

    def require(self, condition: Any, message: str) -> None:
        # In a graph of TensorFlow's, a size may be a tensor.
        if not isinstance(condition, bool):
            import tensorflow as tf

            tf.debugging.Assert(condition, [message])
        elif not condition:
            raise ValueError(message)

    def compute_output_spec(self, *inputs: Any) -> Any:
        outputs = tuple(keras.KerasTensor(x.shape, x.dtype) for x in inputs)
        return outputs if len(outputs) > 1 else outputs[0]


class StatefulModel(keras.Model):
    """A Functional model with layers that keep state from one call to the next."""

    def reset_state(self) -> None:
        for layer in self.layers:
            if hasattr(layer, "reset_state"):
                layer.reset_state()


def smaller(a: Any, b: Any) -> Any:
    """`min`, for sizes that may be tensors."""
    return (a + b - abs(a - b)) // 2


def larger(a: Any, b: Any) -> Any:
    """`max`, for sizes that may be tensors."""
    return (a + b + abs(a - b)) // 2


def interpolate(
    x: Any,
    size: tuple[Any, ...],
    mode: str,
    align_corners: bool = False,
    scale_factor: tuple[float, ...] = (),
) -> Any:
    """PyTorch's nearest and linear resizing. Keras has no aligned corners, and another nearest."""
    for axis, new in enumerate(size, start=1):
        old = ops.shape(x)[axis]
        places = ops.cast(ops.arange(new), "float32")
        before, after = ops.cast(old, "float32"), ops.cast(new, "float32")
        step = 1 / scale_factor[axis - 1] if scale_factor else before / after
        if scale_factor and mode == "linear":  # an axis that keeps its length is copied
            step = ops.where(ops.equal(old, new), 1.0, step)
        if align_corners:
            places = places * ((before - 1) / ops.maximum(after - 1, 1))
        elif mode == "linear":
            places = ops.maximum((places + 0.5) * step - 0.5, 0)
        else:
            places = (places + 0.5 * (mode == "nearest-exact")) * step
        low = ops.minimum(ops.cast(places, "int32"), old - 1)
        lower = ops.take(x, low, axis)
        if mode == "linear":
            share = ops.reshape(places - ops.floor(places), (-1, *[1] * (x.ndim - axis - 1)))
            lower += share * (ops.take(x, ops.minimum(low + 1, old - 1), axis) - lower)
        x = lower
    return x
