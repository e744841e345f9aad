"""PyTorch's pools and resizes that Keras lacks. Images have their channels last."""

import math
from typing import Any

from keras import ops

from keras_ref.compat.layers import smaller


def max_of_windows(x: Any, windows: list[Any]) -> tuple[Any, Any]:
    """Each window's first maximum, and its place in the flattened image.

    For each spatial axis, `windows` has a matrix with a row of places for each window.
    """
    lengths = ops.shape(x)[1:-1]
    indices = ops.reshape(ops.arange(math.prod(lengths)), (1, *lengths, 1))
    for axis, places in reversed(list(enumerate(windows, start=1))):
        candidates = ops.take(x, places, axis)
        offsets = ops.reshape(ops.arange(ops.shape(places)[1]), (-1, *[1] * (x.ndim - axis - 1)))
        is_best = ops.equal(ops.expand_dims(ops.argmax(candidates, axis + 1), axis + 1), offsets)
        x = ops.sum(ops.where(is_best, candidates, 0.0), axis + 1)
        indices = ops.sum(ops.where(is_best, ops.take(indices, places, axis), 0), axis + 1)
    return x, indices


def max_pool_with_indices(
    x: Any,
    kernel_size: tuple[int, ...],
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
    ceil_mode: bool = False,
) -> tuple[Any, Any]:
    windows = []
    axes = zip(ops.shape(x)[1:-1], kernel_size, stride, padding, dilation, strict=True)
    for length, size, step, pad, gap in axes:
        room = length + 2 * pad - (size - 1) * gap - 1
        if ceil_mode:  # a last window may overhang, but must start inside the input
            room = smaller(room + step - 1, length + pad - 1)
        starts = ops.arange(room // step + 1) * step - pad
        places, last = ops.expand_dims(starts, 1) + ops.arange(size) * gap, length - 1
        # The padding repeats the window's nearest value, and so never wins.
        places = ops.where(places < 0, ops.mod(places, gap), places)
        windows.append(ops.where(places > last, last - ops.mod(last - places, gap), places))
    return max_of_windows(x, windows)


def adaptive_windows(old: Any, new: Any) -> tuple[Any, Any]:
    """Where each window starts and stops, as columns."""
    numbers = ops.expand_dims(ops.arange(new), 1)
    return numbers * old // new, ((numbers + 1) * old + new - 1) // new


def adaptive_max_pool_with_indices(x: Any, output_size: tuple[Any, ...]) -> tuple[Any, Any]:
    windows = []
    for old, new in zip(ops.shape(x)[1:-1], output_size, strict=True):
        starts, stops = adaptive_windows(old, new)
        windows.append(ops.minimum(starts + ops.arange(old // new + 2), stops - 1))
    return max_of_windows(x, windows)


def mix_along(x: Any, axis: int, weights: Any) -> Any:
    """Each new place of this axis is a mean of the old ones, weighted by a row of `weights`."""
    weights = weights / ops.sum(weights, 1, keepdims=True)
    axes = "bhwdc"[: x.ndim]
    return ops.einsum(f"n{axes[axis]},{axes}->{axes.replace(axes[axis], 'n')}", weights, x)


def adaptive_avg_pool(x: Any, output_size: tuple[Any, ...]) -> Any:
    for axis, new in enumerate(output_size, start=1):
        old = ops.shape(x)[axis]
        (starts, stops), places = adaptive_windows(old, new), ops.arange(old)
        is_inside = ops.logical_and(places >= starts, places < stops)
        x = mix_along(x, axis, ops.cast(is_inside, x.dtype))
    return x


def max_unpool(x: Any, indices: Any, output_size: tuple[Any, ...]) -> Any:
    """Of values with one index the last is kept, and all get its gradient."""
    batch, *_, channels = ops.shape(x)
    pixels, total = math.prod(output_size), batch * math.prod(output_size) * channels
    first_rows = ops.reshape(ops.arange(batch) * pixels, (-1, 1, 1))
    rows = first_rows + ops.reshape(ops.cast(indices, "int32"), (batch, -1, channels))
    targets = ops.reshape(rows * channels + ops.arange(channels), (-1,))
    values = ops.reshape(x, (-1,))
    turns = ops.arange(ops.shape(values)[0])
    is_last = ops.equal(ops.take(ops.segment_max(turns, targets, total), targets), turns)
    values = ops.where(is_last, values, values - ops.stop_gradient(values))
    return ops.reshape(ops.segment_sum(values, targets, total), (batch, *output_size, channels))


def cubic_weights(distances: Any, slope: float) -> Any:
    """Keys's cubic filter, which has this slope at a distance of one."""
    near = ((slope + 2) * distances - (slope + 3)) * distances * distances + 1
    far = (((distances - 5) * distances + 8) * distances - 4) * slope
    return ops.where(distances < 1, near, ops.where(distances < 2, far, 0.0))


def filtered_resize(
    x: Any,
    size: tuple[Any, ...],
    mode: str,
    align_corners: bool = False,
    antialias: bool = False,
    scale_factor: tuple[float, ...] = (),
) -> Any:
    """PyTorch's bicubic and antialiased resizing."""
    for axis, new in enumerate(size, start=1):
        old = ops.shape(x)[axis]
        before, after = ops.cast(old, "float32"), ops.cast(new, "float32")
        step = 1 / scale_factor[axis - 1] if scale_factor else before / after
        if scale_factor and antialias:  # an axis that keeps its length is copied
            step = ops.where(ops.equal(old, new), 1.0, step)
        if align_corners:
            step = ops.where(after > 1, (before - 1) / ops.maximum(after - 1, 1), 0.0)
        places = ops.expand_dims(ops.cast(ops.arange(new), "float32"), 1)
        centers = places * step if align_corners and not antialias else (places + 0.5) * step - 0.5
        if antialias:
            distances = ops.abs(ops.cast(ops.arange(old), "float32") - centers)
            distances /= ops.maximum(step, 1.0)
            weights = cubic_weights(distances, -0.5) if "cubic" in mode else ops.relu(1 - distances)
        else:  # a place beyond an end stands for that end
            taps = ops.floor(centers) + ops.arange(-1, 3, dtype="float32")
            sources = ops.expand_dims(ops.minimum(ops.maximum(taps, 0.0), before - 1), 2)
            is_source = ops.equal(ops.cast(sources, "int32"), ops.arange(old))
            shares = ops.expand_dims(cubic_weights(ops.abs(taps - centers), -0.75), 2)
            weights = ops.sum(ops.where(is_source, shares, 0.0), 1)
        x = mix_along(x, axis, weights)
    return x
