"""`keras.ops.scan` in a form that tf2onnx can write. Keras keeps its carry in a `TensorArray`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int = 1,
) -> tuple[Any, Any]:
    starts = [tf.convert_to_tensor(start) for start in tf.nest.flatten(init)]
    count = tf.shape(tf.nest.flatten(xs)[0])[0] if length is None else length

    def turn(t: tf.Tensor, carry: list[tf.Tensor], arrays: list[tf.TensorArray]) -> tuple[Any, ...]:
        place = count - 1 - t if reverse else t
        items = None if xs is None else tf.nest.map_structure(lambda x: tf.gather(x, place), xs)
        after, outputs = f(tf.nest.pack_sequence_as(init, carry), items)
        after = tf.nest.flatten(after)
        rows = map(tf.zeros_like, after) if outputs is None else tf.nest.flatten(outputs)
        return t + 1, after, [array.write(t, row) for array, row in zip(arrays, rows, strict=True)]

    arrays = [tf.TensorArray(start.dtype, count, element_shape=start.shape) for start in starts]
    _, last, arrays = tf.while_loop(lambda t, *_: t < count, turn, (0, starts, arrays))
    stacks = [array.stack()[::-1] if reverse else array.stack() for array in arrays]
    return tf.nest.pack_sequence_as(init, last), tf.nest.pack_sequence_as(init, stacks)
