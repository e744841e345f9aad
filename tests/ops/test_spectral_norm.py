"""Spectral normalisation in both directions, over several calls in training."""

import dataclasses
import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from torch import nn

from parity.pairs import assert_close
from ports import tolerances
from ports.ops import spectral_norm
from ports.report.causes import Cause
from tests.conversion.to_torch.porting import convert, noise, randomize


class Twice(keras.Layer):
    """As a discriminator is called, on real and on made-up data before one backward pass."""

    def __init__(self):
        super().__init__()
        self.critic = keras.layers.SpectralNormalization(keras.layers.Conv1D(3, 2))

    def call(self, x):
        return self.critic(x) * self.critic(-x)


def normalised(k):
    wrapped = k.layers.SpectralNormalization
    steps = [
        wrapped(k.layers.Conv1DTranspose(4, 2, activation="tanh"), power_iterations=2),
        Twice() if k is keras else k.layers.Identity(),
        k.layers.Flatten(),
        wrapped(k.layers.Dense(3)),
    ]
    return randomize(k.Sequential([k.Input((5, 2)), *steps]))


@pytest.mark.parametrize("k", [keras, tf_keras])
def test_a_keras_kernel_is_overwritten_in_each_call(k, monkeypatch):
    # Keras 2's layer takes this from `tf.keras`, which is Keras 3 here.
    monkeypatch.setattr(tf.compat.v2.keras.layers, "InputSpec", k.layers.InputSpec)
    model = normalised(k)
    ported = convert(model)
    assert not ported.report.findings
    for seed, training in enumerate([True, True, False]):
        x = noise(4, 5, 2, seed=seed)
        ported.model.train(training)
        expected = model(tf.constant(x), training=training)
        assert_close(ported(x)[0], expected, tolerances.OUTPUTS, "an output")
    fresh = ported.fresh()
    assert not any(p.any() for name, p in fresh.named_parameters() if name.endswith("bias"))
    fresh(*ported.inputs([x])).sum().backward()


def test_too_few_iterations_are_found(monkeypatch):
    right = spectral_norm.KernelNormalization._wrap

    def wrong(op, emitter, member):
        right(dataclasses.replace(op, iterations=1), emitter, member)

    monkeypatch.setattr(spectral_norm.KernelNormalization, "_wrap", wrong)
    findings = convert(normalised(keras)).report.findings
    assert Cause.TRAINING_BRANCH in {finding.cause for finding in findings}


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_pytorchs_vectors_move_with_each_call(wrap):
    torch.manual_seed(0)
    model = nn.Sequential(
        wrap(nn.Linear(5, 4), n_power_iterations=2), nn.Tanh(), wrap(nn.Linear(4, 3), dim=1)
    )
    for parameter in model.parameters():  # so that the vectors have not settled
        nn.init.normal_(parameter)
    ported = convert(model, input_shape="5")
    fresh = runpy.run_path(ported.folder / "model.py")["build"]()
    assert np.isfinite(fresh(noise(4, 5), training=True)).all()
    assert {finding.cause for finding in ported.report.findings} <= {Cause.INITIALIZER}
    for seed, training in enumerate([True, True, False]):
        x = noise(4, 5, seed=seed)
        expected = model.train(training)(torch.tensor(x)).detach()
        actual = np.asarray(ported.model(x, training=training))
        assert_close(actual, expected, tolerances.OUTPUTS, "an output")
