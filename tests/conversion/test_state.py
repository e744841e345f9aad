"""State that lasts between calls is ported where it keeps its shape, and else refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from torch import nn

import ports
from parity.pairs import assert_close
from ports import tolerances
from ports.frameworks.keras import classes
from ports.ops import state
from tests.conversion.to_keras.porting import Net
from tests.conversion.to_torch.porting import convert, noise, randomize


def run(model, x):
    if isinstance(model, nn.Module):
        with torch.no_grad():
            return model(torch.tensor(x)).numpy()
    return np.array(model(x))


def assert_follows(model, port, shape):
    """Which also shows that the conversion left the source with the state that it had."""
    for seed in range(5):
        x = noise(*shape, seed=seed)
        assert_close(run(port, x), run(model, x), tolerances.OUTPUTS, f"call {seed}")


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(3, 3, 3)
        self.register_buffer("cache", torch.zeros(5, 3, 2))

    def forward(self, x):
        padded = torch.cat([self.cache, x], 2)
        self.cache = padded[:, :, -2:].detach()
        return x + self.conv(padded).tanh()

    def reset_state(self):
        self.cache.fill_(0.5)


def test_buffers_go_to_keras_in_a_loop_of_classes_and_reset_as_the_source_does():
    def forward(net, x):
        for block in net.blocks:
            x = block(x)
        return x

    model = Net(forward, blocks=nn.ModuleList(Causal() for _ in range(3))).eval()
    run(model, noise(5, 3, 4))
    ported = convert(model, input_shape="3,4")
    assert ported.report.state == [f"blocks.{index}.cache" for index in range(3)]
    assert ported.code.count("self.cache.assign(padded") == 1
    assert_follows(model, ported.model, (5, 3, 4))
    for block in model.blocks:
        block.reset_state()
    ported.model.reset_state()
    assert_follows(model, ported.model, (5, 3, 4))
    with pytest.raises(ValueError, match=r"shape\[0\] == 5"):
        run(ported.model, noise(1, 3, 4))


def delaying(net, x):
    """The old value is needed after the new one is stored, and shows only many calls later."""
    old, net.line = net.line[0], torch.cat([net.line[1:], x.mean(0, keepdim=True).detach()])
    previous, net.previous = net.previous, x.mean(0).detach()
    net.peak.data = torch.maximum(net.peak, x.detach().abs().max())
    return (net.fc(x) + old + previous) / net.peak


def delay():
    buffers = {"line": torch.zeros(7, 4), "previous": torch.zeros(4), "peak": torch.tensor(1.0)}
    return Net(delaying, fc=nn.Linear(4, 4), **buffers).eval()


def test_state_without_rows_leaves_the_batch_open():
    ported = convert(model := delay(), input_shape="4")
    assert any("a reset of line, previous" in line for line in ported.report.not_compared)
    for batch in (1, 6):
        assert_follows(model, ported.model, (batch, 4))


def test_state_that_changes_only_after_many_calls_is_found():
    def forward(net, x):
        y = x + net.mean
        net.calls += 1
        net.mean.data.copy_(torch.where(net.calls == 8, x.mean(0).detach(), net.mean))
        return y

    model = Net(forward, calls=torch.tensor(0), mean=torch.zeros(4))
    ported = convert(model, input_shape="4")
    for _ in range(2):
        assert_follows(model, ported.model, (3, 4))


def test_two_buffers_that_begin_as_one_tensor_part():
    def forward(net, x):
        net.total = net.total + x.detach().mean(0)
        return x * net.scale + net.total

    ones = torch.ones(4)
    model = Net(forward, scale=ones, total=ones)
    assert_follows(model, convert(model, input_shape="4").model, (3, 4))


def test_a_wrong_write_is_caught_before_it_reaches_an_output(monkeypatch):
    def halving(op, emitter, write=state.WriteState.to_keras):
        emitter.get = lambda value, get=emitter.get: get(value) / 2
        write(op, emitter)

    monkeypatch.setattr(state.WriteState, "to_keras", halving)
    with pytest.raises(ports.MismatchError, match="The state line differs in call 1"):
        convert(delay(), input_shape="4")


def test_a_wrong_reset_is_caught(monkeypatch):
    resetting = classes._resetting
    monkeypatch.setattr(classes, "_resetting", lambda tensor, start: resetting(tensor, None))
    with pytest.raises(ports.MismatchError, match="differs after a reset"):
        convert(Causal().eval(), input_shape="3,4")


@pytest.mark.parametrize(("k", "kind"), [(keras, "LSTM"), (tf_keras, "GRU")])
def test_a_stateful_recurrent_layer_goes_to_torch(k, kind, tmp_path):
    layer = getattr(k.layers, kind)(3, stateful=True)
    model = randomize(k.Sequential([k.Input((2, 4), batch_size=3), layer]))
    model.compile("sgd", "mse")
    run(model, noise(3, 2, 4))
    ported = convert(model)
    assert "between calls" in ported.report.findings[-1].message
    assert ported.report.training.missing == ["training step"]
    with pytest.raises(ports.PortsError, match="depend on earlier calls"):
        ports.export_onnx(model, tmp_path / "model.onnx")
    with pytest.raises(ports.PortsError, match="depend on earlier calls"):
        ports.compare(model, ported.model)
    assert_follows(model, ported.model, (3, 2, 4))
    layer.reset_states()
    ported.model.reset_state()
    assert_follows(model, ported.model, (3, 2, 4))


def test_an_assigned_weight_goes_to_torch_and_passes_no_gradient():
    class Summing(keras.layers.Layer):
        def build(self, shape):
            self.total = self.add_weight(shape=(4,), initializer="ones", trainable=False)

        def call(self, x):
            before = x - self.total
            self.total.assign_add(tf.reduce_mean(x, 0))
            return before * self.total

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), Summing()])
    ported = convert(model)
    assert not ported.report.findings
    assert_follows(model, ported.model, (5, 4))
    ported.model.reset_state()
    assert all((buffer == 1).all() for buffer in ported.model.buffers())


def growing(net, x):
    net.a = torch.cat([net.a, x.detach().mean(0)])
    return x + net.a.mean()


def sharing(net, x):
    y = x + net.a.add_(x.detach().mean(0)) + net.b
    net.b = net.a
    return y


@pytest.mark.parametrize(
    ("forward", "why"), [(growing, "changes a when"), (sharing, "share memory")]
)
def test_state_that_cannot_be_followed_is_refused(forward, why):
    with pytest.raises(ports.PortsError, match=why):
        convert(Net(forward, a=torch.zeros(4), b=torch.zeros(4)), input_shape="4")


def test_a_record_is_left_out_and_gradients_into_earlier_calls_are_named():
    def forward(net, x):
        net.last, net.total = x.detach(), net.total + net.fc(x).mean(0)
        return x + net.total

    model = Net(forward, fc=nn.Linear(4, 4), last=torch.zeros(2, 4), total=torch.zeros(4))
    ported = convert(model, input_shape="4")
    assert ported.report.state == ["total"]
    assert ["not detached" in finding.message for finding in ported.report.findings] == [True]
    assert_follows(model, ported.model, (3, 4))


class TorchPeak(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.tensor(1e9))

    def forward(self, x):
        self.peak.copy_(torch.maximum(self.peak, x.max()))
        return x * (self.peak / 1e9)


class KerasPeak(keras.layers.Layer):
    def build(self, shape):
        self.peak = self.add_weight((), keras.initializers.Constant(1e9), trainable=False)

    def call(self, x):
        self.peak.assign(keras.ops.maximum(self.peak, keras.ops.max(x)))
        return x * (self.peak / 1e9)


def keras_model(layer):
    return keras.Sequential([keras.Input((3,)), layer])


@pytest.mark.parametrize("peak", [TorchPeak, lambda: keras_model(KerasPeak())])
@pytest.mark.parametrize("plain", [nn.Identity, lambda: keras_model(keras.layers.Identity())])
def test_state_that_no_trial_input_moves_is_not_equal_to_none(peak, plain):
    for models in ((peak(), plain()), (plain(), peak())):
        with pytest.raises(ports.PortsError, match="earlier calls"):
            ports.compare(*models, input_shape="3")


def test_a_keras_weight_with_a_rare_update_is_ported():
    source = keras_model(KerasPeak())
    port = convert(source).model
    for x in (noise(2, 3) * 1e10, noise(2, 3)):
        assert_close(port(torch.tensor(x)), source(x), tolerances.OUTPUTS)


@pytest.mark.parametrize("acts", [lambda net: net.calls % 50 == 0, lambda net: net.calls == net.at])
def test_a_counter_that_has_run_already_and_acts_at_one_count_is_refused(acts):
    def forward(net, x):
        net.calls += 1
        return 2 * x if acts(net) else x

    model = Net(forward)
    model.calls, model.at = 3, 777
    with pytest.raises(ports.PortsError, match="changes calls"):
        convert(model, input_shape="3")


def test_state_in_float64_is_reported():
    def forward(net, x):
        net.phase += 0.1
        return x * net.phase.sin().float()

    model = Net(forward)
    model.register_buffer("phase", torch.zeros((), dtype=torch.float64))
    assert "phase is float64" in " ".join(convert(model, input_shape="3").report.not_compared)
