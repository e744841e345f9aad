"""A PyTorch module's branches on values and on sizes keep both sides, and each is verified."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from torch import nn

import ports
from ports.codegen import regions
from ports.errors import MismatchError
from ports.frameworks.torch import paths
from tests.conversion.to_keras.porting import Net, assert_agrees, randomize
from tests.conversion.to_torch.porting import convert, noise


class Gate(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.loud, self.quiet, self.limit = nn.Linear(5, 5), nn.Linear(5, 5), limit

    def forward(self, x):
        assert x.abs().max() != 1, "our made-up inputs fail this check"
        if x.abs().mean() > self.limit:
            hidden = self.loud(x)
            hidden = hidden.relu() * 3
        else:
            hidden = self.quiet(x).tanh()
        return x + hidden


def test_each_side_is_kept_and_what_follows_is_written_once():
    model = randomize(nn.Sequential(Gate(2.0), Gate(0.7), nn.Linear(5, 2)))
    ported = convert(model, input_shape="5")
    assert ported.code.count("ops.cond(") == ported.code.count("layers.Dense(num_classes") == 1
    assert not ported.report.findings
    for scale in (0.01, 1.2, 10):
        assert_agrees(model, ported, scale * noise(3, 5))
    in_a_graph, x = tf.function(ported.model), 10 * noise(3, 5)
    np.testing.assert_allclose(in_a_graph(x), ported.model(x), rtol=1e-5)
    ported.assert_lints()


def remembered(net, x):
    """Neither answer makes a difference alone."""
    is_large, is_negative = bool(x.abs().mean() > 2), bool(x.mean() < 0)
    y = net.linear(x)
    return y * 2 if is_large and is_negative else y


def test_two_answers_that_matter_only_together():
    model = randomize(Net(remembered, linear=nn.Linear(3, 4)))
    ported = convert(model, input_shape="3")
    for scale in (0.5, -0.5, 9, -9):
        assert_agrees(model, ported, scale * abs(noise(2, 3)))


def clipped(net, x):
    y = net.linear(x)
    size = y.norm().item()
    return y * 3 / max(size, 3.0) + 0.1 * size


def test_a_number_from_a_tensor_is_followed_without_a_gradient():
    model = randomize(Net(clipped, linear=nn.Linear(3, 4)))
    ported = convert(model, input_shape="3")
    assert not ported.report.findings
    for scale in (0.01, 30):
        assert_agrees(model, ported, scale * noise(2, 3))


def test_a_limit_that_differs_in_training_is_reported():
    def step(net, x):
        return net.linear(x) if x.max() > (2.0001 if net.training else 2) else x

    report = convert(Net(step, linear=nn.Linear(3, 3)), input_shape="3").report
    assert [finding.cause for finding in report.findings] == ["training_branch"]


class Padding(nn.Module):
    """It asks the same of a size twice, and the layer between is on neither side."""

    def __init__(self):
        super().__init__()
        self.conv, self.dropout = nn.Conv1d(2, 3, 4, stride=4), nn.Dropout(0.3)

    def forward(self, x):
        rest = x.shape[2] % 4
        if rest:
            x = F.pad(x, (0, 4 - rest))
        y = self.conv(x)
        return self.dropout(y) * 2 if rest else y.tanh()


def truncating(net, x):
    if x.shape[1] > 20:
        x = x[:, -20:]
    batch, length, _ = x.shape
    return net.linear(x).reshape(batch, length, 2, 2) + torch.arange(length)[:, None, None]


def fitting(net, x):
    """One side holds at one length only, and all three end at it."""
    if x.shape[1] > 9:
        x = x[:, :9]
    elif x.shape[1] < 9:
        x = F.pad(x, (0, 0, 9 - x.shape[1], 0))
    return net.linear(x.flatten(1))


@pytest.mark.parametrize(
    ("model", "input_shape", "shapes", "branches"),
    [
        (Padding(), "2,?8", [(2, 2, 12), (1, 2, 7), (3, 2, 1)], 2),
        (Net(truncating, linear=nn.Linear(3, 4)), "?6,3", [(2, 20, 3), (2, 21, 3), (1, 1, 3)], 1),
        (Net(fitting, linear=nn.Linear(27, 2)), "?6,3", [(2, 8, 3), (2, 9, 3), (1, 10, 3)], 3),
    ],
)
def test_a_branch_on_a_size(model, input_shape, shapes, branches):
    ported = convert(randomize(model), input_shape=input_shape)
    assert ported.code.count(" cond_on_size(") == 1 + branches  # with its definition
    spec = tf.TensorSpec(ported.model.input_shape)
    at_any_size = dataclasses.replace(ported, model=tf.function(ported.model, [spec]))
    for shape in shapes:
        assert_agrees(model, ported, noise(*shape))
        assert_agrees(model, at_any_size, noise(*shape))


def test_a_fault_in_one_side_is_caught():
    lowered = regions.lowered

    def faulty(outside, region, orders=None):
        suite, held = lowered(outside, region, orders)
        return suite if orders else dataclasses.replace(suite, result=suite.result * 1.01), held

    with mock.patch.object(regions, "lowered", faulty), pytest.raises(MismatchError):
        convert(randomize(nn.Sequential(Gate(500.0))), input_shape="5")


def picky(net, x):
    return -x if (x - torch.arange(3)).abs().max() < 0.01 else net.linear(x)


def test_a_side_that_no_input_takes_raises_in_the_port():
    model = randomize(Net(picky, linear=nn.Linear(3, 3)))
    ported = convert(model, input_shape="3")
    assert any("the port raises there" in line for line in ported.report.not_compared)
    assert_agrees(model, ported, noise(2, 3))
    for port in (ported.model, tf.function(ported.model)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="not verified"):
            port(np.float32([[0, 1, 2]]))


def halving(net, x):
    while x.abs().max() > 1:
        x = x / 2
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (halving, "over 8 paths"),
        (lambda net, x: x[:, :2] if x.mean() > 0 else x, r"\(None, 2\) on one side"),
        (lambda net, x: x * round(x.sum().item()), "takes a Python value"),
        (lambda net, x: x * int(x.sum()), "takes a Python value"),
    ],
)
def test_what_has_no_exact_port_is_refused_with_its_line(function, reason, monkeypatch):
    monkeypatch.setattr(paths, "MAX_PATHS", 8)
    with pytest.raises(ports.PortsError, match=rf"test_branches.py:\d+: .*{reason}"):
        convert(Net(function), input_shape="3")
