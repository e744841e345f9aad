"""Exactly on a kink a port takes its source's slope, or a finding says that it does not."""

import keras
import numpy as np
import tensorflow as tf
import torch
import torch.nn.functional as F
from torch import nn

from tests.conversion.to_keras.porting import Net
from tests.conversion.to_torch.porting import convert, noise

ON_KINKS = np.float32([[0, 0, -2, 0.5], [3, 0, -0.5, 0]])


def torch_gradient(function):
    x = torch.tensor(ON_KINKS, requires_grad=True)
    function(x).sum().backward()
    return x.grad


def tf_gradient(function):
    x = tf.constant(ON_KINKS)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


def starting_at_zero(function):
    model = Net(lambda m, x: x + function(m.fc(x)), fc=nn.Linear(4, 4))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def after_a_new_dense(function):
    layers = keras.layers.Dense(4, name="first"), keras.layers.Lambda(function)
    return keras.Sequential([keras.Input((4,)), *layers])


def test_pytorchs_limits_keep_their_slopes():
    def limited(x):
        return x.clamp(min=0) + 2 * x.clamp(max=0.5) + 4 * F.hardtanh(x, 0, 3)

    ported = convert(Net(lambda m, x: limited(x)), input_shape="4")
    np.testing.assert_array_equal(tf_gradient(ported.model), torch_gradient(limited))


def test_tensorflows_limits_keep_their_slopes_at_zero():
    def limited(x):
        one_sided = tf.maximum(x, 0.0) + 2 * tf.maximum(0.0, x) + 4 * tf.minimum(x, 0.0)
        return one_sided + 8 * tf.clip_by_value(x, 0.0, 1.0)

    ported = convert(keras.Sequential([keras.Input((4,)), keras.layers.Lambda(limited)]))
    np.testing.assert_array_equal(torch_gradient(ported.model), tf_gradient(limited))
    assert ported.model(torch.full((1, 4), torch.nan)).isnan().all()


def test_weights_that_put_every_row_on_a_kink_are_named_and_get_no_training_step():
    model = starting_at_zero(lambda x: torch.maximum(x, 0.2 * x))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ported = convert(model, input_shape="4", optimizer=optimizer, loss=nn.MSELoss())
    (finding,) = (f for f in ported.report.findings if f.cause == "custom_gradient")
    assert finding.torch == "fc" and "kink" in finding.message
    assert not [line for line in ported.report.not_compared if "rounding" in line]
    assert ported.report.training.missing == ["training step"]


def test_a_kink_that_a_row_of_zeros_meets_is_named_only_while_the_bias_is_zero():
    model = after_a_new_dense(lambda x: tf.maximum(0.2 * x, x))
    assert [(f.cause, f.keras) for f in convert(model).report.findings] == [("kink", "first")]
    model.layers[0].bias.assign(noise(4))
    assert not convert(model).report.findings
