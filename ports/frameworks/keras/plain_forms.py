"""Functions that are traced in a plainer form than TensorFlow gives them.

The source's own calls, which the port is verified against, still run the real ones.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.losses import loss
from keras.src.ops import image

from ports.frameworks.keras.layers import Patch


def patches() -> list[Patch]:
    found: list[Patch] = [
        (tf, "switch_case", switch_case),
        (keras.ops, "associative_scan", associative_scan),
        (loss, "reduce_values", functools.partial(reduce_values, loss.reduce_values)),
    ]
    if keras.__version__.startswith("3.15."):
        plain = functools.partial(resize, image.resize)
        found += [(image, "resize", plain), (keras.ops.image, "resize", plain)]
    return found


def resize(original: Callable[..., Any], images: Any, size: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras 3.15 asks in Python whether each size is positive, which an open one cannot say."""
    is_open = tf.is_symbolic_tensor(size) or any(map(tf.is_symbolic_tensor, size))
    return (image._resize if is_open else original)(images, size, *args, **kwargs)


def reduce_values(
    original: Callable[..., Any],
    values: Any,
    sample_weight: Any = None,
    reduction: str | None = "sum_over_batch_size",
) -> Any:
    """Keras spells a loss's mean as a sum and a guarded division. Only a selection can be empty."""
    is_mean = reduction in ("sum_over_batch_size", "mean")
    if is_mean and values.shape.rank and not _follows_a_selection(values):
        return tf.reduce_mean(values)
    return original(values, sample_weight, reduction)


def _follows_a_selection(values: tf.Tensor) -> bool:
    is_traced = tf.is_symbolic_tensor(values)
    return not is_traced or any(op.type == "Where" for op in values.graph.get_operations())


def switch_case(
    branch_index: tf.Tensor, branch_fns: Any, default: Any = None, name: str | None = None
) -> Any:
    """As a chain of branches. An index that is out of range takes the last."""
    if isinstance(branch_fns, dict) or not all(map(callable, branch_fns)):
        branch_fns = [function for _, function in sorted(dict(branch_fns).items())]
    *first, last = [*branch_fns, default] if default else branch_fns

    def from_place(place: int) -> Any:
        if place == len(first):
            return last()
        rest = functools.partial(from_place, place + 1)
        return tf.cond(tf.equal(branch_index, place), first[place], rest)

    return from_place(0)


def associative_scan(
    f: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0
) -> Any:
    """Each round joins every element with one that is twice as far back as in the round before."""

    def flipped(structure: Any) -> Any:
        if not reverse:
            return structure
        return tf.nest.map_structure(lambda x: tf.reverse(x, [axis]), structure)

    def cut(structure: Any, start: Any, stop: Any) -> Any:
        def part(x: tf.Tensor) -> tf.Tensor:
            return x[(*[slice(None)] * (axis % x.shape.rank), slice(start, stop))]

        return tf.nest.map_structure(part, structure)

    def joined(head: tf.Tensor, tail: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tf.concat([head, tail], axis), like.shape)

    def one_round(distance: Any, scanned: Any) -> tuple[Any, Any]:
        tail = f(cut(scanned, None, -distance), cut(scanned, distance, None))
        tail = tf.nest.pack_sequence_as(scanned, tf.nest.flatten(tail))
        head = cut(scanned, None, distance)
        return 2 * distance, tf.nest.map_structure(joined, head, tail, scanned)

    scanned = flipped(tf.nest.map_structure(tf.convert_to_tensor, elems))
    length = tf.shape(tf.nest.flatten(scanned)[0])[axis]
    _, scanned = tf.while_loop(lambda distance, _: distance < length, one_round, (1, scanned))
    return flipped(scanned)
