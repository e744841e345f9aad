"""The four reference models. Each takes (batch, height, width, channels) and gives logits."""

from collections.abc import Callable

import keras

from keras_ref.models.cifar_cnn import cifar_cnn
from keras_ref.models.lenet import lenet
from keras_ref.models.mnist_cnn import mnist_cnn
from keras_ref.models.simple_cnn import simple_cnn

MODELS: dict[str, Callable[..., keras.Model]] = {
    "mnist_cnn": mnist_cnn,
    "simple_cnn": simple_cnn,
    "lenet": lenet,
    "cifar_cnn": cifar_cnn,
}
