"""TensorFlow's convolutions, as a custom layer calls them with a kernel of its own."""

import dataclasses
from dataclasses import dataclass

from ports.graph.core import Node, Size, Unsupported, Value
from ports.ops.conv import FullConvTranspose, FunctionalConv, transposed_in_full
from ports.ops.indexing import ALL, Index, along
from ports.ops.pad import padded_in_mode
from ports.ops.registry import Call, RefusedError, is_last, numbers, reads, sizes
from ports.ops.sizes import OPERATORS, Arithmetic, Length
from ports.ops.windows import Pads

TRIAL_LENGTHS = (100, 101, 103)  # of an open axis, to learn what is cropped from a result


def _spatial(data_format: str) -> slice:
    return slice(1, -1) if is_last(data_format) else slice(2, None)


def _kernel_size(kernel: Value) -> tuple[int, ...]:
    if None in kernel.shape:
        raise RefusedError("it convolves with a kernel of open size")
    return tuple(length or 0 for length in kernel.shape[:-2])


def _pairs(flat: list[Size]) -> tuple[tuple[Size, Size], ...]:
    return tuple(zip(flat[::2], flat[1::2], strict=True))


@reads("tf.Conv2D", "tf.Conv3D", "tf.DepthwiseConv2dNative", ignored=("use_cudnn_on_gpu",))
def conv(
    call: Call,
    *,
    strides: list[int],
    padding: str,
    data_format: str,
    dilations: list[int],
    explicit_paddings: list[int] | None = None,
) -> Value:
    (x, kernel), spatial = call.inputs, _spatial(data_format)
    pads: str | Pads = padding.lower()
    if explicit_paddings:
        pads = tuple(zip(explicit_paddings[::2], explicit_paddings[1::2], strict=True))[spatial]
    window = _kernel_size(kernel), tuple(strides[spatial]), tuple(dilations[spatial]), pads
    op = FunctionalConv(is_last(data_format), *window, "Depthwise" in call.kind)
    if op.channels(x) is None:
        raise RefusedError("it convolves an open count of channels")
    return call.add(op, x, kernel)


# TensorFlow has no convolution of one axis. It gives the input a height of one, and takes it away.


def _without_new_axis(value: Value, axis: int) -> Value | None:
    """The tensor that this is, but for a new axis."""
    match value.node:
        case Node(Index(items), [x]) if items == (*[ALL] * axis, None, *[ALL] * (x.rank - axis)):
            return x
    return None


def along_one_axis(call: Call, y: Value) -> Value | None:
    """`y` made anew by a convolution of one axis, if that is what it is."""
    match y.node:
        case Node(Index(items), [Value(node=Node(op, [image, kernel]))]) if image.rank == 4:
            pass
        case _:
            return None
    if not isinstance(op, FunctionalConv) or kernel.shape[0] != 1:
        return None
    height = 1 if op.channels_last else 2
    x = _without_new_axis(image, height)
    if x is None or items != (*[ALL] * height, 0, *[ALL] * (3 - height)):
        return None
    if not isinstance(op.padding, str) and any(op.padding[0]):
        return None
    padding = op.padding if isinstance(op.padding, str) else op.padding[1:]
    window = op.size[1:], op.strides[1:], op.dilation[1:], padding
    op = FunctionalConv(op.channels_last, *window, op.depthwise)
    return call.add(op, x, _first_row(call, kernel), shape=y.shape)


def _first_row(call: Call, kernel: Value) -> Value:
    if kernel.constant is not None:
        return dataclasses.replace(Value.of(kernel.constant[0]), name=kernel.name)
    return _without_new_axis(kernel, 0) or along(call, kernel, 0, 0)


# It dilates a convolution by moving every n-th pixel to an image of its own, and back afterwards.


@dataclass(frozen=True)
class Interleaved(Unsupported):
    """Stands between the two moves, and is gone once they are read as a dilation."""

    blocks: tuple[int, ...]
    pads: tuple[tuple[Size, Size], ...]


NO_DILATION = "it moves pixels between the batch and the image, other than to dilate a convolution"


