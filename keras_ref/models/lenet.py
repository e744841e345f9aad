"""LeNet-5 for colour images, with tanh and max pooling. Its defaults follow Keras."""

import keras
from keras import layers


def lenet(
    num_classes: int = 10,
    image_size: int = 32,
    filters_1: int = 6,
    filters_2: int = 16,
    kernel_size_1: int = 5,
    kernel_size_2: int = 5,
) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((image_size, image_size, 3)),
            layers.Conv2D(filters_1, kernel_size_1, activation="tanh", name="conv1"),
            layers.MaxPooling2D(2, name="pool1"),
            layers.Conv2D(filters_2, kernel_size_2, activation="tanh", name="conv2"),
            layers.MaxPooling2D(2, name="pool2"),
            layers.Flatten(name="flatten"),
            layers.Dense(120, activation="tanh", name="fc1"),
            layers.Dense(84, activation="tanh", name="fc2"),
            layers.Dense(num_classes, name="classes"),
        ],
        name="lenet",
    )
