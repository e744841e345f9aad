"""What a port cannot have does not vanish: state, changed weights, and random branches."""

import copy
import random
import types

import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from torch import nn

import ports
from ports.frameworks.torch.steady import steady
from tests.conversion.test_backward import assert_trains_alike, both_versions, differences
from tests.conversion.to_keras.porting import Net, assert_agrees
from tests.conversion.to_torch.porting import convert, noise

GENERATOR = np.random.default_rng(0)


def around(forward, **parts):
    """`forward` as the module named "1", between two layers."""
    torch.manual_seed(0)
    inner = Net(forward, fc=nn.Linear(4, 4), **parts)
    return nn.Sequential(nn.Linear(4, 4), inner, nn.Linear(4, 2)).eval()


def messages(ported):
    return " ".join(finding.message for finding in ported.report.findings)


DRAWS = {
    "torch": lambda m: torch.rand([]),
    "python": lambda m: random.random(),
    "numpy": lambda m: np.random.uniform(),
    "global_generator": lambda m: GENERATOR.random(),
    "own_generator": lambda m: m.generator.random(),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_rare_random_branch_is_named(draw):
    model = around(
        lambda m, x: x if m.training and draw(m) < 1e-6 else x + m.fc(x), generator=random.Random(0)
    )
    assert differences(convert(model, input_shape="4")) == {("training_branch", "1")}


def hidden(m, x):
    m.memory = m.fc(x) + (0 if m.memory is None else m.memory.mean())
    return m.memory


def warming_up(m, x):
    m.calls += 1
    return m.fc(x) * (2 if m.calls > 5000 else 1)


def periodic(m, x):
    m.box.calls += 1
    return x if m.box.calls % 100 == 0 else m.fc(x)


def averaging(m, x):
    m.box.average.mul_(0.999).add_(0.001 * x.detach().mean(0))
    return m.fc(x - m.box.average)


def initialised_by_data(m, x):
    if m.memory is None:
        m.memory = x.detach().mean(0)
    return m.fc(x - m.memory)


def clamping_afterwards(m, x):
    y = m.fc(x)
    m.fc.weight.data.clamp_(-0.1, 0.1)
    return y


def record_keeping(m, x):
    m.box.peak = torch.maximum(m.box.peak, x.detach().abs().max())
    return m.fc(x / m.box.peak)


def delaying(m, x):
    m.box.line = [*m.box.line[1:], x.detach().mean(0)]
    return m.fc(x + m.box.line[0])


STATEFUL = [hidden, warming_up, periodic, averaging, initialised_by_data, clamping_afterwards]
STATEFUL += record_keeping, delaying


def stateful(forward):
    box = types.SimpleNamespace(calls=0, average=torch.zeros(4), peak=torch.tensor(50.0))
    box.line = [torch.zeros(4)] * 9
    return around(forward, memory=None, calls=0, box=box, average=torch.zeros(4))


@pytest.mark.parametrize("forward", STATEFUL)
def test_state_outside_buffers_is_refused(forward):
    model = stateful(forward)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ports.PortsError, match=r"^1(\.fc)? changes \w+ when it is called"):
        convert(model, input_shape="4")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_state_on_the_class_is_refused_though_eval_resets_it():
    class Counting(nn.Linear):
        calls = 0

        def train(self, mode=True):
            Counting.calls = 0
            return super().train(mode)

        def forward(self, x):
            Counting.calls += 1
            return super().forward(x) * min(Counting.calls, 9)

    with pytest.raises(ports.PortsError, match="Counting changes calls"):
        convert(Counting(4, 2), input_shape="4")


def caching_weights(m, x):
    if m.memory is None:
        m.memory = m.fc.weight.detach().clone()
    return m.fc(x) + F.linear(x, m.memory)


def counting_steps(m, x):
    m.calls += m.training
    return m.fc(x) * (2 if m.calls > 5000 else 1)


def averaging_in_training(m, x):
    if m.training:
        m.average = 0.9 * m.average + 0.1 * x.detach().mean(0)
    return m.fc(x - m.average)


@pytest.mark.parametrize("forward", [caching_weights, counting_steps, averaging_in_training])
def test_state_in_training_is_named(forward):
    ported = convert(stateful(forward), input_shape="4")
    assert differences(ported) == {("training_branch", "1")}
    assert "acts on later calls" in messages(ported)


def clamping(m, x):
    m.fc.weight.data.clamp_(-0.1, 0.1)
    return m.fc(x)


