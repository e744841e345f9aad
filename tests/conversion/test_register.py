"""A refusal prints a skeleton of `ports.register`, and with that filled in the model converts."""

import textwrap

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn

import ports
from tests.conversion.test_backward import assert_trains_alike, differences
from tests.conversion.to_keras import porting as to_keras
from tests.conversion.to_keras.porting import Net
from tests.conversion.to_torch.porting import assert_agrees, convert, noise, randomize


def follow_advice(model, folder, *bodies, **options):
    """The refusal, and the port that comes of putting these lines into its skeleton."""
    with pytest.raises(ports.PortsError) as refusal:
        convert(model, **options)
    message = str(refusal.value)
    skeleton = message.partition("--custom-objects:\n")[2].splitlines()
    code = textwrap.dedent("\n".join(line for line in skeleton if not line[:1].strip()))
    for body in bodies:
        assert "raise NotImplementedError" in code
        code = code.replace("raise NotImplementedError", body, 1)
    (folder / "custom.py").write_text(code)
    return message, convert(model, custom_objects=folder / "custom.py", **options)


def numpy_cube(x):
    return tf.ensure_shape(tf.numpy_function(lambda array: array**3, [x], x.dtype), x.shape)


class Gate(keras.layers.Layer):
    def __init__(self, strength, **options):
        super().__init__(**options)
        self.strength = strength

    def build(self, shape):
        self.scale = self.add_weight(shape[-1:])

    def call(self, features, context):
        gate = numpy_cube(context) + numpy_cube(2 * context)
        return features * self.scale + self.strength * tf.stop_gradient(gate)


def test_keras_layers_and_a_lambda_are_ported_from_their_skeletons(tmp_path):
    x = keras.Input((None, 3))
    y = Gate(0.25, name="second")(Gate(0.5, name="first")(x, x), x)
    cube = keras.layers.Lambda(lambda x: tf.stop_gradient(numpy_cube(x)), name="lambda")
    model = randomize(keras.Model(x, y + cube(x)))
    gate = "return features * self.scale + self.strength * 9 * context.detach() ** 3"
    bodies = gate, "return inputs.detach() ** 3"
    message, ported = follow_advice(model, tmp_path, *bodies)
    assert message.count("first (Gate") == 1
    assert "at `return tf.ensure_shape(tf.numpy_function(" in message
    assert "features (batch, ?, 3), context (batch, ?, 3) -> (batch, ?, 3)" in message
    assert_agrees(model, ported, noise(4, 9, 3))
    assert not differences(ported)


class InNumPy(keras.layers.Layer):
    def call(self, x):
        return tf.constant(np.tanh(x.numpy())[:, :2])

    def compute_output_shape(self, shape):
        return shape[0], 2


def test_a_layer_that_cannot_be_traced_is_ported_from_its_skeleton(tmp_path):
    model = keras.Sequential([keras.Input((3,)), InNumPy()])
    _, ported = follow_advice(model, tmp_path, "return x.detach().tanh()[:, :2]")
    assert_agrees(model, ported, noise(4, 3))


class Scaled(nn.Module):
    def __init__(self, width, power):
        super().__init__()
        self.power, self.linear = power, nn.Linear(width, width)
        self.register_buffer("shift", torch.linspace(1, 2, width))

    def forward(self, features, gate):
        gate = torch.from_numpy(gate.detach().numpy() ** self.power)
        return self.linear(features).tanh() * gate + self.shift


def test_a_module_with_weights_is_ported_from_its_skeleton(tmp_path):
    parts = {"scaled": Scaled(3, 2), "head": nn.Linear(3, 2)}
    model = Net(lambda m, x: m.head(m.scaled(x, gate=x + 1)).tanh(), **parts)
    body = (
        "return ops.tanh(features @ ops.transpose(self.linear_weight) + self.linear_bias)"
        " * ops.stop_gradient(gate) ** self.power + self.shift"
    )
    message, ported = follow_advice(to_keras.randomize(model), tmp_path, body, input_shape="?,3")
    assert "def call(self, features, gate):" in message
    to_keras.assert_agrees(model, ported, noise(4, 9, 3))
    assert not differences(ported)


def shifted(x, by, *, twice=False):
    return torch.from_numpy(x.detach().numpy() + by * (1 + twice))


def shifted_port(x, by, *, twice=False):
    return keras.ops.stop_gradient(x) + by * (1 + twice)


def sinc_port(x):
    return keras.ops.sinc(x)


def cube_port(x):
    return x.detach() ** 3


@pytest.fixture
def no_registrations():
    with ports.frameworks.host.borrowed():
        yield


@pytest.mark.usefixtures("no_registrations")
def test_functions_get_ports_that_are_called_as_they_were():
    ports.register(shifted)(shifted_port)
    ports.register(torch.special.sinc)(sinc_port)
    ports.register(numpy_cube)(cube_port)

    def forward(m, x):
        return m.fc(shifted(x, 0.5, twice=True) * torch.special.sinc(x))

    module = Net(forward, fc=nn.Linear(3, 2))
    ported = convert(module, input_shape="3")
    assert ", 0.5, twice=True)" in ported.code
    to_keras.assert_agrees(module, ported, noise(4, 3))

    layer = keras.layers.Lambda(lambda x: x + tf.stop_gradient(numpy_cube(x)))
    model = keras.Sequential([keras.Input((3,)), layer])
    assert_agrees(model, convert(model), noise(4, 3))


class Jitter(keras.layers.Layer):
    def call(self, x, training=False):
        x = x + 0.5 * tf.random.normal(tf.shape(x))
        return x * tf.random.uniform(tf.shape(x)) if training else x


class JitterPort(nn.Module):
    def forward(self, x):
        x = x + 0.5 * torch.randn_like(x)
        return x * torch.rand_like(x) if self.training else x


def as_in_inference(x):
    return x + 0.5 * torch.randn_like(x)


def from_another_distribution(x):
    return x + 0.5 * torch.rand_like(x)


@pytest.mark.usefixtures("no_registrations")
def test_the_draws_of_a_port_are_checked():
    model = keras.Sequential([keras.Input((3,)), Jitter(name="jitter")])
    ports.register(Jitter)(JitterPort)
    assert_trains_alike(convert(model))
    ports.register(Jitter)(as_in_inference)
    assert "training_branch" in dict(differences(convert(model)))
    ports.register(Jitter)(from_another_distribution)
    with pytest.raises(ports.MismatchError):
        convert(model)


@pytest.mark.usefixtures("no_registrations")
def test_draws_that_cannot_be_replayed_are_refused():
    ports.register(torch.poisson)(sinc_port)
    with pytest.raises(ports.PortsError, match="cannot be replayed"):
        convert(Net(lambda m, x: torch.poisson(9 * x.exp())), input_shape="8")
