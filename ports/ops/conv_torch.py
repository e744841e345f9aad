"""PyTorch's convolutions. One whose kernel is a parameter of its own becomes a stock layer."""

import dataclasses

from ports.graph import mapping
from ports.graph.core import Size, Value
from ports.ops.conv import (
    Conv,
    ConvInOpenGroups,
    ConvTranspose,
    FullConvTranspose,
    FunctionalConv,
    transposed_in_full,
)
from ports.ops.elementwise import compute
from ports.ops.frames import OverlapAdd, overlap_added
from ports.ops.indexing import ALL, Flip, indexed, with_new_axis
from ports.ops.pad import absorbing_pad, padded, padded_in_mode
from ports.ops.parameters import Ints
from ports.ops.registry import RefusedError, ranks, reads_torch
from ports.ops.shape import reshaped, swapped, transposed
from ports.ops.sizes import arithmetic, lengths_of
from ports.ops.torch_call import TorchCall
from ports.ops.unbatched import batch_is_optional
from ports.ops.windows import Window, per_axis

UNPADDED = [(0, 0), (0, 0)]  # the batch and the channels


def _window(weight: Value, stride: Ints, padding: Ints | str, dilation: Ints) -> Window:
    size, rank = tuple(length or 0 for length in weight.shape[2:]), weight.rank - 2
    pads = padding if isinstance(padding, str) else tuple((n, n) for n in per_axis(padding, rank))
    window = Window(False, size, per_axis(stride, rank), per_axis(dilation, rank), pads)
    if not all(size) or any(isinstance(part, Value) for part in window.parts()):
        raise RefusedError("its kernel, stride or padding depends on an open size")
    return window


def _with_bias(call: TorchCall, y: Value, bias: Value | None) -> Value:
    if bias is None:
        return y
    return compute(call, "AddV2", y, indexed(call, bias, [ALL, *[None] * (y.rank - 2)]))


def _in_keras_layout(call: TorchCall, weight: Value, depthwise: bool = False) -> Value:
    return transposed(call, weight, (*range(2, weight.rank), *((0, 1) if depthwise else (1, 0))))


