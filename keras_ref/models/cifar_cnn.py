"""LeNet's shape with ReLU, for small colour images. Its defaults follow PyTorch."""

import keras
from keras import layers

from keras_ref.compat.initializers import init_like_torch


def cifar_cnn(
    num_classes: int = 10,
    image_size: int = 32,
    filters_1: int = 6,
    filters_2: int = 16,
    kernel_size_1: int = 5,
    kernel_size_2: int = 5,
) -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((image_size, image_size, 3)),
            layers.Conv2D(filters_1, kernel_size_1, activation="relu", name="conv1"),
            layers.MaxPooling2D(2, name="pool1"),
            layers.Conv2D(filters_2, kernel_size_2, activation="relu", name="conv2"),
            layers.MaxPooling2D(2, name="pool2"),
            layers.Flatten(name="flatten"),
            layers.Dense(120, activation="relu", name="fc1"),
            layers.Dense(84, activation="relu", name="fc2"),
            layers.Dense(num_classes, name="classes"),
        ],
        name="cifar_cnn",
    )
    init_like_torch(model)
    return model
