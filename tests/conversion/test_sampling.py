"""Models that draw random numbers in their own code, in both directions."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from keras import layers, ops
from torch import nn

import ports
from ports.frameworks.keras import replay as keras_replay
from ports.frameworks.replay import Replay
from ports.frameworks.torch import replay as torch_replay
from ports.ops import sampling
from tests.conversion.to_keras.porting import Net
from tests.conversion.to_torch.porting import convert, noise

ROWS = 4000
COPIES = np.repeat(noise(1, 3), ROWS, axis=0)


def assert_same_distribution(ours, theirs):
    """By Kolmogorov and Smirnov, for each column. Chance passes the limit once in a million."""
    ours, theirs = (np.sort(np.reshape(np.asarray(y), (ROWS, -1)), 0) for y in (ours, theirs))
    assert ours.shape == theirs.shape
    for a, b in zip(ours.T, theirs.T, strict=True):
        points = np.concatenate([a, b]) + 1e-4  # past rounding, where values repeat
        assert np.abs(a.searchsorted(points) - b.searchsorted(points)).max() < 0.061 * ROWS


def torch_samples(net, x):
    h = net.linear(x)
    return (
        h + torch.randn_like(h) * h.exp(),
        torch.normal(h, 0.5) + torch.normal(1.0, 2.0, (h.shape[0], 1)),
        h.clone().uniform_(-1, 2) + h,
        h.clone().exponential_(2.0),
        h.clone().log_normal_(0.5, 0.3),
        h.clone().cauchy_(1.0, 0.5),
        torch.bernoulli(h.sigmoid()) + h.clone().bernoulli_(0.2),
        torch.randint(4, (h.shape[0], 2)) + torch.randint_like(h[:, :2], 2, 5),
        torch.multinomial(h.exp(), 2, replacement=True),
        torch.multinomial(h.exp(), 2),
        torch.distributions.Categorical(logits=h).sample(),
        F.rrelu(-h.abs(), 0.1, 0.9, training=True),
        F.dropout(h, 0.3),
    )


def keras_samples(h, seed):
    shape, random = ops.shape(h), keras.random
    return [
        h + random.normal(shape, seed=seed) * ops.exp(h),
        random.truncated_normal(shape, 1.0, 2.0, seed=seed),
        random.uniform((shape[0], 1), -1.0, 2.0) + h,
        random.randint(shape, 2, 5, seed=seed),
        random.categorical(h, 2, seed=seed),
        random.gamma(shape, 2.5, seed=seed),
        random.beta(shape, 2.0, 0.7, seed=seed),
        random.binomial(shape, 1, ops.sigmoid(h), seed=seed),
        tf.random.normal(shape, 1.0, 0.3),
        tf.nn.dropout(h, 0.3),
    ]


class Drawing(layers.Layer):
    def __init__(self, function):
        super().__init__(name="drawing")
        self.function, self.seed_generator = function, keras.random.SeedGenerator(1)

    def call(self, x, training=False):
        return self.function(self, x, training)


def keras_model(function):
    keras.utils.set_random_seed(0)
    x = keras.Input((3,))
    return keras.Model(x, Drawing(function)(layers.Dense(3)(x)))


def torch_model(function):
    torch.manual_seed(0)
    return Net(function, linear=nn.Linear(3, 3)).eval()


def test_a_keras_port_draws_as_pytorch_does():
    model = torch_model(torch_samples)
    ported = convert(model, input_shape="3")
    assert ported.report.findings == []
    ported.assert_lints()
    keras.utils.set_random_seed(0)
    first, second = (ported.model.predict(COPIES, ROWS, verbose=0) for _ in range(2))
    with torch.no_grad():
        expected = model(torch.tensor(COPIES))
    for ours, again, theirs in zip(first, second, expected, strict=True):
        assert_same_distribution(ours, theirs)
        assert not np.array_equal(ours, again)


def test_a_pytorch_port_draws_as_keras_does():
    model = keras_model(lambda layer, x, training: keras_samples(x, layer.seed_generator))
    ported = convert(model)
    assert ported.report.findings == []
    ported.assert_lints()
    torch.manual_seed(0)
    for ours, theirs in zip(ported(COPIES), model(COPIES), strict=True):
        assert_same_distribution(ours, theirs)


def test_shuffles_are_permutations():
    rows = noise(9, 3)
    model = keras_model(lambda layer, x, training: keras.random.shuffle(x))
    shuffled, plain = convert(model)(rows)[0], np.asarray(model.layers[1](rows))
    assert not np.allclose(shuffled, plain)
    np.testing.assert_allclose(np.sort(shuffled, 0), np.sort(plain, 0), atol=1e-5)
    ported = convert(Net(lambda net, x: x[torch.randperm(x.shape[0])]), input_shape="3")
    assert sorted(np.asarray(ported.model(rows)).tolist()) == sorted(rows.tolist())


class Jitter(nn.Module):
    def __init__(self):
        super().__init__()
        self.strength = nn.Parameter(torch.tensor(0.3))

    def forward(self, x):
        if self.training:
            x = x + self.strength * torch.randn_like(x)
        return x


def test_noise_for_training_goes_to_keras():
    model = nn.Sequential(nn.Linear(3, 3), Jitter(), nn.Dropout(0.2), nn.RReLU()).eval()
    ported = convert(model, input_shape="3")
    assert ported.report.findings == []
    assert ported.report.gradient_error is not None
    with torch.no_grad():
        plain, noisy = (model.train(mode)(torch.tensor(COPIES)) for mode in (False, True))
    np.testing.assert_allclose(ported.model(COPIES), plain, atol=1e-5)
    assert_same_distribution(ported.model(COPIES, training=True), noisy)


def drop_path(layer, x, training):
    if not training:
        return x
    kept = ops.floor(0.7 + keras.random.uniform((ops.shape(x)[0], 1), seed=layer.seed_generator))
    return x / 0.7 * kept


def dropout(layer, x, training):
    return keras.random.dropout(x, 0.3, (None, 1), layer.seed_generator) if training else x


@pytest.mark.parametrize("function", [drop_path, dropout])
def test_noise_for_training_goes_to_pytorch(function):
    model = keras_model(function)
    model.compile("sgd", "mse")
    ported = convert(model)
    assert (ported.report.findings, (ported.folder / "training.py").exists()) == ([], True)
    np.testing.assert_allclose(ported(COPIES)[0], model(COPIES), atol=1e-5)
    ported.model.train()
    (ours,) = ported(COPIES)
    assert_same_distribution(ours, model(COPIES, training=True))
    assert np.array_equal((ours == 0).any(1), (ours == 0).all(1))


FAULTS = {
    "distribution": lambda draw: dataclasses.replace(draw, distribution="uniform"),
    "shared_by_features": lambda draw: dataclasses.replace(draw, shape=(draw.shape[0], 1)),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_wrong_draw_fails_its_verification(monkeypatch, fault):
    write = sampling.Draw.to_torch
    monkeypatch.setattr(sampling.Draw, "to_torch", lambda op, emitter: write(fault(op), emitter))
    with pytest.raises(ports.PortsError, match="Verification failed"):
        convert(keras_model(lambda layer, x, training: x + keras.random.normal(ops.shape(x))))


def test_one_draw_does_not_pass_for_two(monkeypatch):
    monkeypatch.setattr(sampling.Draw, "is_pure", True)  # so that the two are merged

    def twice(layer, x, training):
        shape = ops.shape(x)
        return x + keras.random.normal(shape) + keras.random.normal(shape)

    with pytest.raises(ports.PortsError, match="Verification failed"):
        convert(keras_model(twice))


def reseeding(net, x):
    torch.manual_seed(0)
    return x + torch.randn_like(x)


def test_a_fixed_seed_is_refused():
    with pytest.raises(ports.PortsError, match="a seed or a generator of its own"):
        convert(Net(reseeding), input_shape="3")
    with pytest.raises(ports.PortsError, match="a seed of its own"):
        convert(keras_model(lambda layer, x, _: x + keras.random.normal(ops.shape(x), seed=3)))


def coin(layer, x, training):
    return tf.cond(tf.random.uniform(()) < 0.5, lambda: x, lambda: 2 * x)


def rejection(layer, x, training):
    def redraw(y):
        return [tf.random.uniform(())]

    return x * tf.while_loop(lambda y: y > 0.01, redraw, [tf.constant(1.0)])[0]


@pytest.mark.parametrize("function", [coin, rejection])
def test_control_flow_by_chance_is_refused(function):
    with pytest.raises(ports.PortsError, match=r"drawing .* random number"):
        convert(keras_model(function))


def test_a_random_model_is_neither_compared_nor_exported(tmp_path):
    model = torch_model(lambda net, x: net.linear(x) + torch.randn_like(x))
    other = keras_model(lambda layer, x, training: x + keras.random.normal(ops.shape(x)))
    with pytest.raises(ports.PortsError, match="Both models draw"):
        ports.compare(other, model)
    with pytest.raises(ports.PortsError, match="training cannot be compared"):
        ports.compare(keras_model(drop_path), nn.Linear(3, 3), training=True)
    with pytest.raises(ports.PortsError, match="draws random numbers in inference"):
        ports.export_onnx(model, tmp_path / "model.onnx", input_shape="3")


def test_a_replay_ends_with_its_block():
    def draws():
        return float(torch.randn(())), float(keras.random.normal(()))

    with keras_replay.replaying(Replay()), torch_replay.replaying(Replay()):
        assert len({*draws(), *draws()}) == 1
    assert len({*draws(), *draws()}) == 4
