"""Training mode with nothing left to chance, so that two frameworks can be compared in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ports.frameworks.keras import layers
from ports.frameworks.keras.read import TRAINING_ONLY

# Each Dropout layer's input, and the uniform draws that made its mask.
Draws = list[tuple[np.ndarray, np.ndarray]]
RATES = ("dropout", "recurrent_dropout", "_dropout")


@contextmanager
def steady(model: Any, draws: Draws | None = None) -> Iterator[None]:
    """With `draws`, Dropout layers drop by masks that are entered there."""

    def unchanged(layer: Any, call: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = layers.stock_class(layer).__name__
        if draws is not None and kind.startswith(("Dropout", "SpatialDropout")) and layer.rate:
            return _dropped(layer, x, draws)
        return call(x, training=False) if "Random" in kind else x

    patches = []
    inner = {id(vars(layer).get("_dropout_layer")) for layer in layers.operations(model)}
    for layer in layers.operations(model):
        stock = layers.stock_class(layer)
        if id(layer) in inner:  # attention's own
            patches.append((layer, "rate", 0.0))
        elif stock and any(word in stock.__name__ for word in TRAINING_ONLY):
            patches.append(layers.listening(layer, unchanged))
        patches += [
            (layer, name, 0.0) for name in RATES if isinstance(vars(layer).get(name), float)
        ]
    with layers.patched(patches):
        yield


def _dropped(layer: Any, x: Any, made: Draws) -> Any:
    """As the layer does, by draws that the other framework can use too."""
    given = getattr(layer, "_get_noise_shape", lambda x: layer.noise_shape)(x)
    sizes = zip([None] * x.ndim if given is None else given, x.shape, strict=True)
    shape = [whole if size is None else int(size) for size, whole in sizes]
    draws = np.random.default_rng(len(made)).random(shape, np.float32)
    made.append((x.numpy(), np.broadcast_to(draws, x.shape)))
    return x * (draws >= layer.rate) / (1 - layer.rate)
