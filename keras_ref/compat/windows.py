"""Sliding windows that Keras lacks. Images have their channels last."""

from typing import Any

import numpy as np
from keras import ops


def sliding_windows(x: Any, axis: int, size: int, step: int, dilation: int = 1) -> Any:
    """The axis becomes two: the windows, and the places within each."""
    count = (ops.shape(x)[axis] - (size - 1) * dilation - 1) // step + 1
    starts = ops.expand_dims(ops.arange(count) * step, 1)
    return ops.take(x, starts + ops.arange(size) * dilation, axis)


def overlap_add(frames: Any, step: int, dilation: int = 1) -> Any:
    """Add up (..., count, size) frames into one signal, each `step` after the one before."""
    *outer, count, size = ops.shape(frames)
    extent = (size - 1) * dilation + 1
    hops = -(-extent // step)
    if dilation > 1:
        frames = ops.pad(ops.reshape(frames, (-1, 1)), [(0, 0), (0, dilation - 1)])
    frames = ops.reshape(frames, (-1, count, size * dilation))[:, :, :extent]
    frames = ops.pad(frames, [(0, 0), (0, 0), (0, hops * step - extent)])
    signal: Any = 0
    for hop, part in enumerate(ops.split(frames, hops, axis=2)):
        signal += ops.pad(part, [(0, 0), (hop, hops - 1 - hop), (0, 0)])
    length = (count - 1) * step + extent
    signal = ops.reshape(signal, (-1, (count + hops - 1) * step))[:, :length]
    return ops.reshape(signal, (*outer, length))


def conv_in_groups(x: Any, kernel: Any, strides: tuple[int, ...], dilation: tuple[int, ...]) -> Any:
    """A grouped convolution whose count of groups may be open, as with one for each example."""
    *window, depth, _ = kernel.shape
    groups = ops.shape(x)[-1] // depth
    total: Any = 0
    for tap in np.ndindex(*window):
        axes = zip(tap, window, strides, dilation, strict=True)
        cuts = [slice(i * gap, (i + 1 - size) * gap or None, step) for i, size, step, gap in axes]
        pixels = x[(slice(None), *cuts)]
        rows = ops.reshape(pixels, (-1, groups, depth))
        weights = ops.reshape(kernel[tap], (depth, groups, -1))
        total += ops.einsum("ngc,cgo->ngo", rows, weights)
    return ops.reshape(total, (*ops.shape(pixels)[:-1], ops.shape(kernel)[-1]))
