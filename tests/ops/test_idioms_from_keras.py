"""Idioms in a Keras source. A model has many spellings, since converting one takes seconds."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from keras import layers, ops
from torch import nn

from parity.pairs import assert_close
from ports import tolerances
from tests.conversion.to_torch.porting import VERSIONS, assert_agrees, convert, noise, randomize


class Custom(layers.Layer):
    """`function(layer, *inputs)` as a layer that has weights of these shapes."""

    def __init__(self, function, **shapes):
        super().__init__()
        self.function = function
        for name, shape in shapes.items():
            setattr(self, name, self.add_weight(shape=shape, name=name))

    def call(self, *inputs):
        return self.function(self, *inputs)


def model_of(function, *arrays):
    inputs = [keras.Input((None, *x.shape[2:]), dtype=x.dtype.name) for x in arrays]
    return randomize(keras.Model(inputs if inputs[1:] else inputs[0], function(*inputs)))


def port(model, *arrays):
    """A port that agrees in training and in its gradients too."""
    ported = convert(model)
    assert_agrees(model, ported, *arrays)
    assert {finding.cause for finding in ported.report.findings} <= {"initializer"}
    assert ported.report.gradient_error is not None
    return ported


def count(ported, kind):
    return sum(isinstance(module, kind) for module in ported.model.modules())


def test_products_with_bare_weights_are_linear_layers_that_train():
    def spellings(x):
        x = Custom(lambda own, x: ops.matmul(x, own.w) + own.b, w=(6, 5), b=(5,))(x)
        x = Custom(lambda own, x: tf.matmul(x, own.w, transpose_b=True), w=(4, 5))(x)
        x = layers.EinsumDense("abc,cde->abde", (None, 2, 3), "tanh", bias_axes="de")(x)
        return layers.EinsumDense("abde,edc->abc", (None, 4), bias_axes="c")(x)

    model = model_of(spellings, x := noise(3, 7, 6))
    model.compile("adam", "mse")
    model.train_on_batch(x, noise(3, 7, 4))
    ported = port(model, x)
    assert count(ported, nn.Linear) == 4 and (ported.folder / "training.py").exists()
    assert not any(word in ported.code for word in ("nn.Parameter", "torch.einsum", "Custom"))


def test_norms_and_activations_are_stock():
    def by_moments(own, x):
        mean, variance = tf.nn.moments(x, [2], keepdims=True)
        return tf.nn.batch_normalization(x, mean, variance, own.beta, own.gamma, 1e-5)

    def by_var(own, x):
        deviation = ops.sqrt(ops.var(x, -1, keepdims=True) + 1e-4)
        return (x - ops.mean(x, -1, keepdims=True)) / deviation

    def spellings(x):
        return [
            Custom(by_moments, gamma=(6,), beta=(6,))(x),
            Custom(by_var)(x),
            Custom(lambda own, x: ops.rms_normalization(x, own.gamma), gamma=(6,))(x),
            Custom(lambda own, x: ops.gelu(x) + ops.gelu(x, approximate=False))(x),
        ]

    ported = port(model_of(spellings, x := noise(3, 7, 6)), x)
    assert (count(ported, nn.LayerNorm), count(ported, nn.RMSNorm)) == (2, 1)
    assert ported.code.count("F.gelu") == 2 and "sqrt" not in ported.code


def test_causal_attention_is_one_call_with_no_mask():
    def with_band_part(own, x):
        length = tf.shape(x)[1]
        later = 1 - tf.linalg.band_part(tf.ones((length, length)), -1, 0)
        return tf.nn.softmax(tf.matmul(x, x, transpose_b=True) / 6**0.5 + later * -1e9) @ x

    def with_tril(own, x):
        earlier = ops.tril(ops.ones((ops.shape(x)[1],) * 2, "bool"))
        return ops.softmax(ops.where(earlier, ops.einsum("bid,bjd->bij", x, x), -1e9)) @ x

    def spellings(x):
        stock = layers.GroupQueryAttention(3, 4, 2, use_gate=True)(x, x, use_causal_mask=True)
        return [Custom(with_band_part)(x), Custom(with_tril)(x), stock]

    ported = port(model_of(spellings, x := noise(3, 7, 6)), x)
    assert ported.code.count("F.scaled_dot_product_attention") == 3
    assert ported.code.count("is_causal=True") == 3 and "torch.full" not in ported.code


def test_masked_attention_has_the_gradient_of_a_row_that_is_all_padding():
    def added(own, x, mask):
        padding = 1 - ops.cast(mask, "float32")[:, None]
        return ops.softmax(x @ ops.swapaxes(x, 1, 2) * 0.5 - 1e9 * padding) @ x

    def fused(own, x, mask):
        x, keys = ops.stack([x, -x], 2), mask[:, None, None] > 0
        return ops.dot_product_attention(x, x * x, x, mask=keys, is_causal=True)[:, :, 0]

    x, mask = noise(3, 7, 6), (np.arange(7) < np.array([[0], [3], [7]])).astype(np.int32)
    model = model_of(lambda *given: Custom(added)(*given) + Custom(fused)(*given), x, mask)
    ported = port(model, x, mask)
    assert ported.code.count("biased_attention(") == ported.code.count("fused_attention(") == 2

    ours, theirs = torch.tensor(x, requires_grad=True), tf.constant(x)
    ported.model(ours, torch.tensor(mask)).square().sum().backward()
    with tf.GradientTape() as tape:
        tape.watch(theirs)
        loss = tf.reduce_sum(model([theirs, tf.constant(mask)]) ** 2)
    assert_close(ours.grad, tape.gradient(loss, theirs), tolerances.GRADIENTS, "the gradient")


def test_masks_that_leave_each_query_a_key_need_no_helper():
    distances = np.abs(np.arange(5) - np.arange(5)[:, None]).astype(np.float32)

    def spellings(own, x):
        scores = [x @ ops.swapaxes(x, 1, 2) for _ in range(3)]
        windowed = ops.where(distances < 2, scores[0], -1e9)
        biased = (scores[1] - distances) * 0.5
        both = ops.where(distances < 3, scores[2] - distances, -np.inf)
        return [ops.softmax(each) @ x for each in (windowed, biased, both)]

    inputs = keras.Input((5, 6))
    ported = port(keras.Model(inputs, Custom(spellings)(inputs)), noise(3, 5, 6))
    assert ported.code.count("F.scaled_dot_product_attention") == 3
    assert "softmax" not in ported.code


def test_a_masked_softmax_layer_gives_zeros_to_a_row_that_is_all_padding():
    def attend(x, mask):
        allowed = ops.logical_and(mask[:, None] > 0, mask[:, :, None] > 0)
        traced_through = layers.GroupQueryAttention(3, 4, 2, dropout=0.25, use_gate=True)
        return traced_through(x, x, attention_mask=allowed)

    x, mask = noise(3, 7, 6), (np.arange(7) < np.array([[0], [3], [7]])).astype(np.int32)
    ported = port(model_of(attend, x, mask), x, mask)
    assert "dropout=0.25 if self.training else 0.0" in ported.code


def test_bare_and_tied_tables_are_embeddings():
    def language_model(ids):
        tied = layers.ReversibleEmbedding(11, 6)
        bare = Custom(lambda own, ids: tf.gather(own.table, ids), table=(11, 6))
        return tied(ops.tanh(tied(ids) + bare(ids)), reverse=True)

    ids = np.arange(12, dtype=np.int32).reshape(3, 4) % 11
    ported = port(model_of(language_model, ids), ids)
    assert count(ported, nn.Embedding) == 2 and "nn.Parameter" not in ported.code


@pytest.mark.parametrize("k", VERSIONS.values(), ids=VERSIONS)
def test_adapted_statistics_are_saved_buffers(k):
    normalizer, x = k.layers.Normalization(name="normalizer"), noise(3, 5, 4, 3) * 2 + 1
    x[..., 0] = 0  # a feature without variance
    normalizer.adapt(x)
    model = k.Sequential([k.Input((5, 4, 3)), normalizer, k.layers.Conv2D(2, 3)])
    state = port(model, x).model.state_dict()
    for name in ("mean", "variance"):
        assert np.array_equal(
            state[f"normalizer.{name}"].ravel(), np.ravel(getattr(normalizer, name))
        )
