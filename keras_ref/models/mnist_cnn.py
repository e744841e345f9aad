"""A small digit classifier with dropout. Its defaults follow PyTorch."""

import keras
from keras import layers

from keras_ref.compat.initializers import init_like_torch


def mnist_cnn(
    num_classes: int = 10,
    image_size: int = 28,
    filters_1: int = 10,
    filters_2: int = 20,
    kernel_size_1: int = 5,
    kernel_size_2: int = 5,
) -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((image_size, image_size, 1)),
            layers.Conv2D(filters_1, kernel_size_1, activation="relu", name="conv1"),
            layers.MaxPooling2D(2, name="pool1"),
            layers.Conv2D(filters_2, kernel_size_2, activation="relu", name="conv2"),
            layers.MaxPooling2D(2, name="pool2"),
            layers.Dropout(0.5, name="dropout1"),
            layers.Flatten(name="flatten"),
            layers.Dense(50, activation="relu", name="fc1"),
            layers.Dropout(0.5, name="dropout2"),
            layers.Dense(num_classes, name="classes"),
        ],
        name="mnist_cnn",
    )
    init_like_torch(model)
    return model
