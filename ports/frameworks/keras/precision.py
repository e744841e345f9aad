"""The types that a Keras model computes in."""

from typing import Any

import tensorflow as tf

from ports.frameworks.host import borrowed
from ports.frameworks.keras import layers
from ports.ops.registry import RefusedError


def unmix(model: Any) -> str:
    """Have its layers of mixed precision compute in float32, the type of their weights, until the
    library call returns. Gives the type that they computed in, if there are any."""
    patches: list[layers.Patch] = []
    dtype = ""
    for layer in filter(layers.is_layer, layers.operations(model)):
        if layer.dtype_policy.name.startswith("mixed_"):
            dtype = layer.dtype_policy.compute_dtype
            patches.append((layer, "_dtype_policy", type(layer.dtype_policy)("float32")))
            patches.append((layer, "_compute_dtype_object", tf.float32))  # Keras 2 keeps it too
    with borrowed() as call:
        call.enter_context(layers.patched(patches))
    return dtype


def float_type(model: Any) -> str:
    """That of its port: float64 if all of its weights that train have it."""
    weights = model.trainable_weights or layers.all_weights(model)
    types = {tf.as_dtype(weight.dtype).name for weight in weights}
    return "float64" if types == {"float64"} else "float32"


def refuse_other_type(dtype: str, usual: str) -> None:
    if dtype in ("float32", "float64") and dtype != usual:
        raise RefusedError(f"it computes in {dtype}, and a port has {usual} in all of its layers")
    if dtype != usual:
        raise RefusedError(f"it computes in {dtype}, which rounds too coarsely to be verified")
