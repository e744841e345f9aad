"""A Keras model's own `train_step` goes on in PyTorch, beside Keras's real `fit`."""

import dataclasses
import random
import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from keras.optimizers import SGD, Adam

import ports
from parity.pairs import assert_close
from ports.ops.training_step import Backward
from tests.conversion.own_steps import DCGAN, VAE, CriticWithPenalty, mlp, spelled_out
from tests.conversion.to_torch.porting import VERSIONS, convert, noise, randomize

X, PROBE = noise(8, 4), noise(20, 4, seed=9)
IMAGES = [1 / (1 + 2 ** noise(5, 6, 6, 1, seed=seed)) for seed in range(2)]


def carried(model, **options):
    ported = convert(model, **options)
    assert ported.report.training.missing == [], ported.report.findings[-1].message
    assert not any("rounding" in line for line in ported.report.not_compared)
    return ported, runpy.run_path(ported.folder / "training.py")


def assert_fits_alike(model, y):
    """Both resume after an epoch of Keras's."""
    model.fit(X, y, batch_size=4, verbose=0)
    ported, training = carried(model)
    before = model(PROBE).numpy()
    model.fit(X, y, batch_size=4, epochs=2, shuffle=False, verbose=0)
    batches = [(torch.tensor(X[at : at + 4]), torch.tensor(y[at : at + 4])) for at in (0, 4)]
    training["fit"](ported.model, batches, epochs=2, verbose=False)
    assert_close(ported(PROBE)[0] - before, model(PROBE).numpy() - before, 1e-3, "the change")
    ported.assert_lints()
    return (ported.folder / "training.py").read_text()


@pytest.mark.parametrize("k", VERSIONS.values(), ids=VERSIONS)
def test_the_stock_step_spelled_out_with_clipping(k):
    model = randomize(spelled_out(k))
    model.compile(k.optimizers.Adam(0.03), "sparse_categorical_crossentropy")
    code = assert_fits_alike(model, np.arange(8) % 3)
    assert "clip_grad_norm_" in code and "penalty(model)" in code


def wasserstein():
    model = CriticWithPenalty()
    model(X)
    randomize(model).compile(Adam(0.02, beta_1=0.5), SGD(0.05))
    return model


def test_a_critic_takes_two_steps_with_a_gradient_penalty():
    assert "create_graph=True" in assert_fits_alike(wasserstein(), noise(8, 3, seed=1))


def test_a_step_that_is_written_wrongly_is_left_out(monkeypatch):
    original = Backward.to_torch

    def without_clearing(op, emitter):
        original(dataclasses.replace(op, optimizers=(), reaches_others=False), emitter)

    monkeypatch.setattr(Backward, "to_torch", without_clearing)
    report = convert(wasserstein()).report
    assert report.training.missing == ["training step"]
    assert "differs by" in report.findings[-1].message


@pytest.mark.parametrize(
    ("kind", "settings", "part"),
    [
        (VAE, lambda: [Adam()], "encoder"),
        (DCGAN, lambda: [Adam(), Adam(2e-4), keras.losses.BinaryCrossentropy()], "discriminator"),
    ],
)
def test_a_model_without_a_call_keeps_its_parts(kind, settings, part):
    """The comparer finds the same steps too."""
    model = kind()
    model.compile(*settings())
    ported, training = carried(model, input_shape="6,6,1")
    assert f"model.{part}" in (ported.folder / "training.py").read_text()
    setup = {"optimizer": training["make_optimizer"], "step": training["train_step"]}
    report = ports.compare_training(model, ported.model, batches=IMAGES, **setup)
    assert report.ok, report.findings


def test_a_step_that_assigns_to_weights_is_required_of_the_user():
    class Averaging(keras.Model):
        def __init__(self):
            super().__init__()
            self.student, self.teacher = mlp(4, 3), mlp(4, 3)

        def call(self, x):
            return self.student(x) - self.teacher(x)

        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self(x) ** 2)
            self.optimizer.apply(tape.gradient(loss, self.student.weights), self.student.weights)
            for average, weight in zip(self.teacher.weights, self.student.weights, strict=True):
                average.assign(0.9 * average + 0.1 * weight)
            return {"loss": loss}

    model = Averaging()
    model.compile("adam")
    model.fit(X, verbose=0)
    ported = convert(model, input_shape="4")
    assert ported.report.training.missing == ["training step"]
    training = runpy.run_path(ported.folder / "training.py")
    assert len(training["make_optimizer"](ported.model).state) == 4
    with pytest.raises(TypeError, match="train_step"):
        training["fit"](ported.model, [])


def with_loss(loss, units=1, **options):
    class Own(keras.Sequential):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                total = loss(y, self(x, training=True)) + sum(self.losses)
            self.optimizer.apply(tape.gradient(total, self.weights), self.weights)
            return {"loss": total}

    model = randomize(Own([keras.Input((4,)), keras.layers.Dense(units, **options)]))
    model.compile(SGD(0.05))
    return model


def squeezed(y, scores):
    return tf.reduce_mean((tf.squeeze(scores, -1) - y) ** 2)


def with_spread(y, scores):
    return tf.reduce_mean((scores[:, 0] - tf.cast(y, "float32")) ** 2 + scores[:, 1] ** 2)


@pytest.mark.parametrize(("loss", "units"), [(squeezed, 1), (with_spread, 2)])
def test_one_fraction_for_each_sample_is_neither_broadcast_nor_rounded(loss, units):
    assert_fits_alike(with_loss(loss, units, activity_regularizer="l2"), noise(8, seed=3))


def test_targets_on_which_keras_would_broadcast_are_rejected():
    ported, training = carried(with_loss(lambda y, scores: tf.reduce_mean((scores - y) ** 2)))
    with pytest.raises(ValueError, match="targets="):
        training["fit"](ported.model, [(torch.tensor(X), torch.zeros(8))])


def test_a_step_that_draws_in_python_is_named():
    report = convert(with_loss(lambda y, scores: random.random() * squeezed(y, scores))).report
    assert "other values in turn" in report.findings[-1].message
