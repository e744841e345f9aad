"""A digit classifier with padded convolutions. Its defaults follow PyTorch."""

import keras
from keras import layers

from keras_ref.compat.initializers import init_like_torch


def simple_cnn(
    num_classes: int = 10,
    image_size: int = 28,
    filters_1: int = 16,
    filters_2: int = 32,
    kernel_size_1: int = 3,
    kernel_size_2: int = 3,
) -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((image_size, image_size, 1)),
            layers.Conv2D(
                filters_1, kernel_size_1, padding="same", activation="relu", name="conv1"
            ),
            layers.MaxPooling2D(2, name="pool1"),
            layers.Conv2D(
                filters_2, kernel_size_2, padding="same", activation="relu", name="conv2"
            ),
            layers.MaxPooling2D(2, name="pool2"),
            layers.Flatten(name="flatten"),
            layers.Dense(128, activation="relu", name="fc1"),
            layers.Dense(num_classes, name="classes"),
        ],
        name="simple_cnn",
    )
    init_like_torch(model)
    return model
