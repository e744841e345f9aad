"""PyTorch's ways to draw random numbers that Keras lacks."""

from typing import Any

import keras
from keras import layers, ops


class MonteCarloDropout(layers.Dropout):
    """Drops values in inference too. `predict` would turn off a `Dropout` with `training=True`."""

    def call(self, inputs: Any, training: bool = True) -> Any:
        return super().call(inputs, training=True)


def distinct_classes(logits: Any, count: Any, seed: keras.random.SeedGenerator) -> Any:
    """Draws classes for each row without replacement: the likeliest, after Gumbel noise."""
    noise = -ops.log(-ops.log(keras.random.uniform(ops.shape(logits), seed=seed)))
    return ops.top_k(logits + noise, count)[1]


def random_permutation(length: Any, seed: keras.random.SeedGenerator) -> Any:
    """On JAX, `keras.random.shuffle` cannot tell the shape of its result for an open length."""
    return ops.argsort(keras.random.uniform((length,), seed=seed))
