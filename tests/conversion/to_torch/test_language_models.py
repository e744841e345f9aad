"""The steps that KerasHub's backbones are made of, in plain Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from keras import layers, ops

import ports
from parity.pairs import assert_close
from ports import tolerances
from tests.conversion.to_torch.porting import assert_agrees, check, convert, noise, randomize
from tests.ops.test_idioms_from_keras import Custom


def test_a_layer_that_is_called_at_two_shapes_keeps_the_numbers_of_each():
    def swap_halves(own, x):
        first, second = ops.split(x, 2, axis=-1)
        swapped = ops.reshape(ops.stack([-second, first], axis=-2), (-1, *x.shape[1:]))
        return swapped * getattr(own, "gain", np.arange(4, dtype="float32"))

    def both(query, key):
        fixed, learnt = Custom(swap_halves), Custom(swap_halves, gain=(4,))
        return [learnt(fixed(query)), learnt(fixed(key))]

    check(keras, both, (6, 4), (3, 4))


def test_a_band_is_as_wide_as_an_open_length_allows():
    def window(own, x):
        length = ops.shape(x)[1]
        band = tf.linalg.band_part(ops.ones((length, length)), ops.minimum(length, 3), length // 4)
        return band @ x

    model = keras.Sequential([keras.Input((None, 2)), Custom(window)])
    ported = convert(model)
    for length in (2, 17):
        assert_agrees(model, ported, noise(2, length, 2))


def test_a_band_whose_width_may_be_negative_is_refused():
    layer = Custom(lambda own, x: tf.linalg.band_part(x, ops.shape(x)[1] - 9, 0))
    with pytest.raises(ports.PortsError, match="may be negative"):
        convert(keras.Sequential([keras.Input((None, 4)), layer]))


class OwnAttention(layers.MultiHeadAttention):
    def call(self, x, mask):
        query, key, value = self._query_dense(x), self._key_dense(x), self._value_dense(x)
        scores = ops.einsum("aecd,abcd->acbe", key, query * self._inverse_sqrt_key_dim)
        weights = self._softmax(scores, mask[:, None])
        return self._output_dense(ops.einsum("acbe,aecd->abcd", weights, value))

    def build(self, x_shape):
        super().build(x_shape, x_shape)

    def compute_output_spec(self, x, mask):
        return keras.KerasTensor(x.shape)


class Decoder(layers.Layer):
    def __init__(self, num_heads, hidden_dim, **kwargs):
        super().__init__(**kwargs)
        self.attention = OwnAttention(num_heads, hidden_dim // num_heads)

    def build(self, x_shape):
        self.attention.build(x_shape)

    def call(self, x, padding_mask):
        steps = ops.arange(ops.shape(x)[1])
        mask = ops.minimum(padding_mask[:, None], ops.cast(steps[:, None] >= steps, "int32"))
        return x + self.attention(x, mask)


class Backbone(keras.Model):
    def __init__(self, num_layers, num_heads, hidden_dim, shape=(None,), **kwargs):
        names = "token_ids", "padding_mask"
        inputs = {name: keras.Input(shape, dtype="int32", name=name) for name in names}
        start = keras.initializers.RandomNormal(stddev=hidden_dim**-0.5)
        x = layers.Embedding(11, hidden_dim, start, name="token_embedding")(inputs["token_ids"])
        for i in range(num_layers):
            x = Decoder(num_heads, hidden_dim, name=f"layer_{i}")(x, inputs["padding_mask"])
        super().__init__(inputs, {"sequence_output": x}, **kwargs)
        self.num_layers, self.num_heads, self.hidden_dim = num_layers, num_heads, hidden_dim


@pytest.mark.parametrize("package", [__name__, "keras_hub.models"])
def test_a_decoder_takes_keywords_and_keeps_its_sizes_as_arguments(package, monkeypatch):
    monkeypatch.setattr(Backbone, "__module__", package)  # KerasHub's sizes are known by name
    model = randomize(Backbone(2, 2, 12))
    ported = convert(model)
    assert {item.name for item in ported.report.hyperparameters} == {
        *("num_layers", "num_heads", "hidden_dim")
    }
    assert "fused_attention(" in ported.code and "softmax" not in ported.code
    assert ".unflatten(" in ported.code and ".reshape(" not in ported.code
    inputs = {
        "token_ids": np.arange(18, dtype="int32").reshape(2, 9) % 11,
        "padding_mask": np.int32([[0] * 3 + [1] * 6, [1] * 5 + [0] * 4]),
    }
    output = ported.model(**{name: torch.tensor(array) for name, array in inputs.items()})
    expected = model(inputs)["sequence_output"]
    assert_close(output["sequence_output"].detach(), expected, tolerances.OUTPUTS, "the output")


def running_decay(x):
    state, states = ops.zeros_like(x[:, 0]), tf.TensorArray("float32", size=ops.shape(x)[1])
    for step in range(ops.shape(x)[1]):
        state = ops.tanh(0.5 * state + x[:, step])
        states = states.write(step, state)
    return ops.transpose(states.stack(), (1, 0, 2))


class RunningDecay(layers.Layer):
    def call(self, x):
        return running_decay(x)

    def compute_output_shape(self, shape):
        return shape


def test_a_range_over_an_open_length_is_a_loop():
    check(keras, RunningDecay(), (None, 3))


def test_a_reshape_does_without_open_sizes_only_where_they_are_its_own():
    def grouped(own, x):
        batch, length = ops.shape(x)[:2]
        heads = ops.repeat(ops.reshape(ops.tanh(x), (batch, length, 2, 3)), 2, axis=2)
        swapped = ops.reshape(x, (length, batch, 3, 2))
        return [ops.reshape(heads, (batch, length, 12)), ops.transpose(swapped, (1, 0, 2, 3))]

    code = check(keras, Custom(grouped), (None, 6), keep_layout=True).code
    assert ".repeat_interleave(2, dim=2)" in code and code.count(".reshape(") == 1


def test_channels_are_regrouped_where_they_are_held():
    def shuffle(own, x):
        sizes = ops.shape(x)[:3]
        groups = ops.transpose(ops.reshape(x, (*sizes, 2, 3)), (0, 1, 2, 4, 3))
        return ops.reshape(groups, (*sizes, 6))

    def network(x):
        return layers.Conv2D(2, 3)(Custom(shuffle)(layers.Conv2D(6, 3)(x)))

    assert ".unflatten(1, (2, 3))" in check(keras, network, (None, None, 3)).code
