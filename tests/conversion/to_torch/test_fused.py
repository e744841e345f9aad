"""Masked layers use PyTorch's fused kernels, with Keras's results and gradients for any mask."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import ports
from parity.pairs import assert_close
from ports import tolerances
from ports.report.causes import Cause
from tests.conversion.to_torch.porting import convert, noise, randomize

# Full, padded on the right, padded on the left, with holes, and empty.
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 1, 1], [0, 1, 0, 1, 0], [0] * 5], bool)


def port_and_compare(k, function):
    """Compares the outputs, and the gradient that reaches the input. Gives the port's code."""
    inputs = [k.Input((5, 4)), k.Input((5,), dtype="bool")]
    model = randomize(k.Model(inputs, function(*inputs)))
    ported = convert(model)
    x = noise(5, 5, 4)
    theirs, ours = tf.constant(x), torch.tensor(x, requires_grad=True)
    with tf.GradientTape() as tape:
        tape.watch(theirs)
        expected = tf.nest.flatten(model([theirs, tf.constant(MASK)]))
    seeds = [noise(*y.shape, seed=place) for place, y in enumerate(expected)]
    results = tf.nest.flatten(ported.model(ours, torch.tensor(MASK)))
    torch.autograd.backward(results, [torch.tensor(seed) for seed in seeds])
    for result, y in zip(results, expected, strict=True):
        assert_close(result.detach().numpy(), y, tolerances.OUTPUTS, "an output")
    gradient = tape.gradient(expected, theirs, [tf.constant(seed) for seed in seeds])
    assert_close(ours.grad.numpy(), gradient, tolerances.OUTPUTS, "the gradient")
    return ported.code


def test_masked_recurrent_layers(k):
    layers = k.layers

    def function(x, mask):
        start = [layers.Dense(3)(x[:, 0]) for _ in range(2)]
        everything = {"return_sequences": True, "return_state": True}
        return [
            *layers.LSTM(3, **everything)(x, mask=mask, initial_state=start),
            *layers.GRU(3, **everything)(x, mask=mask, initial_state=start[0]),
            *layers.Bidirectional(layers.LSTM(2, use_bias=False, **everything))(x, mask=mask),
            layers.LSTM(3)(x, mask=mask, initial_state=start),
            layers.SimpleRNN(3, go_backwards=True)(x, mask=mask),
        ]

    assert "KerasRecurrent" not in port_and_compare(k, function)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_queries_that_attend_to_nothing(k, causal):
    layers = k.layers

    def function(x, mask):
        options = {"attention_mask": mask[:, None, :], "use_causal_mask": causal}
        return [
            layers.MultiHeadAttention(2, 3)(x, x, **options),
            layers.MultiHeadAttention(2, 3, dropout=0.1)(x, x, **options),
            layers.MultiHeadAttention(2, 3)(x, x[:, 1:], use_causal_mask=causal),
            layers.Attention(use_scale=True)([x, x], mask=[mask, mask], use_causal_mask=causal),
        ]

    code = port_and_compare(k, function)
    assert "return_weights=True" not in code
    assert ("GeneralMultiHeadAttention" in code) == (k is not keras)  # Keras 2 adds its masks


def test_one_masked_attention_layer_gives_all_of_them_the_short_helper():
    def function(x, mask):
        x = keras.layers.MultiHeadAttention(2, 2)(x, x)
        return [keras.layers.MultiHeadAttention(2, 2)(x, x, attention_mask=mask[:, :, None])]

    code = port_and_compare(keras, function)
    assert "nn.MultiheadAttention" not in code and "return_weights" not in code


def test_the_comparer_finds_no_fault_in_a_masked_port_but_sees_a_dropped_mask():
    layers = keras.layers
    steps = [layers.Embedding(9, 4, mask_zero=True), layers.GRU(3), layers.Dense(2)]
    model = randomize(keras.Sequential([keras.Input((None,), dtype="int32"), *steps]))
    port = convert(model).model
    report = ports.compare(model, port)
    assert report.ok and not report.findings

    namespace = type(port).forward.__globals__
    namespace["skip_masked"] = lambda rnn, x, mask: rnn(x)
    assert Cause.MASK in [finding.cause for finding in ports.compare(model, port).findings]
