"""Gathers, scatters, top-k and image transforms, ported to PyTorch. Many share a model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from tests.conversion.to_torch.porting import assert_agrees, convert, noise, randomize


class Applying(layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x, ids):
        return self.function(x, ids % 4)


def pairs_of(ids):
    """(batch, 3, 2): each id with the number of its row."""
    rows = tf.broadcast_to(tf.range(tf.shape(ids)[0])[:, None], tf.shape(ids))
    return tf.stack([rows, ids], -1)


def reading(x, ids):
    """`x` is (batch, 5, 4), and `ids` (batch, 3) are below 4."""
    return [
        ops.take_along_axis(x, ids[..., None] - 2, 1),
        tf.gather(x, ids, batch_dims=1),
        tf.gather(x, ids, batch_dims=1, axis=2),
        tf.gather_nd(x, pairs_of(ids)),
        tf.gather_nd(x, ids[:, :2], batch_dims=1),
        x[:, ids[0, 0]],
        x[:, : tf.reduce_max(ids) + 1],
        tf.sequence_mask(ids[:, 0] + 1, dtype="float32"),
        tf.boolean_mask(x, x[..., 0] > tf.reduce_mean(x[..., 0])),
        tf.where(x > 0),
        tf.one_hot(ids, 4, 3, -1, axis=1),
        *ops.top_k(x, 2),
        *ops.top_k(ids, 2),  # with many ties
        tf.searchsorted(tf.sort(ids), ids, side="right"),
    ]


def writing(x, ids):
    pairs, flat, rows = pairs_of(ids), tf.reshape(ids, [-1]), tf.reshape(x[:, :3], [-1, 4])
    return [
        ops.scatter_update(x, pairs[:, 0], tf.sin(x[:, 0])),
        tf.tensor_scatter_nd_sub(x, pairs, tf.sin(x[:, :3])),
        tf.tensor_scatter_nd_max(x, pairs[:, 0], tf.sin(x[:, 0])),
        tf.scatter_nd(pairs, x[:, :3], tf.shape(x)),
        tf.math.unsorted_segment_sum(x[:, :3], ids - 1, 5),
        tf.math.unsorted_segment_mean(rows, flat, 5),
        tf.maximum(ops.segment_max(rows, flat, 5), -9),
        tf.math.segment_min(rows, tf.sort(flat) * 2),
        tf.math.segment_mean(rows, tf.sort(flat) * 2),
        ops.bincount(ids, minlength=2),
        tf.math.bincount(ids, tf.stop_gradient(x[:, 0, :3]), maxlength=3),
    ]


def updating_a_block(x, ids):
    return [ops.slice_update(x, [0, ids[0, 0] + 1, 1], x[:1, :2, :2] + 1)]


def transforming(x, ids):
    images, matrices = tf.stack([x, tf.sin(x)], -1), tf.sin(tf.reshape(x[:, :2], [-1, 8]))
    matrices = [1, 0, 0, 0, 1, 0, 0, 0] + matrices * [0.4, 0.4, 9, 0.4, 0.4, 9, 0.02, 0.02]
    found = [ops.image.affine_transform(images, matrices[0], "nearest", fill_value=0.5)]
    for fill_mode in ("constant", "reflect", "wrap", "nearest"):
        found.append(ops.image.affine_transform(images, matrices, "bilinear", fill_mode, 2.0))
    return [*found, ops.image.map_coordinates(x[0], 4 * tf.sin(x[0, :2]), 1, "reflect")]


@pytest.mark.parametrize("function", [reading, writing, updating_a_block, transforming])
def test_indexing_agrees_with_keras(function):
    random, inputs = (
        np.random.default_rng(0),
        [keras.Input((5, 3)), keras.Input((3,), dtype="int32")],
    )
    model = randomize(
        keras.Model(inputs, Applying(function)(layers.Dense(4)(inputs[0]), inputs[1]))
    )
    ported = convert(model)
    for rows in (2, 6):
        assert_agrees(model, ported, noise(rows, 5, 3), random.integers(0, 99, (rows, 3), "int32"))
