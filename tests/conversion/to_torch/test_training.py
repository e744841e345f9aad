"""A port trains as its source does, or the report says where it does not."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from torch import nn

from parity.pairs import assert_close
from ports import tolerances
from tests.conversion.to_torch.porting import check, convert, noise, randomize


def causes(ported):
    return {finding.cause for finding in ported.report.findings}


def test_one_step_of_training(k):
    """Equal outputs after a step need equal gradients, frozen parts, biases and running means."""
    layers = k.layers
    x = k.Input((7, 6, 3))
    y = layers.BatchNormalization(momentum=0.7, scale=False)(layers.Conv2D(4, 3, 2, "same")(x))
    y = layers.BatchNormalization(trainable=False)(
        layers.Conv2D(4, 1, trainable=False)(layers.ReLU()(y))
    )
    y = layers.Reshape((-1, 4))(y)
    y = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(
        layers.MultiHeadAttention(2, 2)(y, y)
    )
    model = randomize(k.Model(x, layers.Dense(3, "softmax")(layers.GRU(3)(y))))
    ported, images, labels = convert(model), noise(5, 7, 6, 3), np.array([0, 1, 2, 1, 0])
    before = ported(images)[0]

    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(
            k.losses.sparse_categorical_crossentropy(labels, model(images, training=True))
        )
    for weight, gradient in zip(
        model.trainable_weights, tape.gradient(loss, model.trainable_weights), strict=True
    ):
        weight.assign_sub(gradient)
    port = ported.model.train()
    nn.functional.cross_entropy(
        port.logits(*ported.inputs([images])), torch.tensor(labels)
    ).backward()
    torch.optim.SGD(port.parameters(), lr=1).step()

    assert_close(ported(images)[0], model(images, training=True), tolerances.GRADIENTS)
    assert tolerances.relative_error(ported(images)[0], before) > 0.01
    ported(images), model(images, training=True), model(images, training=True)
    norms = [layer for layer in model.layers if isinstance(layer, layers.BatchNormalization)]
    for layer, module in zip(
        norms, (m for m in port.modules() if isinstance(m, nn.BatchNorm2d)), strict=True
    ):
        assert_close(module.running_mean, layer.moving_mean.numpy(), tolerances.GRADIENTS)
        exact = tolerances.relative_error(module.running_var, layer.moving_variance.numpy()) < 1e-4
        reported = any(
            f.keras == layer.name and f.cause == "running_variance" for f in ported.report.findings
        )
        assert exact != reported


def test_a_base_that_is_called_with_training_false(k):
    base = k.Sequential([k.layers.Dense(3), k.layers.BatchNormalization(), k.layers.Dropout(0.5)])
    model = randomize(k.Model(x := k.Input((3,)), base(x, training=False)))
    ported = convert(model)
    ported.model.train()
    assert_close(ported(noise(6, 3))[0], model(noise(6, 3), training=True), tolerances.OUTPUTS)


@pytest.mark.parametrize(
    "initializer",
    [
        "glorot_uniform",
        "he_normal",
        "lecun_uniform",
        "truncated_normal",
        "random_normal",
        "orthogonal",
    ],
)
def test_initial_weights(k, initializer):
    layers, start = k.layers, {"kernel_initializer": initializer}
    x = k.Input((4, 4, 48))
    y = layers.Conv2DTranspose(32, 2, **start, bias_initializer="ones")(
        layers.Conv2D(40, 3, **start)(x)
    )
    y = layers.DepthwiseConv2D(3, depth_multiplier=4, depthwise_initializer=initializer)(y)
    y = layers.Reshape((-1, 64))(layers.PReLU(shared_axes=[1, 2])(y))
    y = layers.MultiHeadAttention(4, 16, **start)(y, y) + layers.MultiHeadAttention(2, 24)(y, y)
    ported = convert(k.Model(x, layers.LSTM(32, **start)(y)))
    torch.manual_seed(0)
    fresh = ported.fresh().state_dict()
    for name, theirs in ported.model.state_dict().items():
        assert fresh[name].std().item() == pytest.approx(theirs.std().item(), rel=0.1), name
        if "bias" in name:
            assert torch.equal(fresh[name], theirs), name
        elif initializer not in ("random_normal", "orthogonal") and "hh" not in name:
            assert fresh[name].abs().max().item() == pytest.approx(
                theirs.abs().max().item(), rel=0.1
            ), name


def test_variance_scaling_that_is_not_truncated_needs_no_helper():
    layers = [keras.Input((60,))]
    for scale, mode, distribution in [
        (2.0, "fan_out", "untruncated_normal"),
        (3.0, "fan_in", "uniform"),
        (0.3, "fan_avg", "untruncated_normal"),
    ]:
        start = keras.initializers.VarianceScaling(scale, mode, distribution)
        layers.append(keras.layers.Dense(30 * 3 ** (len(layers) % 2), kernel_initializer=start))
    ported = convert(keras.Sequential(layers))
    assert "variance_scaling_" not in ported.code
    fresh = ported.fresh().state_dict()
    for name, theirs in ported.model.state_dict().items():
        assert fresh[name].std().item() == pytest.approx(theirs.std().item(), rel=0.1), name


RANDOM_LAYERS = [
    ("Dropout", {"rate": 0.3}),
    ("Dropout", {"rate": 0.4, "noise_shape": (None, 1, 7, 1)}),
    ("SpatialDropout2D", {"rate": 0.3}),
    ("AlphaDropout", {"rate": 0.2}),
    ("GaussianNoise", {"stddev": 0.5}),
    ("GaussianDropout", {"rate": 0.3}),
    ("RandomFlip", {}),
    ("RandomFlip", {"mode": "horizontal"}),
    ("RandomRotation", {"factor": (0.05, 0.2)}),
    ("RandomZoom", {"height_factor": (0.1, 0.6), "fill_mode": "constant", "fill_value": 2.0}),
    ("RandomZoom", {"height_factor": 0.3, "width_factor": (-0.5, -0.2), "fill_mode": "nearest"}),
    ("RandomTranslation", {"height_factor": (0.1, 0.3), "width_factor": (-0.4, 0.0)}),
    ("RandomContrast", {"factor": 0.5}),
    ("RandomBrightness", {"factor": (0.0, 0.01)}),
]


@pytest.mark.parametrize(
    ("name", "options"), RANDOM_LAYERS, ids=[name for name, _ in RANDOM_LAYERS]
)
def test_random_layers_draw_alike(k, name, options):
    """On many copies of one image, the means and the covariances of all pixels agree."""
    k.utils.set_random_seed(0)
    torch.manual_seed(0)
    model = k.Model(x := k.Input((5, 7, 3)), getattr(k.layers, name)(**options)(x))
    ported, copies = convert(model), np.tile(np.abs(noise(1, 5, 7, 3)), (20_000, 1, 1, 1))
    ported.model.train()
    if (k, name) == (tf_keras, "RandomContrast"):  # which draws once for a batch
        ours = np.concatenate([ported(copies[:2])[0] for _ in range(400)])
        theirs = np.concatenate([model(copies[:2], training=True) for _ in range(400)])
        assert np.array_equal(ours[0], ours[1]) and np.array_equal(theirs[0], theirs[1])
        assert_close(np.ptp(ours, axis=0), np.ptp(theirs, axis=0), 0.03)
        return
    ours, theirs = (
        np.reshape(y, (len(copies), -1)) for y in (ported(copies)[0], model(copies, training=True))
    )
    # Sampling leaves about 1/sqrt(20,000) of the spread, times 4 for the largest of many.
    assert_close(ours.mean(0), theirs.mean(0), 0.03)
    assert_close(np.cov(ours.T), np.cov(theirs.T), 0.08)


def test_recurrent_dropout(k):
    k.utils.set_random_seed(0)
    torch.manual_seed(0)
    for kind in (k.layers.SimpleRNN, k.layers.LSTM, k.layers.GRU):
        layer = kind(3, dropout=0.3, recurrent_dropout=0.4)
        model = randomize(k.Model(x := k.Input((4, 2)), layer(x)))
        ported, copies = convert(model), np.tile(3 * noise(1, 4, 2), (20_000, 1, 1))
        ported.model.train()
        ours, theirs = ported(copies)[0], model(copies, training=True).numpy()
        assert_close(ours.mean(0), theirs.mean(0), 0.03)
        assert_close(ours.std(0), theirs.std(0), 0.03)


def test_what_is_not_carried_is_named(k):
    class Noisy(k.layers.Layer):
        def call(self, x, training=False):
            self.add_loss(tf.reduce_sum(x))
            return x * 0.5 if training else x

    @tf.custom_gradient
    def reverse(x):
        return tf.identity(x), lambda gradient: tf.numpy_function(np.negative, [gradient], x.dtype)

    def function(x):
        x = k.layers.Dense(3, kernel_regularizer="l2", kernel_constraint="non_neg")(x)
        x = k.layers.Dense(3, kernel_initializer=lambda shape, dtype=None: tf.ones(shape))(x)
        return k.layers.Lambda(reverse)(Noisy(name="noisy")(x))

    ported = check(k, function, (3,))
    assert causes(ported) == {
        "regularizer",
        "constraint",
        "initializer",
        "extra_loss",
        "training_branch",
        "custom_gradient",
    }
    assert {f.keras for f in ported.report.findings if f.cause == "training_branch"} == {"noisy"}
    assert {finding.scope for finding in ported.report.findings} == {"training"}


def test_dropout_that_never_stops_stays_on():
    ported = convert(keras.Sequential([keras.Input((3,)), MonteCarlo(0.5)]))
    assert set(ported(np.ones((50, 3), "float32"))[0].flat) == {0, 2}


class MonteCarlo(keras.layers.Layer):
    def __init__(self, rate):
        super().__init__()
        self.dropout = keras.layers.Dropout(rate)

    def call(self, x):
        return self.dropout(x, training=True)
