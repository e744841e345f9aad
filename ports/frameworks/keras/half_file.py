"""The `model.keras` of a source in half precision: as small as its checkpoint, and of no policy."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ports.frameworks.keras import layers


@dataclass
class Narrowing:
    """A layer's store of weights. One that the type cannot hold exactly stays as it is."""

    store: Any
    dtype: str

    def __setitem__(self, key: str, variable: Any) -> None:
        array = np.asarray(variable)
        with np.errstate(over="ignore"):
            narrow = array.astype(self.dtype) if array.dtype == "float32" else array
        self.store[key] = narrow if np.array_equal(narrow, array) else array


def save(model: keras.Model, path: Path, dtype: str) -> None:
    def narrowed(save_own: Callable[[Any], None], store: Any) -> None:
        save_own(Narrowing(store, dtype))

    def without_policy(get_config: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        return {name: item for name, item in get_config().items() if name != "dtype"}

    patches = [
        (layer, name, functools.partial(change, getattr(layer, name)))
        for layer in filter(layers.is_layer, layers.operations(model))
        if not isinstance(layer, keras.Model | keras.layers.InputLayer)
        for name, change in (("save_own_variables", narrowed), ("get_config", without_policy))
    ]
    with layers.patched(patches):
        model.save(path)
