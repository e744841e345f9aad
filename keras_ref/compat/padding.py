"""PyTorch's padding, where `ops.pad` does not have it on every backend."""

from typing import Any

from keras import ops

from keras_ref.compat.layers import larger


def pad_or_crop(x: Any, pads: list[list[Any]], constant_values: float = 0.0) -> Any:
    """As `F.pad`, where a negative amount crops."""
    added = [[larger(amount, 0) for amount in pair] for pair in pads]
    x = ops.pad(x, added, constant_values=constant_values)
    for axis, (before, after) in enumerate(pads):
        if not all(isinstance(amount, int) and amount >= 0 for amount in (before, after)):
            kept = slice(larger(-before, 0), ops.shape(x)[axis] - larger(-after, 0))
            x = x[(*[slice(None)] * axis, kept)]
    return x


def pad_with_own_values(x: Any, pads: list[list[Any]], mode: str) -> Any:
    """As `F.pad` in the modes reflect, replicate and circular."""
    for axis, (before, after) in enumerate(pads):
        if all(isinstance(amount, int) and amount == 0 for amount in (before, after)):
            continue
        length = ops.shape(x)[axis]
        places, last = ops.arange(-before, length + after), length - 1
        if mode == "reflect":
            places = last - ops.abs(last - ops.abs(places))
        elif mode == "replicate":
            places = ops.minimum(ops.maximum(places, 0), last)
        else:
            places = ops.mod(places, length)
        x = ops.take(x, places, axis)
    return x
