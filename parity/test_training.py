"""The twins learn alike: loss, gradients, updates, and the metrics of a whole pass."""

import numpy as np
import pytest

from parity.pairs import (
    VARIANTS,
    assert_close,
    assert_gradients_agree,
    assert_updates_agree,
    noise,
    twins,
    without_dropout,
)
from ports import tolerances


@pytest.mark.parametrize("variant", ["default", "odd"])
def test_loss_and_gradients(model, variant):
    keras_side, torch_side = twins(model, **VARIANTS[variant])
    assert_gradients_agree(keras_side, torch_side, noise(keras_side, 6))


@pytest.mark.parametrize("gradient_scale", [1, 1e-7])  # at the second, epsilon decides
def test_optimizer_steps(model, gradient_scale):
    assert_updates_agree(*twins(model), gradient_scale)


def test_metrics_are_averaged_per_sample(model):
    """With a rate too small to move anything, an epoch's metrics are those of the fixed model."""
    pair = twins(model, classes=3, lr=1e-30, log_interval=2)
    without_dropout(*pair)
    images = noise(pair[0], 17)  # batches of 8, 8 and 1
    logits = pair[1].logits(pair[1].setup.preprocessing.scale(images.pixels)).astype(float)
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(17), images.labels]
    accuracy = (logits.argmax(1) == images.labels).mean()
    for trainer in pair:
        for run in (lambda batches, t=trainer: t.train_epoch(batches, print), trainer.evaluate):
            got = run(trainer.cached_batches(images, np.arange(17), 8))
            assert_close(got[0], losses.mean(), tolerances.PAIR_OUTPUTS, "the loss")
            assert got[1] == pytest.approx(accuracy)


def test_loops_take_the_same_steps(model):
    """`fit` against the explicit loop, for a few steps: longer, and rounding compounds."""
    pair = twins(model)
    without_dropout(*pair)
    images, before = noise(pair[0], 20), pair[0].weights()
    losses = [t.train_epoch(t.cached_batches(images, np.arange(20), 8), print)[0] for t in pair]
    assert_close(losses[1], losses[0], tolerances.PAIR_OUTPUTS, "the loss")
    ours, theirs = (trainer.weights() for trainer in pair)
    inputs = pair[0].setup.preprocessing.scale(images.pixels)
    assert all((ours[name] != before[name]).any() for name in before)
    assert_close(pair[1].logits(inputs), pair[0].logits(inputs), tolerances.OUTPUTS, "the logits")
    assert ours.keys() == theirs.keys()
