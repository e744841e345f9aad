"""PyTorch's many ways to move values about, read as the ops of `shape`, `indexing` and `pad`."""

import functools
import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.graph.core import Op, Size, Value
from ports.graph.orders import channels_first, channels_last
from ports.ops.activation import Activation
from ports.ops.dense import Flatten
from ports.ops.elementwise import compute, converted
from ports.ops.indexing import along, indexed, is_tensor
from ports.ops.parameters import Ints, Sizes
from ports.ops.reduce import Reduce
from ports.ops.registry import RefusedError, reads_torch
from ports.ops.shape import (
    Repeat,
    Split,
    joined,
    reshape_to_result,
    reshaped,
    swapped,
    transposed,
)
from ports.ops.sizes import arithmetic, lengths_of, product, spread
from ports.ops.torch_call import TorchCall


def _reshape(call: TorchCall, x: Value, lengths: list[Size]) -> Value:
    result = call.result
    keeps_batch = [shape[:1] for shape in x.examples] == [shape[:1] for shape in result.examples]
    pooled = x.node and isinstance(x.node.op, Reduce)
    if result.rank == 2 and x.rank > 2 and keeps_batch and not pooled:
        return call.add(Flatten(), x)
    return reshape_to_result(call, x, lambda: lengths)


@reads_torch("view", "reshape", "_unsafe_view")
def view(call: TorchCall, x: Value, *lengths: Sizes, shape: Sizes = (), size: Sizes = ()) -> Value:
    if x.dtype != call.result.dtype:
        raise RefusedError("it reads the bits of one type as another")
    return _reshape(call, x, spread(lengths or (shape or size,)))


@reads_torch("view_as", "reshape_as")
def view_as(call: TorchCall, x: Value, other: Value) -> Value:
    return _reshape(call, x, lengths_of(call, other))


