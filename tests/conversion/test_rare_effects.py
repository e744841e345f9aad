"""What a source does only on rare inputs, or between two draws, is refused or reported."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

import ports
from ports.report.causes import Cause
from tests.conversion.to_keras.porting import Net
from tests.conversion.to_torch.porting import VERSIONS, convert, noise

STEPS = 0


class GrowingTable(nn.Module):
    def __init__(self, stretches):
        super().__init__()
        self.linear, self.stretches = nn.Linear(4, 4), stretches
        self.make(32)

    def make(self, length):
        self.length = length
        places = torch.arange(length)[:, None] * torch.ones(4)
        self.table = torch.sin(places * 32 / length if self.stretches else places)

    def forward(self, x):
        if x.shape[1] > self.length:
            self.make(x.shape[1])
        return self.linear(x) + self.table[: x.shape[1]]


class Peak(nn.Module):
    peak = 10.0

    def forward(self, x):
        if (top := x.abs().max().item()) > self.peak:
            self.peak = top
        return x / self.peak


class ShrinksBack(GrowingTable):
    """As dynamic rotary positions do, so that only a longer input leaves a mark on a long one."""

    def forward(self, x):
        if x.shape[1] <= 32 < self.length:
            self.make(32)
        return super().forward(x)


@pytest.mark.parametrize(
    ("model", "shape"), [(GrowingTable(True), "?,4"), (ShrinksBack(True), "?,4"), (Peak(), "4")]
)
def test_state_on_one_side_of_a_branch_is_refused(model, shape):
    with pytest.raises(ports.PortsError, match="depend on earlier calls"):
        convert(model, input_shape=shape)


def test_a_cache_that_only_grows_is_no_state():
    model = GrowingTable(False)
    port = convert(model, input_shape="?,4").model
    for length in (7, 67, 40):
        x = noise(2, length, 4)
        np.testing.assert_allclose(port(x), model(torch.tensor(x)).detach(), atol=1e-5)


def test_a_keras_layer_that_keeps_a_size_gets_no_port():
    class Longest(keras.Layer):
        def __init__(self):
            super().__init__()
            self.longest, self.scale = 32, 1.0

        def call(self, x):
            length = x.shape[1]
            if length is not None and length > self.longest:
                self.longest, self.scale = length, 2.0
            return x / self.scale

    with pytest.raises(ports.PortsError):
        convert(keras.Sequential([keras.Input((None, 4)), Longest()]))


@pytest.mark.parametrize("k", VERSIONS.values(), ids=VERSIONS)
@pytest.mark.parametrize(("seeds", "causes"), [((1, 1), [Cause.DROPOUT]), ((1, 2), [])])
def test_layers_with_one_seed_are_reported(k, seeds, causes):
    model = k.Sequential([k.Input((4,)), *(k.layers.Dropout(0.5, seed=seed) for seed in seeds)])
    assert [finding.cause for finding in convert(model).report.findings] == causes


def test_a_generator_that_is_set_back():
    def repeats_a_draw(net, x):
        with torch.random.fork_rng():
            first = torch.randn_like(x)
        return x + first - torch.randn_like(x)

    def repeats_a_mask(net, x):
        state = torch.get_rng_state()
        first = F.dropout(x, 0.5, net.training)
        torch.set_rng_state(state)
        return x + first - F.dropout(x, 0.5, net.training)

    with pytest.raises(ports.PortsError, match="sets the random generator back"):
        convert(Net(repeats_a_draw), input_shape="4")
    findings = convert(Net(repeats_a_mask), input_shape="4").report.findings
    assert Cause.TRAINING_BRANCH in [finding.cause for finding in findings]


def test_a_global_counter_is_reported():
    class WarmsUp(nn.Linear):
        def forward(self, x):
            global STEPS
            STEPS += self.training
            return super().forward(x) * (1.0 if STEPS > 200 else 0.1)

    (finding,) = convert(WarmsUp(4, 3), input_shape="4").report.findings
    assert "STEPS" in finding.message


class Clips(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2 if gradient.norm() > 1e9 else gradient


class Counts(Clips):
    calls = 0

    @staticmethod
    def backward(ctx, gradient):
        Counts.calls += 1
        return gradient * (1 if Counts.calls < 10_000 else -1)


def clamps(net, x):
    y = net.linear(x)
    with torch.no_grad():
        y.clamp_(-1e9, 1e9)
    return y


def hooked():
    linear = nn.Linear(4, 4)
    linear.register_full_backward_hook(lambda module, inputs, outputs: None)
    return nn.Sequential(nn.Linear(4, 4), linear)


@pytest.mark.parametrize(
    "model",
    [
        Net(clamps, linear=nn.Linear(4, 4)),
        Net(lambda net, x: Clips.apply(net.linear(x)), linear=nn.Linear(4, 4)),
        Net(lambda net, x: Counts.apply(net.linear(x)), linear=nn.Linear(4, 4)),
        hooked(),
    ],
)
def test_gradient_code_that_no_check_sets_off_is_named(model):
    report = convert(model, input_shape="4").report
    assert any("which is not ported" in line for line in report.not_compared)


def test_a_change_through_data_is_refused():
    def clamps_its_data(net, x):
        y = x.tan()
        y.data.clamp_(-1e9, 1e9)
        return y

    with pytest.raises(ports.PortsError, match="changed in place"):
        convert(Net(clamps_its_data), input_shape="4")


def test_padding_of_nan_stays_out_of_a_packed_sequences_gradients():
    def packed(net, x, lengths):
        return net.gru(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))[1][0]

    x, lengths = noise(3, 5, 4), np.array([5, 2, 3])
    port = convert(Net(packed, gru=nn.GRU(4, 3)), example=[x, lengths]).model
    x[1, 2:] = np.nan
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(port([x, lengths]))
    assert all(np.isfinite(each).all() for each in tape.gradient(loss, port.trainable_weights))
