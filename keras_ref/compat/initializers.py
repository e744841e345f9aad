"""PyTorch's initial weights."""

import math

import keras


def init_like_torch(model: keras.Model) -> None:
    """Redraw every conv and dense weight, biases too, uniformly within 1/sqrt(fan-in)."""
    for layer in model.layers:
        if isinstance(layer, keras.layers.Conv2D | keras.layers.Dense):
            bound = 1 / math.sqrt(math.prod(layer.kernel.shape[:-1]))
            for weight in layer.weights:
                weight.assign(keras.random.uniform(weight.shape, -bound, bound))


def layers_in(parent: keras.Layer) -> list[keras.Layer]:
    """All the layers inside a model or a layer, at any depth."""
    found = []
    for value in vars(parent).values():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, keras.Layer) and item not in found:
                found += [item, *layers_in(item)]
    return found
