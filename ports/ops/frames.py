"""Cutting an axis into overlapping frames, and adding such frames up again."""

from dataclasses import dataclass

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import Role
from ports.codegen.tree import axis_numbers, compact, omit_if_default
from ports.graph.core import Op, Size, Value
from ports.graph.orders import channels_last, without, written_axis
from ports.ops.function import called
from ports.ops.indexing import with_new_axis
from ports.ops.pad import padded, padded_in_mode, pads_along
from ports.ops.parameters import Ints, Sizes
from ports.ops.registry import Call, RefusedError, reads, reads_torch
from ports.ops.shape import reshaped, transposed
from ports.ops.sizes import arithmetic, lengths_of, product
from ports.ops.torch_call import TorchCall
from ports.ops.windows import per_axis

DEFAULTS = {"dilation": 1, "padding": 0, "stride": 1}  # of `F.fold` and `F.unfold`


@dataclass(frozen=True)
class Frames(Op):
    """The axis becomes two: the frames, and the places within each."""

    axis: int
    size: int
    step: int
    dilation: int = 1

    is_pure = True

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def _held(self, emitter: Emitter) -> tuple[tree.Expression, int, list[int]]:
        """The input, the place of the axis in it, and its order as the result numbers its axes."""
        x, order = emitter.as_held(emitter.x)
        return x, order.index(self.axis), [a + 1 if a > self.axis else a for a in order]

    def to_torch(self, emitter: Emitter) -> None:
        x, place, order = self._held(emitter)
        dim = axis_numbers([written_axis(place, len(order))])
        code = x.method("unfold", *dim, self.extent, self.step)
        if self.dilation > 1:
            code = code[..., :: self.dilation]
        emitter.give(code, (*order, self.axis + 1))

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, place, order = self._held(emitter)
        order.insert(place + 1, self.axis + 1)
        (axis,) = axis_numbers([place])
        dilation = omit_if_default(self.dilation, 1)
        code = tree.call(
            "sliding_windows", x, axis=axis, size=self.size, step=self.step, dilation=dilation
        )
        emitter.give(code, tuple(order), role=Role.HELPER)


@dataclass(frozen=True)
class OverlapAdd(Op):
    """This axis and the next, as `Frames` gives them, become one."""

    axis: int
    step: int
    dilation: int = 1

    is_pure = True
    title = "overlap_add_layer"

    def to_torch(self, emitter: Emitter) -> None:
        pair = self.axis, self.axis + 1
        order = (*(axis for axis in emitter.order(emitter.x) if axis not in pair), *pair)
        dilation = omit_if_default(self.dilation, 1)
        code = tree.call("overlap_add", emitter.get(emitter.x, order), self.step, dilation=dilation)
        emitter.give(code, without(order, pair[1:]), role=Role.HELPER)

    to_keras = to_torch  # the helpers have one name in both


def framed(call: Call, x: Value, op: Frames) -> Value:
    length = x.shape[op.axis]
    count = None if length is None else (length - op.extent) // op.step + 1
    if count is not None and count < 1:
        raise RefusedError("its frames are longer than its input")
    shape = (*x.shape[: op.axis], count, op.size, *x.shape[op.axis + 1 :])
    return call.add(op, x, shape=shape, dtype=x.dtype)


def overlap_added(call: Call, x: Value, op: OverlapAdd) -> Value:
    count, size = x.shape[op.axis : op.axis + 2]
    if size is None:
        raise RefusedError("it adds up frames of open length")
    length = None if count is None else (count - 1) * op.step + (size - 1) * op.dilation + 1
    shape = (*x.shape[: op.axis], length, *x.shape[op.axis + 2 :])
    return call.add(op, x, shape=shape, dtype=x.dtype)


@reads("signal.frame")
def frame(
    call: Call, *, frame_length: int, frame_step: int, pad_end: bool, pad_value: float, axis: int
) -> Value:
    x, axis = call.x, axis % call.x.rank
    if pad_end:  # so that a frame starts at every step
        length = lengths_of(call, x)[axis]
        in_last_step = arithmetic(call, "%", arithmetic(call, "-", length, 1), frame_step)
        missing = arithmetic(call, "-", frame_length - 1, in_last_step)
        if frame_length < frame_step:
            missing = arithmetic(call, "max", missing, 0)
        x = padded(call, x, pads_along(x, axis, 0, missing), value=float(pad_value))
    if x.constant is not None:
        starts = np.arange(0, x.shape[axis] - frame_length + 1, frame_step)
        return Value.of(x.constant.take(starts[:, None] + np.arange(frame_length), axis))
    return framed(call, x, Frames(axis, frame_length, frame_step))