@reads_torch(*ranks("conv{}d"))
@batch_is_optional
def conv(
    call: TorchCall,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: Size = 1,
) -> Value:
    window, x = absorbing_pad(_window(weight, stride, padding, dilation), x, uneven=True)
    if isinstance(groups, Value) or None in (x.shape[1], *weight.shape):
        return _with_bias(call, _in_open_groups(call, window, x, weight), bias)
    strides, shape, bias = window.strides, call.result.shape, call.unless_idle(bias, 0, weight)
    # Keras cannot stride a dilated window, so that takes every place and then skips.
    skips = max(strides) > 1 and max(window.dilation) > 1
    if skips:
        window = dataclasses.replace(window, strides=(1,) * len(strides))
        sides = zip(x.shape[2:], window.pads(x) or (), window.extents, strict=True)
        shape = (*shape[:2], *(n and n + sum(pads) - extent + 1 for n, pads, extent in sides))
    fields = window.channels_last, window.size, window.strides, window.dilation, window.padding
    depthwise = 1 < groups == x.shape[1] and x.rank < 5 and len({*window.strides}) == 1
    own_bias = bias if call.owns(weight, bias) else None
    if call.owns(weight):
        kept = (*window.size, groups, (weight.shape[0] or 0) // groups)
        kernel = call.take(
            weight, mapping.depthwise_kernel(kept) if depthwise else mapping.kernel(x.rank)
        )
        y = call.add(Conv(*fields, kernel, call.take_any(own_bias), depthwise), x, shape=shape)
    else:
        if depthwise and weight.shape[0] != groups:
            weight = reshaped(
                call, weight, [groups, (weight.shape[0] or 0) // groups, *window.size]
            )
        moved = _in_keras_layout(call, weight, depthwise)
        y = call.add(FunctionalConv(*fields, depthwise), x, moved, shape=shape)
    if skips:
        y = indexed(call, y, [ALL, ALL, *(slice(None, None, step) for step in strides)])
    return _with_bias(call, y, None if own_bias else bias)


def _in_open_groups(call: TorchCall, window: Window, x: Value, weight: Value) -> Value:
    if weight.shape[1] is None:
        raise RefusedError("each of its groups has an open count of channels")
    x = padded(call, x, [*UNPADDED, *(window.pads(x) or ())])
    op = ConvInOpenGroups(False, window.size, window.strides, window.dilation, "valid", False)
    return call.add(op, x, _in_keras_layout(call, weight))


@reads_torch(*ranks("conv_transpose{}d"))
@batch_is_optional
def conv_transpose(
    call: TorchCall,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: Size = 1,
    dilation: Ints = 1,
) -> Value:
    window, extras = (
        _window(weight, stride, padding, dilation),
        per_axis(output_padding, x.rank - 2),
    )
    if any(isinstance(extra, Value) for extra in extras):
        raise RefusedError("its output_padding depends on an open size")
    bias = call.unless_idle(bias, 0, weight)
    crops = tuple(
        (p, p - extra) for (p, _), extra in zip(window.pads(x) or (), extras, strict=True)
    )
    is_dilated = max(window.dilation) > 1
    if groups == 1 and call.owns(weight) and not (is_dilated and max(window.strides) > 1):
        own_bias = bias if call.owns(weight, bias) else None
        kernel = call.take(weight, mapping.kernel(x.rank))
        fields = False, window.size, window.strides, window.dilation, crops
        y = call.add(ConvTranspose(*fields, kernel, call.take_any(own_bias), extras), x)
        return _with_bias(call, y, None if own_bias else bias)
    if groups == 1 and not is_dilated:
        op = FullConvTranspose(False, window.strides, window.dilation)
        y = transposed_in_full(call, op, x, _in_keras_layout(call, weight))
        y = padded_in_mode(call, y, [*UNPADDED, *((-a, -b) for a, b in crops)])
        return _with_bias(call, y, bias)

    # Keras has no groups here. The same is a plain convolution of the input, spread out with zeros.
    for axis, step in enumerate(window.strides, start=2):
        if step > 1:
            x = overlap_added(call, with_new_axis(call, x, axis + 1), OverlapAdd(axis, step))
    pads = ((n - 1 - a, n - 1 - b) for n, (a, b) in zip(window.extents, crops, strict=True))
    x = padded_in_mode(call, x, [*UNPADDED, *pads])
    return conv(call, x, _turned_round(call, weight, groups), bias, 1, 0, dilation, groups)


def _turned_round(call: TorchCall, weight: Value, groups: Size) -> Value:
    """Flipped, and with the inputs and the outputs of each group swapped."""
    channels, filters, *size = lengths_of(call, weight)
    depth = _per_group(call, weight, channels, groups)
    weight = call.add(Flip(tuple(range(2, weight.rank))), weight, shape=weight.shape)
    if groups == 1:
        return swapped(call, weight, 0, 1)
    if depth == filters == 1:
        return weight
    weight = swapped(call, reshaped(call, weight, [groups, depth, filters, *size]), 1, 2)
    return reshaped(call, weight, [arithmetic(call, "*", groups, filters), depth, *size])


def _per_group(call: TorchCall, weight: Value, channels: Size, groups: Size) -> Size:
    """A fixed number also where both are open, as the traces show it. Any other would raise."""
    if isinstance(groups, int):
        return arithmetic(call, "//", channels, groups)
    filters = weight.shape[1] or 0
    examples = zip(weight.examples, call.result.examples, strict=False)
    depths = {shape[0] * filters // result[1] for shape, result in examples}
    if len(depths) != 1 or not filters:
        raise RefusedError("each of its groups has an open count of channels")
    return depths.pop()
