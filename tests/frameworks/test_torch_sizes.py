"""What a PyTorch model does with an open size is followed, checked by the port, or refused."""

import logging
import math

import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from torch import nn

import ports
from ports.frameworks.torch.run import Source
from ports.sources.given import Given
from ports.sources.reading import signature_of
from tests.conversion.to_keras.porting import Net, assert_agrees, randomize
from tests.conversion.to_torch.porting import convert, noise


def net(function):
    return randomize(Net(lambda net, x: function(net.fc(x)), fc=nn.Linear(4, 4)))


def signature(function, shape="?,4"):
    given = Given(shape, None)
    return signature_of(Source(net(function), given.specs), given)


def only_checks(x):
    assert len(x) > 0 and int(x.shape[1]) <= 5000, "%d is too long" % x.size(1)  # noqa: UP031
    if (torch.arange(x.size(1)) > 6000).any():
        raise IndexError
    if x.size(1) > 300:
        logging.debug("a long input: %s", x.shape)
    if x.size(0) > 9000:
        raise ValueError(f"{x.shape} is too many")
    return x.view(len(x), -1)


def followed(x):
    head, n = x[:, :4], x.size(1)
    return [
        only_checks(x),
        head.sum(1) / head.size(1),
        x.sum(1) / float(n) * math.ceil(n / 1024),
        x[:, : int(n * 0.5) + 1].reshape(int(x.size(0)), -1),
        x.reshape(-1, int(np.prod(x.shape[1:]))),
        x.mean(1) * (torch.arange(n) > 1000).any(),
        x.roll(n // 2, 1),
        torch.cat([x, -x]).chunk(2)[1],
    ]


def test_asserts_and_arithmetic_on_sizes_need_no_check():
    model = net(followed)
    ported = convert(model, input_shape="?,4")
    assert "CheckSizes" not in ported.code
    for batch, length in ((1, 1), (40, 3), (2, 1500)):
        assert_agrees(model, ported, noise(batch, length, 4))
    assert not {"len", "int", "float"} & globals().keys()


def both_large(x):
    long, many = x.size(1) > 100, len(x) > 10
    return 2 * x if long and many else x


def after_strides(x):
    y = F.avg_pool1d(F.max_pool1d(x.mT, 3, 2), 2, ceil_mode=True)
    return y if y.shape[-1] <= 50 else -y


@pytest.mark.parametrize(
    ("function", "inside", "outside"),
    [
        (lambda x: x[:, : min(x.size(1), 512)], (2, 512), (2, 513)),
        (lambda x: 2 * x if len(x) > 32 else x, (32, 3), (33, 3)),
        (lambda x: x - 1 if x.size(1) > 1 else x, (2, 2), (2, 1)),
        (lambda x: x if x.size(1) % 2 else -x, (2, 701), (2, 700)),
        (lambda x: x if x.size(1) != 7 else -x, (2, 8), (2, 7)),
        (lambda x: x if x.numel() < 4e4 else -x, (99, 101), (100, 100)),
        (lambda x: -x if isinstance(n := x.size(1), int) and n > 99 else x, (2, 99), (2, 100)),
        (lambda x: torch.cat([part.cumsum(0) for part in x.split(16)]), (16, 3), (17, 3)),
        (lambda x: sum(x[:, :4].unbind(1)), (2, 4), (2, 3)),
        (lambda x: x * len(range(x.size(1) // 1000)), (2, 999), (2, 1000)),
        (lambda x: x.squeeze(1), (2, 2), (2, 1)),
        (lambda x: x.squeeze(), (1, 5), (2, 1)),
        (both_large, (11, 100), (11, 101)),
        (after_strides, (2, 202), (2, 203)),
    ],
)
def test_a_branch_on_a_size_becomes_a_condition(function, inside, outside):
    found = signature(function)
    assert not found.unfollowed
    assert found.admits([(*inside, 4)]) and not found.admits([(*outside, 4)])


def test_thresholds_come_from_branches_asserts_and_slices():
    found = signature(lambda x: only_checks(x[:, :128] if len(x) < 64 else x)[:, :1])
    assert {63, 128, 9000} <= found.thresholds


def test_the_port_raises_however_it_is_called():
    def run(net, x, y):
        x = x * math.log(x.size(1)) if x.size(1) > 20 else x  # a side that has no port
        return sum(net.fc(x)[:, :3].unbind(1)) + y.chunk(2, 1)[1].mean(1)

    model = randomize(Net(run, fc=nn.Linear(4, 4)))
    ported = convert(model, input_shape=["?,4", "?,4"])
    ported.assert_lints()
    assert_agrees(model, ported, noise(5, 20, 4), noise(5, 9, 4))
    words = r"needs x.shape\[1\] <= 20.*test_torch_sizes.py:\d+"
    long = noise(2, 21, 4)
    with pytest.raises(ValueError, match=words):
        ported.model([long, long])

    def batches(x):
        unknown = tf.TensorSpec((None, None, 4))
        specs = (unknown, unknown), tf.TensorSpec((None, 4))
        return tf.data.Dataset.from_generator(lambda: [((x, x), x[:, 0])], output_signature=specs)

    ported.model.compile("sgd", "mse")
    assert ported.model.predict(batches(long[:, :20]), verbose=0).shape == (2, 4)
    ported.model.fit(batches(long[:, :20]), verbose=0)  # the first call builds, on known sizes
    for method in (ported.model.predict, ported.model.fit):
        with pytest.raises(tf.errors.InvalidArgumentError, match=words):
            method(batches(long), verbose=0)


def in_frames_if_it_can(x):
    try:
        return x.view(len(x), -1, 160 * 4)
    except RuntimeError:
        return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * max(1.0, math.log(x.size(1), 1024)),
        lambda x: x * np.sqrt(x.size(1)),
        lambda x: x[:, list(range(x.size(1)))],
        lambda x: x.unbind(1)[0],
        lambda x: -x if x.size(1) in {100, 200} else x,
        lambda x: -x if torch.tensor(x.size(1)) > 1000 else x,
        lambda x: x * torch.from_numpy(np.arange(x.size(1)) > 1000).any(),
        lambda x: x * min(x.stride(0), 4),
        in_frames_if_it_can,
    ],
)
def test_what_holds_for_one_size_only_is_refused_with_its_line(function):
    with pytest.raises(ports.PortsError, match=r"test_torch_sizes.py:\d+ .* open axis"):
        convert(net(function), input_shape="?,4")


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x: 2 * x if net.training and len(x) > 32 else x + 0,
        lambda net, x: 2 * x if x.size(0) > 1 or not net.training else x + 0,
        lambda net, x: 2 * x if net.training and math.log2(x.size(0)) > 5 else x + 0,
    ],
)
def test_a_branch_that_only_training_takes_is_named(forward):
    (finding,) = convert(Net(forward), input_shape="4").report.findings
    assert finding.cause == "training_branch" and "test_torch_sizes.py" in finding.message


@pytest.mark.parametrize(
    ("function", "least"),
    [(lambda x: F.avg_pool1d(x.mT, 20000, 8000), 20000), (lambda x: x.view(len(x), -1, 52), 13)],
)
def test_a_size_that_works_is_found(function, least):
    ((shape,),) = signature(function).examples
    assert shape[1] >= least