@reads("tf.SpaceToBatchND")
def space_to_batch(call: Call) -> Value:
    x, blocks, pads = call.inputs
    return call.add(Interleaved(NO_DILATION, tuple(numbers(blocks)), _pairs(sizes(pads))), x)


@reads("tf.BatchToSpaceND")
def batch_to_space(call: Call) -> Value:
    y, blocks, crops = call.inputs
    match (along_one_axis(call, y) or y).node:
        case Node(FunctionalConv() as op, [Value(node=Node(Interleaved() as moved, [x])), kernel]):
            pass
        case _:
            raise RefusedError(NO_DILATION)
    rank = len(op.size)
    is_plain = op.padding == "valid" and {*op.strides, *op.dilation} == {1}
    is_spatial = len(moved.blocks) == (rank if op.channels_last else rank + 1)
    if not (is_plain and is_spatial and moved.blocks == tuple(numbers(blocks))):
        raise RefusedError(NO_DILATION)
    ends = zip(moved.pads[-rank:], _pairs(sizes(crops))[-rank:], strict=True)
    pads = tuple((_less(pad[0], crop[0]), _less(pad[1], crop[1])) for pad, crop in ends)
    return call.add(dataclasses.replace(op, dilation=moved.blocks[-rank:], padding=pads), x, kernel)


def _less(pad: Size, crop: Size) -> int:
    """What is left of a padding, a part of which was only to make the blocks fit."""
    if isinstance(pad, int) and isinstance(crop, int) and pad >= crop:
        return pad - crop
    if pad is crop:
        return 0
    match pad:
        case Value(node=Node(Arithmetic("+", (int(own), extra)))) if extra is crop:
            return own
    raise RefusedError(NO_DILATION)


@reads("tf.Conv2DBackpropInput", "tf.Conv3DBackpropInputV2", ignored=("use_cudnn_on_gpu",))
def conv_transpose(
    call: Call,
    *,
    strides: list[int],
    padding: str,
    data_format: str,
    dilations: list[int],
    explicit_paddings: list[int] | None = None,
) -> Value:
    (shape, kernel, x), spatial = call.inputs, _spatial(data_format)
    op = FullConvTranspose(is_last(data_format), tuple(strides[spatial]), tuple(dilations[spatial]))
    if sizes(shape)[-1 if op.channels_last else 1] != kernel.shape[-2] or shape.shape != (x.rank,):
        raise RefusedError("its transposed convolution has groups")
    pads = [(0, 0)] * x.rank
    rows = zip(range(x.rank)[spatial], _kernel_size(kernel), op.strides, op.dilation, strict=True)
    for axis, size, stride, gap in rows:
        lengths = [x.shape[axis]] if x.shape[axis] else TRIAL_LENGTHS
        asked = sizes(shape)[axis]
        spares = {(n - 1) * stride + (size - 1) * gap + 1 - _at(asked, x, axis, n) for n in lengths}
        if len(spares) > 1:
            raise RefusedError(UNFOLLOWED)
        spare = spares.pop()
        before = max(spare, 0) // 2 if padding == "SAME" else 0
        if explicit_paddings:
            before = explicit_paddings[2 * axis]
        pads[axis] = -before, before - spare
    return padded_in_mode(call, transposed_in_full(call, op, x, kernel), pads)


UNFOLLOWED = "the size of its transposed convolution's result does not follow from its input's"


def _at(size: Size, x: Value, axis: int, length: int) -> int:
    """A size that is computed from an axis of `x`, where that has this length."""
    match size:
        case int():
            return size
        case Value(node=Node(Arithmetic(sign, (a, b)))) if sign in ("+", "-", "*"):
            return OPERATORS[sign](_at(a, x, axis, length), _at(b, x, axis, length))
        case Value(node=Node(Length(place), [measured])):
            is_before_height = measured in (_without_new_axis(x, 1), _without_new_axis(x, 2))
            if (measured is x and place == axis) or (is_before_height and place == axis - 1):
                return length
    raise RefusedError(UNFOLLOWED)