def renorming_idly(m, x):
    m.fc.weight.data = torch.renorm(m.fc.weight.data, 2, 0, 100)
    return m.fc(x)


def decaying_in_training(m, x):
    if m.training:
        m.fc.weight.data.mul_(0.9)
    return m.fc(x)


@pytest.mark.parametrize("forward", [clamping, renorming_idly, decaying_in_training])
def test_weights_that_the_forward_pass_changes_are_named_and_the_callers_stay(forward):
    model = around(forward)
    before = copy.deepcopy(model.state_dict())
    ported = convert(model, input_shape="4")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert "changes its weight" in messages(ported)
    assert_agrees(model, ported, noise(3, 4))


def test_caches_and_records_are_harmless():
    def forward(m, x):
        m.calls += 1
        if "table" not in m.cache:
            m.cache["table"] = torch.arange(4.0)
        m.last = m.fc(x + m.cache["table"])
        m.history.append(m.last)
        return m.last

    model = around(forward, calls=0, cache={}, history=[])
    model(torch.ones(2, 4))
    model[1].cache.clear()
    assert_trains_alike(convert(model, input_shape="4"))
    assert (model[1].calls, len(model[1].history), model[1].cache) == (1, 1, {})


def keras_model(k, call):
    class Own(k.layers.Layer):
        def build(self, shape):
            self.kernel = self.add_weight(name="kernel", shape=(4, 4))
            self.total = self.add_weight(
                name="total", shape=(), initializer="zeros", trainable=False
            )
            self.calls, self.last = 0, None

        def call(self, x, training=False):
            return call(self, x, training) @ self.kernel

    model = k.Sequential([k.Input((4,)), k.layers.Dense(4), Own(name="own")])
    model.layers[-1].calls, model.layers[-1].last = 0, None
    return model


def keras_counting(layer, x, training):
    layer.calls += 1
    return 2 * x if layer.calls > 1000 else x


def keras_summing(layer, x, training):
    layer.total.assign_add(tf.reduce_mean(x))
    layer.calls += 1
    return x + layer.total * min(layer.calls, 9)


@both_versions
@pytest.mark.parametrize("call", [keras_counting, keras_summing])
def test_a_keras_layers_state_in_attributes_is_refused(k, call):
    model = keras_model(k, call)
    with pytest.raises(ports.PortsError, match="own changes calls"):
        convert(model)
    assert (model.layers[-1].calls, model.layers[-1].total.numpy()) == (0, 0)


def keras_skipping(layer, x, training):
    return 0 * x if training and random.random() < 1e-6 else x


def keras_counting_steps(layer, x, training):
    layer.calls += bool(training)
    return 2 * x if layer.calls > 1000 else x


def keras_clipping(layer, x, training):
    if training:
        layer.kernel.assign(tf.clip_by_value(layer.kernel, -9, 9))
    return x


@both_versions
@pytest.mark.parametrize("call", [keras_skipping, keras_counting_steps, keras_clipping])
def test_a_keras_layers_effects_in_training_are_named(k, call):
    assert differences(convert(keras_model(k, call))) == {("training_branch", "own")}


@both_versions
def test_a_keras_layers_records_are_harmless_and_undone(k):
    def recording(layer, x, training):
        layer.calls, layer.last = layer.calls + 1, x
        return x

    model = keras_model(k, recording)
    own = model.layers[-1]
    assert_trains_alike(convert(model))
    assert (own.calls, own.last) == (0, None)


@both_versions
def test_a_keras_models_own_layers_may_drop_values(k):
    class Block(k.layers.Layer):
        def __init__(self):
            super().__init__()
            self.parts = [k.layers.BatchNormalization(), k.layers.Dropout(0.3)]

        @tf.function
        def call(self, x, training=False):
            return self.parts[1](self.parts[0](x, training=training), training=training)

    model, x = k.Sequential([k.Input((4,)), k.layers.Dense(4), Block()]), noise(50, 4)
    assert_trains_alike(convert(model))
    assert np.any(model(x, training=True) == 0)


def test_steady_silences_chance_and_nothing_else():
    doubling = Net(lambda m, x: 2 * x if m.training else x)
    noisy = Net(lambda m, x: x + torch.randn_like(x) if m.training else x)
    dropping = Net(lambda m, x: torch.dropout(F.dropout(x, 0.5, m.training), 0.5, m.training))
    model, x = nn.Sequential(doubling, noisy, dropping).eval(), torch.ones(3, 4)
    with steady(model):
        torch.testing.assert_close(model(x), 2 * x)
    assert not any(module.training for module in model.modules())
