"""The checks can fail: each catches a mistake that a hand-written port commonly has."""

import dataclasses

import keras
import pytest
import torch

from parity.pairs import (
    assert_close,
    assert_gradients_agree,
    assert_layers_agree,
    assert_updates_agree,
    noise,
    twins,
)
from ports import tolerances
from ports.runs.data.decoding import decode
from torch_impl.models.lenet import LeNet


class WithoutTanh(LeNet):
    def forward(self, x):
        x = self.pool2(self.conv2(self.pool1(self.conv1(x))))
        return self.classes(self.fc2(self.fc1(self.flatten(x))))


class SoftmaxBeforeTheLoss(LeNet):
    def forward(self, x):
        return super().forward(x).softmax(1)


@pytest.fixture
def lenets():
    return twins("lenet")


def with_weights_of(trainer, module):
    module.load_state_dict(trainer.model.state_dict())
    return module


def inputs_for(trainer):
    return trainer.setup.preprocessing.scale(noise(trainer, 4).pixels)


def test_missing_tanh(lenets):
    keras_side, torch_side = lenets
    port = with_weights_of(torch_side, WithoutTanh())
    with pytest.raises(AssertionError, match="the input of pool1 differs"):
        assert_layers_agree(keras_side.model, port, inputs_for(keras_side))


def test_wrong_flatten_order(lenets):
    keras_side, torch_side = lenets
    transposed = keras_side.model.get_layer("fc1").kernel.numpy().T
    torch_side.set_weights(torch_side.weights() | {"fc1.weight": transposed})
    with pytest.raises(AssertionError, match="the input of fc2 differs"):
        assert_layers_agree(keras_side.model, torch_side.model, inputs_for(keras_side))


def test_default_learning_rate(lenets):
    keras_side, torch_side = lenets
    torch_side.optimizer = torch.optim.SGD(torch_side.model.parameters(), lr=0.001)
    with pytest.raises(AssertionError, match=r"the update of conv1\.weight differs by 9\.0e-01"):
        assert_updates_agree(keras_side, torch_side, gradient_scale=1)


def test_bilinear_resize(lenets, photos):
    files, steps = sorted(photos.glob("*/*")), lenets[0].setup.preprocessing
    naive = decode(files, dataclasses.replace(steps, resize="bilinear"))
    stock = [keras.utils.load_img(file, target_size=(32, 32)) for file in files]
    assert_close(decode(files, steps), stock, tolerances.PIXELS)
    with pytest.raises(AssertionError, match="the input differs"):
        assert_close(naive, stock, tolerances.PIXELS, "the input")


def test_softmax_before_the_loss(lenets):
    keras_side, torch_side = lenets
    torch_side.model = with_weights_of(torch_side, SoftmaxBeforeTheLoss())
    with pytest.raises(AssertionError, match="the loss differs"):
        assert_gradients_agree(keras_side, torch_side, noise(keras_side, 6))


def test_copying_adams_epsilon():
    keras_side, torch_side = twins("cifar_cnn")
    keras_side.model.compile(keras.optimizers.Adam(1e-3, epsilon=1e-8))
    with pytest.raises(AssertionError, match=r"the update of conv1\.weight differs"):
        assert_updates_agree(keras_side, torch_side, gradient_scale=1e-7)
