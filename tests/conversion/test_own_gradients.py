"""Gradients that the source's author wrote are ported, and the port trains as the source does."""

import dataclasses
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
import torch
from keras import ops
from torch import nn

from ports.ops.gradients import WithGradient
from tests.conversion.test_backward import differences
from tests.conversion.to_keras.porting import Net, randomize
from tests.conversion.to_torch import porting
from tests.conversion.to_torch.porting import convert, noise


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x, strength):
        context.strength = strength
        return x

    @staticmethod
    def backward(context, gradient):
        return -context.strength * gradient, None


class Quantize(torch.autograd.Function):
    """It trains its step, by a gradient that needs the batch size."""

    @staticmethod
    def forward(x, step):
        return (x / step).round() * step

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(*inputs, output)

    @staticmethod
    def backward(context, gradient):
        x, step, y = context.saved_tensors
        inside = gradient.clone()
        inside = inside.masked_fill(x.abs() > 1, 0)
        return inside, (gradient * (y - x) / step).sum((0, 2), keepdim=True) / x.shape[0]


def forward(m, x):
    with torch.no_grad():
        fixed = m.backbone(x).tanh()
    with torch.set_grad_enabled(m.training):
        h = m.conv(x).tanh()
    if m.training and h.requires_grad:
        h.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        h.register_hook(lambda gradient: 3 * gradient)
    h = Quantize.apply(2 * h, m.step) + Reverse.apply(m.side(x), 0.7)
    return m.head((h * fixed.view_as(h)).flatten(1))


def module():
    torch.manual_seed(0)
    parts = {name: nn.Conv1d(2, 3, 2) for name in ("backbone", "conv", "side")}
    model = randomize(Net(forward, **parts, head=nn.Linear(12, 2)))
    model.step = nn.Parameter(torch.tensor([[[0.25], [0.3], [0.5]]]))
    return model


def test_functions_hooks_and_no_grad_go_to_keras():
    model, x = module(), noise(5, 2, 5)
    ported, leaf = convert(model, input_shape="2,5"), torch.tensor(x, requires_grad=True)
    (model(leaf) ** 2).sum().backward()

    @tf.function(input_signature=[tf.TensorSpec((None, 2, 5))])
    def gradient(x):
        return tf.gradients(tf.reduce_sum(ported.model(x, training=True) ** 2), x)[0]

    assert not differences(ported), ported.report.findings
    np.testing.assert_allclose(gradient(x), leaf.grad, rtol=1e-4, atol=1e-6)


@ops.custom_gradient
def scaled_sign(x, scale):
    def backward(*args, upstream=None):
        upstream = args[0] if upstream is None else upstream
        inside = ops.cast(ops.abs(x) < 1, "float32")
        return upstream * scale * inside, ops.mean(upstream * ops.sign(x), (0, 1, 2))

    return ops.sign(x) * scale, backward


@tf.custom_gradient
def clipped(x):
    return tf.identity(x), lambda gradient: tf.clip_by_value(gradient, -0.2, 0.2)


class Binary(keras.layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape[-1:], "ones")

    def call(self, x):
        return scaled_sign(x, 1 * self.scale) + clipped(x) + tf.grad_pass_through(tf.round)(x)


def test_custom_gradients_go_to_torch():
    layers = keras.layers.Conv2D(3, 2), Binary(), keras.layers.Conv2D(2, 2)
    model = porting.randomize(keras.Sequential([keras.Input((4, 5, 2)), *layers]))
    ported, x = convert(model, keep_layout=True), tf.constant(noise(4, 4, 5, 2))
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(model(x) ** 2)
    leaf = torch.tensor(x.numpy(), requires_grad=True)
    (ported.model(leaf) ** 2).sum().backward()
    assert not differences(ported), ported.report.findings
    np.testing.assert_allclose(leaf.grad, tape.gradient(loss, x), rtol=1e-4, atol=1e-6)


def test_a_backward_function_that_is_written_wrongly_is_named():
    def slip(self, emitter, write=WithGradient.to_keras):
        region = dataclasses.replace(self.backward, results=self.backward.parameters)
        write(WithGradient(region), emitter)

    model = nn.Sequential(nn.Linear(4, 3), Net(lambda m, x: Reverse.apply(x, 1)), nn.Linear(3, 2))
    with mock.patch.object(WithGradient, "to_keras", slip):
        assert differences(convert(model, input_shape="4")) == {("custom_gradient", "1")}


def test_a_gradient_that_follows_a_count_of_calls_is_named():
    def warming_up(m, x):
        m.steps += m.training
        return Reverse.apply(x, min(1, 0.1 + m.steps / 100))

    model = nn.Sequential(nn.Linear(4, 3), Net(warming_up, steps=0))
    assert differences(convert(model, input_shape="4")) == {("custom_gradient", "1")}