@reads("signal.overlap_and_add")
def overlap_and_add(call: Call, *, frame_step: int) -> Value:
    return overlap_added(call, call.x, OverlapAdd(call.x.rank - 2, frame_step))


@reads("nn.unfold", "nn.fold")
def keras_fold(
    call: Call,
    *,
    kernel_size: Ints,
    dilation: Ints,
    padding: Ints,
    stride: Ints,
    output_size: Ints | None = None,
) -> Value:
    """Those of `keras.ops`, which are PyTorch's."""
    given = {"output_size": output_size, "kernel_size": kernel_size}
    given |= {"dilation": dilation, "padding": padding, "stride": stride}
    options = {name: compact(per_axis(item, 2)) for name, item in given.items() if item is not None}
    options = {name: item for name, item in options.items() if item != DEFAULTS.get(name)}
    return called(call, call.kind.replace("nn.", "F."), call.x, **options)


def _fixed(*numbers: object) -> None:
    if any(isinstance(number, Value) for number in numbers):
        raise RefusedError("its window depends on an open size")


@reads_torch("unfold")
def unfold(call: TorchCall, x: Value, *args: object, **kwargs: object) -> Value:
    """Two functions have this name. The tensor's method adds an axis."""
    function = unfold_axis if call.result.rank == x.rank + 1 else unfold_image
    return function(call, x, *args, **kwargs)  # type: ignore[arg-type]


def unfold_axis(call: TorchCall, x: Value, dimension: int, size: int, step: int) -> Value:
    _fixed(dimension, size, step)
    if not x.rank:
        return with_new_axis(call, x, 0)
    axis = dimension % x.rank
    frames = framed(call, x, Frames(axis, size, step))
    return transposed(call, frames, channels_last(frames.rank, axis + 1))


def _image_frames(
    first_axis: int, kernel_size: Ints, dilation: Ints, stride: Ints
) -> tuple[Frames, Frames]:
    """For the rows, and for the columns once the rows have become two axes."""
    rows, columns = zip(
        *(per_axis(item, 2) for item in (kernel_size, stride, dilation)), strict=True
    )
    _fixed(*rows, *columns)
    return Frames(first_axis, *rows), Frames(first_axis + 2, *columns)


def unfold_image(
    call: TorchCall,
    x: Value,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints = 0,
    stride: Ints = 1,
) -> Value:
    first = x.rank - 2
    x = padded(call, x, [*[(0, 0)] * first, *((n, n) for n in per_axis(padding, 2))])
    for op in _image_frames(first, kernel_size, dilation, stride):
        x = framed(call, x, op)
    x = transposed(call, x, (*range(first), first + 1, first + 3, first, first + 2))
    lengths = lengths_of(call, x)
    features, places = product(call, lengths[-5:-2]), product(call, lengths[-2:])
    return reshaped(call, x, [*lengths[:-5], features, places])


@reads_torch("fold")
def fold(
    call: TorchCall,
    x: Value,
    output_size: Sizes,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints = 0,
    stride: Ints = 1,
) -> Value:
    first = x.rank - 1
    frames = _image_frames(first, kernel_size, dilation, stride)
    pads = per_axis(padding, 2)
    _fixed(*pads)
    lengths: tuple[Size, ...] = per_axis(output_size, 2)
    sides = zip(lengths, pads, frames, strict=True)
    rooms = [arithmetic(call, "-", size, op.extent - 2 * pad) for size, pad, op in sides]
    steps = (arithmetic(call, "//", room, op.step) for room, op in zip(rooms, frames, strict=True))
    counts = [arithmetic(call, "+", count, 1) for count in steps]

    *batch, features, _ = lengths_of(call, x)
    window = [op.size for op in frames]
    channels = arithmetic(call, "//", features, product(call, window))
    x = reshaped(call, x, [*batch, channels, *window, *counts])
    x = transposed(call, x, (*range(first), first + 2, first, first + 3, first + 1))
    ends: list[tuple[Size, Size]] = [(0, 0)] * first
    for axis, op, room, pad in zip((first, first + 1), frames, rooms, pads, strict=True):
        x = overlap_added(call, x, OverlapAdd(axis, op.step, op.dilation))
        unreached = arithmetic(call, "%", room, op.step) if op.step > 1 else 0
        ends.append((-pad, arithmetic(call, "-", unreached, pad)))
    return padded_in_mode(call, x, ends)
