"""Each ported image layer against Keras's own, when both are given the same random numbers."""

import math
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from keras import layers

from parity.pairs import assert_close
from ports import tolerances
from ports.frameworks.keras import replay as keras_replay
from ports.frameworks.replay import Replay
from ports.frameworks.torch import replay as torch_replay
from tests.conversion.to_torch.porting import convert

SHAPE, UNIT = (9, 12, 3), {"value_range": (0, 1)}
FIRST = {"data_format": "channels_first"}
LAYERS = {
    "flip": layers.RandomFlip(),
    "rotation": layers.RandomRotation(0.2),
    "translation": layers.RandomTranslation(0.2, (0.1, 0.3), fill_mode="nearest"),
    "shear": layers.RandomShear(0.3, (0.1, 0.2)),
    "filled_shear": layers.RandomShear(0.2, 0.4, fill_mode="constant", fill_value=9.0),
    "perspective": layers.RandomPerspective((0.5, 0.9), 0.6, fill_value=30.0),
    "elastic": layers.RandomElasticTransform((0.5, 0.9), (0.8, 1.0)),
    "crop": layers.RandomCrop(5, 7),
    "large_crop": layers.RandomCrop(11, 7),
    "brightness": layers.RandomBrightness(0.3),
    "contrast": layers.RandomContrast((0.2, 0.5)),
    "degeneration": layers.RandomColorDegeneration(0.7),
    "sharpness": layers.RandomSharpness(0.9),
    "saturation": layers.RandomSaturation((0.2, 0.8)),
    "hue": layers.RandomHue(0.9),
    "unit_hue": layers.RandomHue((0.2, 0.4), **UNIT),
    "jitter": layers.RandomColorJitter((0, 255), 0.2, 0.3, 0.4, 0.1),
    "some_jitter": layers.RandomColorJitter(contrast_factor=(0.4, 0.1), hue_factor=(0.1, 0.3)),
    "grayscale": layers.RandomGrayscale(0.6),
    "invert": layers.RandomInvert((0.4, 0.7)),
    "blur": layers.RandomGaussianBlur((0.4, 0.9), (3, 5), (0.5, 1.0)),
    "posterization": layers.RandomPosterization((2, 6)),
    "fixed_posterization": layers.RandomPosterization((3, 3), **UNIT),
    "solarization": layers.Solarization((0.1, 0.3), 0.8),
    "erasing": layers.RandomErasing((0.5, 1.0), fill_value=(9.0, 300.0, 70.0)),
    "noisy_erasing": layers.RandomErasing(scale=(0.3, 0.6), **FIRST),
    "mix_up": layers.MixUp(0.7),
    "cut_mix": layers.CutMix((0.6, 1.0)),
    "mosaic": layers.Mosaic(),
    "rand_augment": layers.RandAugment(num_ops=4, factor=(0.1, 0.6)),
    "aug_mix": layers.AugMix(factor=0.4, alpha=0.8),
}
for name, layer in LAYERS.items():
    layer.name = name


class InOrder(Replay):
    """The same numbers for each side's first draw, others for its second, and so on."""

    def __init__(self, seed):
        super().__init__()
        self.seed = seed

    def _generator(self, distribution, shape):
        self.made[distribution, ()] += 1
        return np.random.default_rng([self.seed, self.made[distribution, ()], math.prod(shape)])


def through_gammas(concentration, shape=()):
    return torch._standard_gamma(concentration.expand((*shape, *concentration.shape)))


def beta(self, shape):
    first, second = (through_gammas(c, shape) for c in (self.concentration1, self.concentration0))
    return first / (first + second)


def dirichlet(self):
    gammas = through_gammas(self.concentration)
    return gammas / gammas.sum()


def from_keras(layer, images, seed):
    replay, by_seed = InOrder(seed), {}

    def stateless_normal(shape, seed, **standard):
        key = tuple(seed.numpy())
        return by_seed.setdefault(key, replay.normal(shape).astype("float32"))

    patch = mock.patch.object(tf.random, "stateless_normal", stateless_normal)
    with keras_replay.replaying(replay), patch:
        return np.asarray(layer(images, training=True))


def from_torch(module, images, seed):
    with (
        torch_replay.replaying(InOrder(seed)),
        mock.patch.object(torch.distributions.Beta, "sample", beta),
        mock.patch.object(torch.distributions.Dirichlet, "sample", dirichlet),
    ):
        return module.train()(torch.tensor(images)).detach().numpy()


@pytest.fixture(scope="module")
def ported():
    x = keras.Input(SHAPE)
    axes = {"channels_last": (0, 1, 2, 3), "channels_first": (0, 3, 1, 2)}
    outputs = [f(keras.ops.transpose(x, axes[f.data_format])) for f in LAYERS.values()]
    return convert(keras.Model(x, outputs))


def test_no_training_behaviour_is_lost(ported):
    assert ported.report.findings == []
    ported.assert_lints()


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_does_as_keras_with_the_same_draws(ported, name):
    layer, module = LAYERS[name], getattr(ported.model, name)
    highest = getattr(layer, "value_range", (0, 255))[1]
    images = np.random.default_rng(0).uniform(0, highest, (6, 3, *SHAPE[:2])).astype("float32")
    axes = (0, 2, 3, 1) if layer.data_format == "channels_last" else (0, 1, 2, 3)
    is_chain = hasattr(layer, "equalization")
    if is_chain:  # Keras counts each bin in a step of its own, which takes seconds
        (ours,) = (each for each in module.operations if hasattr(each, "bins"))
        layer.equalization.bins = ours.bins = 4
    for seed in range(4 if is_chain else 2):
        expected = from_keras(layer, images.transpose(axes), seed)
        assert not np.array_equal(expected, images.transpose(axes))
        assert_close(from_torch(module, images, seed).transpose(axes), expected, tolerances.OUTPUTS)


@pytest.mark.parametrize("options", [{"bins": 16}, {"bins": 9, "value_range": (-1, 1)}])
def test_equalization_is_verified_in_training(options):
    class Net(keras.Model):  # a Functional model cannot have this layer
        def __init__(self):
            super().__init__()
            self.equalization = layers.Equalization(**options)

        def call(self, x, training=False):
            return self.equalization(x * 50, training=training) + 1

    report = convert(Net(), input_shape="4,5,2").report
    assert (report.findings, report.training_error < tolerances.OUTPUTS) == ([], True)


def test_a_crop_trains_in_a_model_whose_padding_follows_its_size():
    steps = [layers.RandomCrop(6, 7), layers.Conv2D(2, 3, 2, "same"), layers.GlobalMaxPooling2D()]
    model = keras.Sequential([keras.Input(SHAPE), *steps])
    images = np.random.default_rng(0).normal(size=(2, *SHAPE)).astype("float32")
    actual = from_torch(convert(model).model, images.transpose(0, 3, 1, 2).copy(), 0)
    assert_close(actual, from_keras(model, images, 0), tolerances.OUTPUTS)


def test_keras_2_crops_anywhere_in_training():
    model = tf_keras.Sequential([tf_keras.Input((4, 5, 1)), tf_keras.layers.RandomCrop(3, 3)])
    ported, image = convert(model), np.arange(20, dtype="float32").reshape(1, 4, 5, 1)
    assert ported.report.findings == []
    ported.model.train()
    torch.manual_seed(0)
    tf_keras.utils.set_random_seed(0)
    crops = {model(image, training=True).numpy().tobytes() for _ in range(60)}
    assert {ported(image)[0].tobytes() for _ in range(60)} == crops