@reads_torch("flatten")
def flatten(call: TorchCall, x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    lengths, start, stop = lengths_of(call, x), start_dim % x.rank, end_dim % x.rank + 1
    return _reshape(call, x, [*lengths[:start], -1, *lengths[stop:]])


@reads_torch("unflatten")
def unflatten(call: TorchCall, x: Value, dim: int, sizes: Sequence[Size]) -> Value:
    lengths, axis = lengths_of(call, x), dim % x.rank
    return _reshape(call, x, [*lengths[:axis], *sizes, *lengths[axis + 1 :]])


@reads_torch("permute")
def permute(call: TorchCall, x: Value, *axes: Ints, dims: Ints = ()) -> Value:
    return transposed(call, x, [axis % x.rank for axis in spread(axes or (dims,))])


@reads_torch("slice")
def part(
    call: TorchCall,
    x: Value,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: int = 1,
) -> Value:
    """ATen spells an open end as the largest integer."""
    stop = None if end == sys.maxsize else end
    return along(call, x, dim % x.rank, slice(start or None, stop, None if step == 1 else step))


@reads_torch("transpose", "swapaxes", "swapdims", "mT")
def transpose(call: TorchCall, x: Value, dim0: int = -1, dim1: int = -2) -> Value:
    return swapped(call, x, dim0, dim1)


@reads_torch("t", "T")
def reverse_axes(call: TorchCall, x: Value) -> Value:
    return transposed(call, x, range(x.rank)[::-1])


@reads_torch("movedim", "moveaxis")
def move_axes(call: TorchCall, x: Value, source: Ints, destination: Ints) -> Value:
    if x.rank == 0:
        return x
    return transposed(call, x, np.moveaxis(np.empty(range(x.rank)), source, destination).shape)


@reads_torch("cat", "concat", "concatenate", "stack")
def join(call: TorchCall, tensors: Sequence[Value], dim: int = 0) -> Value:
    parts = [converted(call, part, call.result.dtype) for part in tensors if 0 not in part.shape]
    stack = call.kind == "torch.stack"
    axis = dim % call.result.rank
    if stack:
        return joined(call, parts, axis, stack)
    if len(parts) < 2:
        return parts[0]
    # A list that grows, as in DenseNet, extends its last join, so that every step looks alike.
    earlier = call.made.get((axis, *parts[:-1]))
    call.made[axis, *parts] = joined(call, [earlier, parts[-1]] if earlier else parts, axis)
    return call.made[axis, *parts]


@reads_torch("chunk", "split", "split_with_sizes", "tensor_split")
def split(call: TorchCall, x: Value, *how: Any, dim: int = 0, **named: object) -> list[Value]:
    """However it was asked for, the results show how long the parts are.

    Their count is a condition of the signature, where it depends on an open size.
    """
    axis = (how[1] if how[1:] else dim) % x.rank
    lengths = tuple(result.shape[axis] or 0 for result in call.results)
    if len(lengths) == 1:
        return [x]
    even = len({result.examples for result in call.results}) == 1
    if x.shape[axis] and not all(lengths):
        parts = itertools.pairwise([0, *itertools.accumulate(lengths)])
        return [along(call, x, axis, slice(start, stop)) for start, stop in parts]
    if all(lengths) or (even and call.kind == "torch.chunk"):
        return call.add_many(Split(axis, None if even else lengths), [x], call.results)
    if call.kind == "torch.tensor_split" or not how:
        raise RefusedError("it splits off a part of open length")
    size = how[0]
    if call.kind == "torch.chunk":
        total = arithmetic(call, "+", lengths_of(call, x)[axis], arithmetic(call, "-", size, 1))
        size = arithmetic(call, "//", total, size)
    steps = size[:-1] if isinstance(size, list | tuple) else [size] * (len(lengths) - 1)
    cuts = itertools.accumulate(steps, functools.partial(arithmetic, call, "+"))
    ends = itertools.pairwise([None, *cuts, None])
    return [along(call, x, axis, slice(start, stop)) for start, stop in ends]


@reads_torch("unbind")
def unbind(call: TorchCall, x: Value, dim: int = 0) -> list[Value]:
    return call.add_many(Split(dim % x.rank, unstack=True), [x], call.results)


@reads_torch("repeat", "tile")
def repeat(call: TorchCall, x: Value, *counts: Sizes) -> Value:
    rank = call.result.rank
    given: list[Size] = spread(counts)
    x, given = indexed(call, x, [None] * (rank - x.rank)), [1] * (rank - len(given)) + given
    return x if all(count == 1 for count in given) else call.add(Repeat("repeat", tuple(given)), x)


@reads_torch("expand", "broadcast_to", "expand_as")
def expand(call: TorchCall, x: Value, *sizes: Sizes, size: Sizes = ()) -> Value:
    sizes = sizes or (size,)
    lengths: list[Size] = lengths_of(call, sizes[0]) if is_tensor(sizes[0]) else spread(sizes)
    have = (1,) * (len(lengths) - x.rank) + x.shape
    pairs = zip(lengths, have, strict=True)
    return repeat(call, x, [length if n == 1 and length != -1 else 1 for length, n in pairs])


@dataclass(frozen=True)
class RepeatEach(Op):
    """Each item along an axis, several times in a row."""

    axis: int
    repeats: int

    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        x, order = emitter.as_held(emitter.x)
        emitter.give(x.method("repeat_interleave", self.repeats, dim=order.index(self.axis)), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, order = emitter.as_held(emitter.x)
        emitter.give(tree.call("ops.repeat", x, self.repeats, axis=order.index(self.axis)), order)


@reads_torch("repeat_interleave")
def repeat_each(call: TorchCall, x: Value, repeats: Size, dim: int) -> Value:
    if not isinstance(repeats, int):
        raise RefusedError("the count of its repeats is a tensor")
    return call.add(RepeatEach(dim % x.rank, repeats), x)


@reads_torch("pixel_shuffle", "pixel_unshuffle")
def pixel_shuffle(call: TorchCall, x: Value, factor: int) -> Value:
    if x.rank != 4:
        raise RefusedError("it shuffles pixels of something other than a batch of images")
    x = transposed(call, x, channels_last(4))
    batch, rows, columns, channels = lengths_of(call, x)
    if call.kind == "torch.pixel_shuffle":
        channels = arithmetic(call, "//", channels, factor**2)
        x = reshaped(call, x, [batch, rows, columns, channels, factor, factor])
        x = transposed(call, x, (0, 1, 4, 2, 5, 3))
        rows, columns = (arithmetic(call, "*", side, factor) for side in (rows, columns))
    else:
        rows, columns = (arithmetic(call, "//", side, factor) for side in (rows, columns))
        x = reshaped(call, x, [batch, rows, factor, columns, factor, channels])
        x, channels = transposed(call, x, (0, 1, 3, 5, 2, 4)), product(call, (channels, factor**2))
    return transposed(call, reshaped(call, x, [batch, rows, columns, channels]), channels_first(4))


@reads_torch("channel_shuffle")
def channel_shuffle(call: TorchCall, x: Value, groups: int) -> Value:
    x = transposed(call, x, channels_last(x.rank))
    *rest, channels = lengths = lengths_of(call, x)
    x = reshaped(call, x, [*rest, groups, arithmetic(call, "//", channels, groups)])
    return transposed(
        call, reshaped(call, swapped(call, x, -1, -2), lengths), channels_first(len(lengths))
    )


@reads_torch("copy")
def copy(call: TorchCall, x: Value, other: Value) -> Value:
    if other.shape != x.shape:
        return compute(call, "SelectV2", True, other, x)  # which broadcasts it
    return converted(call, other, x.dtype)


@reads_torch("glu")
def gated(call: TorchCall, x: Value, dim: int = -1) -> Value:
    values, gates = call.add_many(Split(dim % x.rank), [x], [call.result] * 2)
    return compute(call, "Mul", values, call.add(Activation("sigmoid"), gates))
