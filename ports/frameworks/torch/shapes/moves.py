"""Sizes after functions that keep, broadcast, reshape, split or index axes."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ports.frameworks.structures import flatten
from ports.frameworks.torch.shapes.rules import (
    ONE,
    ZERO,
    Amount,
    Amounts,
    Context,
    Operand,
    Sizes,
    rule,
)
from ports.graph.formulas import BATCH, Formula
from ports.ops.parameters import Ints
from ports.ops.sizes import spread, whole_if_possible

KEEP_THE_SHAPE = """
    relu relu6 hardtanh hardswish hardsigmoid silu gelu sigmoid tanh softmax log_softmax dropout
    batch_norm layer_norm group_norm contiguous clone to float detach roll flip setitem neg exp
"""


@rule(*KEEP_THE_SHAPE.split(), takes_scalars=True)
def same(context: Context, x: Operand, *args: object, **kwargs: object) -> Sizes:
    return x.sizes


@rule("add", "sub", "rsub", "mul", "div", "masked_fill", takes_scalars=True)
def broadcast(context: Context, *args: object, **kwargs: object) -> Sizes:
    shapes = (item.sizes[::-1] for item in flatten((args, kwargs)) if isinstance(item, Operand))
    result = []
    for column in itertools.zip_longest(*shapes, fillvalue=ONE):
        sizes = [size for size in column if size != ONE] or [ONE]
        fixed = [size for size in sizes if size.constant is not None]
        result.append(fixed[0] if fixed else functools.reduce(context.larger, sizes))
    return tuple(result[::-1])


@rule("linear")
def linear(context: Context, x: Operand, weight: Operand, bias: Operand | None = None) -> Sizes:
    return x.with_axis(-1, *weight.sizes[:-1])


@rule("embedding")
def embedding(
    context: Context, x: Operand, weight: Operand, *args: object, **kwargs: object
) -> Sizes:
    ids, table = (x, weight) if "int" in x.dtype else (weight, x)  # `torch.embedding` swaps them
    return *ids.sizes, *table.sizes[1:]


@rule("view", "reshape")
def view(
    context: Context, x: Operand, *sizes: Amounts, shape: Amounts = (), size: Amounts = ()
) -> Sizes | None:
    asked: list[Amount] = spread(sizes or (shape or size,))
    if all(isinstance(length, int | np.integer | Formula) for length in asked):
        return _completed(x.sizes, asked)
    return None


def _completed(sizes: Sizes, asked: Sequence[Amount]) -> Sizes:
    """With what is left of `sizes` in place of -1."""
    if -1 not in asked:
        return tuple(map(Formula.of, asked))
    rest = _product(sizes) // _product([size for size in asked if size != -1])
    return tuple(rest if size == -1 else Formula.of(size) for size in asked)


def _product(sizes: Sequence[Amount]) -> Formula:
    return math.prod(map(Formula.of, sizes), start=ONE)


@rule("view_as", "reshape_as")
def view_as(context: Context, x: Operand, other: Operand) -> Sizes:
    return other.sizes


@rule("flatten", "ravel")
def flattened(context: Context, x: Operand, start_dim: int = 0, end_dim: int = -1) -> Sizes:
    start, stop = start_dim % x.rank, end_dim % x.rank + 1
    return *x.sizes[:start], _product(x.sizes[start:stop]), *x.sizes[stop:]


@rule("unflatten")
def unflatten(context: Context, x: Operand, dim: int, sizes: Sequence[Amount]) -> Sizes:
    return x.with_axis(dim, *_completed((x.sizes[dim],), sizes))


@rule("permute")
def permute(context: Context, x: Operand, *axes: Ints, dims: Ints = ()) -> Sizes:
    return tuple(x.sizes[axis] for axis in spread(axes or (dims,)))


@rule("squeeze")
def squeeze(context: Context, x: Operand, *dims: Ints, dim: Ints | None = None) -> Sizes:
    given = spread(dims if dim is None else (dim,)) if dims or dim is not None else range(x.rank)
    asked = [axis % x.rank for axis in given]
    gone = [axis for axis in asked if context.sample(x.sizes[axis]) == 1]
    for axis in asked:
        # A bare `squeeze()` drops a batch of one by accident. The port keeps that axis, and its
        # values are verified on one row.
        is_the_batch = not dims and dim is None and x.sizes[axis] == Formula.of(BATCH)
        if axis in gone or not is_the_batch:
            context.require(x.sizes[axis], "==" if axis in gone else "!=", 1)
    return tuple(size for axis, size in enumerate(x.sizes) if axis not in gone)


@rule("cat", "concat", "concatenate")
def concatenate(context: Context, tensors: Sequence[Operand], dim: int = 0) -> Sizes:
    parts = [part for part in tensors if part.sizes != (ZERO,)]
    return parts[0].with_axis(dim, sum((part.sizes[dim] for part in parts), ZERO))


@rule("unbind")
def unbind(context: Context, x: Operand, dim: int = 0) -> list[Sizes]:
    context.require(x.sizes[dim], "==", len(context.shapes))
    return [x.with_axis(dim)] * len(context.shapes)


@rule("split", "split_with_sizes")
def split(context: Context, x: Operand, size: Amounts, dim: int = 0) -> list[Sizes]:
    if isinstance(size, list | tuple):
        return [x.with_axis(dim, length) for length in size]
    whole = len(context.shapes) - 1
    last = x.sizes[dim] - Formula.of(size) * whole
    context.require(last, ">", 0)
    context.require(last, "<=", size)
    return [x.with_axis(dim, length) for length in [*[size] * whole, last]]


@rule("chunk")
def chunk(context: Context, x: Operand, chunks: Amount, dim: int = 0) -> list[Sizes]:
    return split(context, x, x.sizes[dim].divided_up(chunks), dim)


@rule("glu")
def gated(context: Context, x: Operand, dim: int = -1) -> Sizes:
    return x.with_axis(dim, x.sizes[dim] // 2)


@rule("repeat", "tile")
def repeat(context: Context, x: Operand, *counts: Amounts) -> Sizes:
    given: list[Amount] = spread(counts)
    pairs = itertools.zip_longest(x.sizes[::-1], given[::-1], fillvalue=ONE)
    return tuple(size * count for size, count in pairs)[::-1]


@rule("repeat_interleave")
def repeat_each(
    context: Context, x: Operand, repeats: Amount | Operand, dim: int | None
) -> Sizes | None:
    if dim is None:
        return None
    if not isinstance(repeats, Operand):
        return x.with_axis(dim, x.sizes[dim] * repeats)
    # Counts that are not constants are refused when the call is read.
    return None if x.sizes[dim].constant is None else x.with_axis(dim, context.shapes[0][dim])


@rule("expand", "broadcast_to", "expand_as")
def expand(context: Context, x: Operand, first: Amounts | Operand, *sizes: Amounts) -> Sizes:
    asked: Sequence[Amount] = first.sizes if isinstance(first, Operand) else spread((first, *sizes))
    have = (ONE,) * (len(asked) - x.rank) + x.sizes
    result = tuple(
        old if new == -1 else Formula.of(new) for old, new in zip(have, asked, strict=True)
    )
    for old, new in zip(have, result, strict=True):
        if old.constant is None and context.sample(old) == context.sample(new):
            context.require(old, "==", new)  # at a length of 1 it would be repeated
    return result


@rule("pixel_shuffle", "pixel_unshuffle")
def pixel_shuffle(context: Context, x: Operand, factor: int) -> Sizes:
    *batch, channels, rows, columns = x.sizes
    if context.name == "pixel_shuffle":
        return *batch, channels // factor**2, rows * factor, columns * factor
    return *batch, channels * factor**2, rows // factor, columns // factor


@rule("pad")
def pad(
    context: Context, x: Operand, pad: Sequence[Amount], mode: str = "", value: object = None
) -> Sizes:
    sizes = list(x.sizes)
    for place, amount in enumerate(pad):
        sizes[-1 - place // 2] += amount
    return tuple(sizes)


@rule("arange")
def arange(context: Context, *bounds: Any, **options: object) -> Sizes | None:
    if not bounds or options.keys() & {"start", "end", "step"}:
        return None
    bounds = tuple(map(whole_if_possible, bounds))
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if any(isinstance(bound, float) for bound in bounds):
        return None
    return (-((Formula.of(start) - stop) // step),)


@rule("narrow")
def narrow(context: Context, x: Operand, dim: int, start: Amount, length: Amount) -> Sizes:
    return x.with_axis(dim, length)


@rule("diff")
def differences(
    context: Context,
    x: Operand,
    n: int = 1,
    dim: int = -1,
    prepend: Operand | None = None,
    append: Operand | None = None,
) -> Sizes:
    length = sum((part.sizes[dim] for part in (prepend, x, append) if part), ZERO)
    return x.with_axis(dim, context.larger(length - n, 0))


@rule("getitem", takes_scalars=True)
def get_item(context: Context, x: Operand, index: object) -> Sizes | None:
    items = [_index(item) for item in (index if isinstance(index, tuple) else [index])]
    if any(isinstance(item, bool) or getattr(item, "dtype", "") == "bool" for item in items):
        return None
    place = items.index(...) if ... in items else len(items)
    items[place : place + 1] = []
    items[place:place] = [slice(None)] * (x.rank + items.count(None) - len(items))
    axes, sizes, tensors, places = iter(x.sizes), list[Formula](), [], set()
    for item in items:
        size = ONE if item is None else next(axes)
        if isinstance(item, slice):
            if any(isinstance(end, Operand) for end in (item.start, item.stop, item.step)):
                return None
            sizes.append(_sliced(context, size, item))
        elif item is None:
            sizes.append(size)
        elif isinstance(item, Operand) and item.rank:
            tensors.append(item)
            places.add(len(sizes))
    place = places.pop() if len(places) == 1 else 0  # indices that stand apart come first
    return *sizes[:place], *broadcast(context, *tensors), *sizes[place:]


def _index(item: object) -> object:
    if not isinstance(item, list | tuple | range | np.ndarray):
        return item
    array = np.asarray(item)
    return Operand(tuple(map(Formula.of, array.shape)), array.dtype.name)


def _sliced(context: Context, size: Formula, item: slice) -> Formula:
    def position(end: Amount) -> Formula:
        end = Formula.of(end)
        is_negative = context.smaller(context.larger(-end, 0), 1)
        low, high = end.bounds(context.guards.least)
        if high < 0:
            return size - context.smaller(-end, size)
        if low >= 0:
            return context.smaller(end, size)
        return context.smaller(context.larger(end + is_negative * size, 0), size)

    start = ZERO if item.start is None else position(item.start)
    stop = size if item.stop is None else position(item.stop)
    length = stop - start
    if item.start and item.stop is not None:
        length = context.larger(length, 0)
    return length.divided_up(item.step or 1)
