"""What the author of a custom layer called its layers, its tensors and its constants."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from ports.frameworks.keras import layers
from ports.frameworks.keras.open_sizes import OpenSize, SymbolicTensor
from ports.frameworks.names import CallNames, attribute_holding

AUTHORS_FUNCTION = "_authors_function"  # an attribute of a model that only calls that
# The result of these is still the author's table or mask.
SLICES_AND_CASTS = frozenset(
    {"StridedSlice", "Slice", "Reshape", "ExpandDims", "Squeeze", "Transpose", "Identity", "Cast"}
)


def attribute_paths(operations: list[Any]) -> dict[int, str]:
    """Where a custom layer keeps each layer, by the layer's id: `norm`, or `blocks.0`."""
    known = {id(item) for item in operations}
    paths: dict[int, str] = {}
    for parent in operations:
        if layers.stock_class(parent):
            continue
        public = {name: item for name, item in vars(parent).items() if not name.startswith("_")}
        for path, item in _leaves(public, ()):
            # A layer may be in a list as well as in an attribute of its own.
            if id(item) in known and (len(path) == 1 or id(item) not in paths):
                paths[id(item)] = ".".join(path)
    return paths


def _leaves(item: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(item, dict | list | tuple):
        for key, part in item.items() if isinstance(item, dict) else enumerate(item):
            yield from _leaves(part, (*path, str(key)))
    else:
        yield path, item


def has_own_call(layer: Any) -> bool:
    return not layers.STOCK_MODULES.match(getattr(type(layer).call, "__module__", None) or "")


def watch_call(layer: Any, args: Any, kwargs: dict[str, Any]) -> CallNames:
    names = CallNames(type(layer).call.__get__(layer, type(layer)), args, kwargs, _identify)
    if function := vars(layer).get(AUTHORS_FUNCTION):
        names.watch(function)
    for place, (name, tensor) in enumerate(names.arguments().items()):
        if (mask := getattr(tensor, "_keras_mask", None)) is not None:
            names.add_argument(f"{name}_mask" if place else "mask", mask)
    return names


def watch_function(function: Any) -> CallNames:
    return CallNames(function, (), {}, _identify)


def _identify(item: Any) -> Any:
    is_symbolic = issubclass(type(item), SymbolicTensor)
    return item if is_symbolic or type(item) is OpenSize else None


def tensors_of(record: Any) -> list[tf.Tensor]:
    """An open size becomes a new tensor wherever it is used."""
    return record.tensors if type(record) is OpenSize else [record]


def constant_name(constant: np.ndarray, owners: list[Any]) -> str:
    """The attribute that holds it, in the first of these layers to have one."""
    arrays = (
        (name, np.asarray(item))
        for layer in owners
        for name, item in vars(layer).items()
        if isinstance(item, np.ndarray | tf.__internal__.EagerTensor)
    )
    return attribute_holding(constant, arrays)
