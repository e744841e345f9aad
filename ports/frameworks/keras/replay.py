"""Giving a running Keras model the numbers of a replay, in place of random ones."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import gen_random_ops, nn_ops

from ports.frameworks.keras import layers, sampling
from ports.frameworks.replay import ACTIVE, Replay, activated

OPS = (
    "random_standard_normal", "random_uniform", "truncated_normal", "random_uniform_int",
    "random_gamma", "multinomial", "random_shuffle",
)  # fmt: skip


def _numbers(replay: Replay, name: str, shape: tuple[int, ...], args: Any) -> np.ndarray:
    match name:
        case "random_standard_normal":
            return replay.normal(shape)
        case "random_uniform":
            return replay.uniform(shape)
        case "truncated_normal":  # as the helper of a PyTorch port makes it
            centred = 2 * replay.uniform(shape) - 1
            return np.asarray(math.sqrt(2) * tf.math.erfinv(centred * math.erf(math.sqrt(2))))
        case "random_uniform_int":
            return replay.integers(int(args[1]), int(args[2]), shape)
        case "random_gamma":
            return replay.gamma(np.broadcast_to(args[1], shape))
        case "multinomial":
            return replay.classes_of(np.asarray(args[0]), shape[1])
    return np.asarray(args[0])[replay.permutation(shape[0])]


def _active() -> Replay | None:
    """Keras also calls layers on symbolic tensors, to learn their shapes."""
    return ACTIVE.get() if tf.executing_eagerly() else None


def _replayed(name: str) -> layers.Patch:
    original = getattr(gen_random_ops, name)

    def op(*args: Any, **kwargs: Any) -> tf.Tensor:
        result = original(*args, **kwargs)  # which checks the arguments
        if replay := _active():
            numbers = np.asarray(_numbers(replay, name, tuple(result.shape), args))
            return tf.constant(numbers.astype(result.dtype.as_numpy_dtype))
        return result

    return gen_random_ops, name, op


def _keeping() -> layers.Patch:
    original = nn_ops._dropout

    def dropout(x: tf.Tensor, rate: float | tf.Tensor, **options: object) -> tf.Tensor:
        if _active():
            return tf.convert_to_tensor(x) / (1 - rate)
        return original(x=x, rate=rate, **options)

    return nn_ops, "_dropout", dropout


@contextmanager
def replaying(replay: Replay) -> Iterator[None]:
    """A dropout that is on has the outcome that it keeps all its values.

    Each `tf.function` runs as plain Python, or it would draw as it did when it was traced.
    """

    def moves_on(seed: object) -> bool:
        return bool(_active()) and not isinstance(seed, int | np.integer)

    patches = [*map(_replayed, OPS), _keeping(), *sampling.spelled_out(moves_on)]
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        with layers.patched(patches), activated(replay):
            yield
    finally:
        tf.config.run_functions_eagerly(before)
