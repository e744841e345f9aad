"""`keras.random`, written with TensorFlow's stateful ops, which `ops/sampling.py` reads.

Keras's own functions hand a seed to a stateless op, and a graph does not show whether that seed
is new in each call. The tracer follows these in their place, and so does a replay.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ports.frameworks.keras.layers import Patch

BACKEND = "keras.src.backend.tensorflow.random"


def normal(shape: Any, mean: Any, stddev: Any, dtype: str | None) -> tf.Tensor:
    return tf.random.normal(shape, mean, stddev, dtype or "float32")


def truncated_normal(shape: Any, mean: Any, stddev: Any, dtype: str | None) -> tf.Tensor:
    return tf.random.truncated_normal(shape, mean, stddev, dtype or "float32")


def uniform(shape: Any, minval: Any, maxval: Any, dtype: str | None) -> tf.Tensor:
    dtype = dtype or "float32"
    return tf.random.uniform(shape, tf.cast(minval, dtype), tf.cast(maxval, dtype), dtype)


def randint(shape: Any, minval: Any, maxval: Any, dtype: str) -> tf.Tensor:
    drawn = dtype if dtype in ("int32", "int64") else "int64"
    return tf.cast(tf.random.uniform(shape, minval, maxval, drawn), dtype)


def categorical(logits: Any, num_samples: Any, dtype: str) -> tf.Tensor:
    return tf.cast(tf.random.categorical(logits, num_samples), dtype)


def shuffle(x: Any, axis: int) -> tf.Tensor:
    return tf.gather(x, tf.random.shuffle(tf.range(tf.shape(x)[axis])), axis=axis)


def gamma(shape: Any, alpha: Any, dtype: str | None) -> tf.Tensor:
    alpha = tf.convert_to_tensor(alpha, dtype or "float32")
    # TensorFlow adds the axes of `alpha` to the shape, and Keras has them in it.
    leading = tf.convert_to_tensor(shape, "int32")
    leading = leading[: -alpha.shape.rank] if alpha.shape.rank else leading
    return tf.random.gamma(leading, alpha, dtype=alpha.dtype)


def beta(shape: Any, alpha: Any, beta: Any, dtype: str | None) -> tf.Tensor:
    first, second = gamma(shape, alpha, dtype), gamma(shape, beta, dtype)
    return first / (first + second)


def binomial(shape: Any, counts: Any, probabilities: Any, dtype: str | None) -> tf.Tensor | None:
    """Only for one trial."""
    if not isinstance(counts, int | float) or counts != 1:
        return None
    return tf.cast(tf.random.uniform(shape) < probabilities, dtype or "float32")


def dropout(inputs: Any, rate: Any, noise_shape: Any) -> tf.Tensor | None:
    if not isinstance(rate, float) or rate in (0, 1):
        return None
    if noise_shape is not None:
        noise_shape = sys.modules[BACKEND]._get_concrete_noise_shape(inputs, noise_shape)
    return tf.nn.dropout(inputs, rate, noise_shape)


SPELLED_OUT: tuple[Callable[..., tf.Tensor | None], ...] = (
    normal, truncated_normal, uniform, randint, categorical, shuffle, gamma, beta, binomial,
    dropout,
)  # fmt: skip


def spelled_out(moves_on: Callable[[Any], bool]) -> list[Patch]:
    """For this thread. `moves_on` says of a `seed` argument whether each call draws anew."""
    backend, thread = sys.modules.get(BACKEND), threading.get_ident()

    def patch(spelling: Callable[..., tf.Tensor | None]) -> Patch:
        original = getattr(backend, spelling.__name__)

        @tf.autograph.experimental.do_not_convert
        @functools.wraps(original)
        def sample(*args: Any, **kwargs: Any) -> tf.Tensor:
            given = inspect.signature(original).bind(*args, **kwargs)
            given.apply_defaults()
            is_ours = threading.get_ident() == thread and moves_on(given.arguments.pop("seed"))
            result = spelling(**given.arguments) if is_ours else None
            return original(*args, **kwargs) if result is None else result

        return backend, spelling.__name__, sample

    return [patch(spelling) for spelling in SPELLED_OUT] if backend else []
