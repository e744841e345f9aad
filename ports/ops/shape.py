"""Reshaping, transposing, joining, splitting and repeating."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import Code, invoke
from ports.graph.core import Op, Size, Value
from ports.graph.orders import Order, source_order, without
from ports.ops.reduce import Reduce
from ports.ops.registry import Call, RefusedError, axes, reads, sizes
from ports.ops.sizes import known


@dataclass(frozen=True)
class Reshape(Op):
    shape: tuple[Size, ...]

    def lowered(self, emitter: Emitter) -> tuple[str, Order, list[str]]:
        """The input, the order in which the result is held, and its sizes in that order."""
        before, after = _orders(emitter, emitter.x, emitter.outputs[0])
        return (
            emitter.get(emitter.x, before),
            after,
            [emitter.size(self.shape[axis]) for axis in after],
        )

    def to_torch(self, emitter: Emitter) -> None:
        x, order, shape = self.lowered(emitter)
        emitter.give(invoke(f"{x}.reshape", *shape or ["()"]), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, order, shape = self.lowered(emitter)
        before, after = _orders(emitter, emitter.x, emitter.outputs[0])[0], emitter.outputs[0]
        rest = [after.shape[axis] or -1 for axis in order[1:]]
        lengths = _lengths(emitter.x, after)
        batched = rest and before and lengths and lengths[0][before[0]] == lengths[1][order[0]]
        if batched and rest.count(-1) <= 1:
            emitter.give(emitter.layer("layers.Reshape", x, {"shape": tuple(rest)}), order)
        else:
            emitter.give(invoke("ops.reshape", x, tuple(map(Code, shape))), order)


def _lengths(*values: Value) -> list[list[tuple[int, ...]]] | None:
    """Each axis's length in each trace, by which the axes of two values can be matched."""
    if all(value.examples for value in values):
        return [list(zip(*value.examples, strict=True)) for value in values]
    rest = {(value.shape[:1], math.prod(size or 0 for size in value.shape[1:])) for value in values}
    if len(rest) == 1 and rest.pop()[1]:  # only the batch is open, and it stays
        return [[(size or 2,) for size in value.shape] for value in values]
    return None


def _groups(x: Value, y: Value) -> list[tuple[list[int], list[int]]]:
    """The runs of axes that a reshape turns into each other. Axes of length 1 are left out."""
    long = [[axis for axis, size in enumerate(value.shape) if size != 1] for value in (x, y)]
    if not (lengths := _lengths(x, y)):
        return [(long[0], long[1])]
    totals = [
        {tuple(np.prod([sizes[a] for a in axes[:n]], axis=0)): n for n in range(1, len(axes) + 1)}
        for sizes, axes in zip(lengths, long, strict=True)
    ]
    cuts = [
        (0, 0),
        *((n, totals[1][total]) for total, n in totals[0].items() if total in totals[1]),
    ]
    return [(long[0][a:b], long[1][c:d]) for (a, c), (b, d) in itertools.pairwise(cuts)]


def _orders(emitter: Emitter, x: Value, y: Value) -> tuple[Order, Order]:
    """How to hold a reshape's input and result, so that few axes move: whole groups need not."""
    held = emitter.order(x)
    groups = sorted(
        _groups(x, y), key=lambda g: -1 if 0 in g[0] else max(map(held.index, g[0]), default=0)
    )

    def first_fitting(side: int, value: Value, *orders: Order) -> Order:
        wanted = [axis for group in groups for axis in group[side]]
        fitting = (order for order in orders if [a for a in order if a in wanted] == wanted)
        return next(fitting, (*wanted, *(a for a in range(value.rank) if a not in wanted)))

    usual = [emitter.image_order(y.rank)] if y.rank > 3 else []
    return first_fitting(0, x, held, source_order(x.rank)), first_fitting(
        1, y, *usual, source_order(y.rank)
    )


@dataclass(frozen=True)
class Transpose(Op):
    """Costs nothing: only the record of how the value is held changes."""

    axes: tuple[int, ...]

    def to_torch(self, emitter: Emitter) -> None:
        x, order = emitter.as_held(emitter.x)
        emitter.give(x, tuple(self.axes.index(axis) for axis in order))

    to_keras = to_torch


@dataclass(frozen=True)
class Join(Op):
    axis: int
    stack: bool = False

    def lowered(self, emitter: Emitter) -> tuple[list[Code], int, Order | None]:
        order = None if self.stack else emitter.leading_order(emitter.inputs)
        parts = [Code(emitter.get(value, order)) for value in emitter.inputs]
        return parts, self.axis if order is None else order.index(self.axis), order

    def to_torch(self, emitter: Emitter) -> None:
        parts, dim, order = self.lowered(emitter)
        emitter.give(invoke("torch.stack" if self.stack else "torch.cat", parts, dim=dim), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        parts, axis, order = self.lowered(emitter)
        emitter.give(
            invoke("ops.stack" if self.stack else "ops.concatenate", parts, axis=axis), order
        )


@dataclass(frozen=True)
class Split(Op):
    axis: int
    lengths: tuple[int, ...] | None = None  # None for equal parts
    unstack: bool = False

    def to_torch(self, emitter: Emitter) -> None:
        x, order = emitter.as_held(emitter.x)
        dim, count = order.index(self.axis), len(emitter.outputs)
        if self.unstack:
            code, order = f"{x}.unbind({dim})", without(order, [self.axis])
        else:
            code = invoke(
                f"{x}.{'split' if self.lengths else 'chunk'}", self.lengths or count, dim=dim
            )
        for index, part in enumerate(emitter.unpack(code, "{}, " * count)):
            emitter.give(part, order, index)

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, order = emitter.as_held(emitter.x)
        axis, count = order.index(self.axis), len(emitter.outputs)
        if self.unstack:
            code, order = invoke("ops.unstack", x, axis=axis), without(order, [self.axis])
        else:
            cuts = list(itertools.accumulate(self.lengths[:-1])) if self.lengths else count
            code = invoke("ops.split", x, cuts, axis=axis)
        for index, part in enumerate(emitter.unpack(code, "{}, " * count)):
            emitter.give(part, order, index)


@dataclass(frozen=True)
class Repeat(Op):
    method: str  # repeat, by these counts; or expand, to these sizes
    amounts: tuple[Size, ...]

    def to_torch(self, emitter: Emitter) -> None:
        same_rank = emitter.x.rank == len(self.amounts)
        order = emitter.order(emitter.x) if same_rank else source_order(len(self.amounts))
        amounts = [emitter.size(self.amounts[axis]) for axis in order]
        x = emitter.get(emitter.x, order if same_rank else None)
        emitter.give(invoke(f"{x}.{self.method}", *amounts), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, order = emitter.as_held(emitter.x)
        amounts = tuple(Code(emitter.size(self.amounts[axis])) for axis in order)
        emitter.give(invoke("ops.tile", x, amounts), order)


@reads("tf.Reshape")
def reshape(call: Call) -> Value:
    return reshape_to_result(call, call.x, lambda: sizes(call.inputs[1]))


def reshape_to_result(call: Call, x: Value, asked_for: Callable[[], list[Size]]) -> Value:
    shape = call.result.shape
    if shape.count(None) > 1:
        pairs = zip(shape, asked_for(), strict=True)
        return call.add(Reshape(tuple(asked if size is None else size for size, asked in pairs)), x)
    if x.shape == shape:
        return x
    if x.node and isinstance(reduction := x.node.op, Reduce):
        (whole,) = x.node.inputs
        for keep in (True, False):
            axes = enumerate(whole.shape)
            if shape == tuple(
                1 if a in reduction.axes else n for a, n in axes if keep or a not in reduction.axes
            ):
                return call.add(dataclasses.replace(reduction, keep=keep), whole)
    return call.add(Reshape(tuple(-1 if size is None else size for size in shape)), x)


def reshaped(call: Call, x: Value, lengths: list[Size]) -> Value:
    if sum(isinstance(length, Value) for length in lengths) == 1:
        return call.add(
            Reshape(tuple(n or -1 for n in known(lengths))), x, shape=known(lengths), dtype=x.dtype
        )
    return call.add(Reshape(tuple(lengths)), x, shape=known(lengths), dtype=x.dtype)


def transposed(call: Call, x: Value, axes: Any) -> Value:
    if x.node and isinstance(before := x.node.op, Transpose):
        x, axes = x.node.inputs[0], [before.axes[axis] for axis in axes]
    if tuple(axes) == source_order(x.rank):
        return x
    moved = call.add(
        Transpose(tuple(axes)), x, shape=tuple(x.shape[a] for a in axes), dtype=x.dtype
    )
    moved.examples = tuple(tuple(shape[axis] for axis in axes) for shape in x.examples)
    return moved


def swapped(call: Call, x: Value, a: int, b: int) -> Value:
    axes = list(range(x.rank))
    axes[a], axes[b] = axes[b], axes[a]
    return transposed(call, x, axes)


def joined(call: Call, parts: list[Value], axis: int, stack: bool = False) -> Value:
    shape = list(parts[0].shape)
    if stack:
        shape.insert(axis, len(parts))
    else:
        lengths = [part.shape[axis] or 0 for part in parts]
        shape[axis] = sum(lengths) if all(lengths) else None
    return call.add(Join(axis, stack), *parts, shape=tuple(shape), dtype=parts[0].dtype)


@reads("tf.Transpose")
def transpose(call: Call) -> Value:
    return transposed(call, call.x, axes(call.inputs[1], call.x.rank))


@reads("tf.ConcatV2", ignored=("N",))
def concatenate(call: Call) -> Value:
    *parts, axis = call.inputs
    return call.add(Join(axes(axis, call.result.rank)[0]), *parts)


@reads("tf.Pack", ignored=("N",))
def stack(call: Call, *, axis: int) -> Value:
    return call.add(Join(axis % call.result.rank, stack=True), *call.inputs)


@reads("tf.Unpack", ignored=("num",))
def unstack(call: Call, *, axis: int) -> list[Value]:
    return call.add_many(Split(axis % call.x.rank, unstack=True), [call.x], call.results)


@reads("tf.Split", ignored=("num_split",))
def split_evenly(call: Call) -> list[Value]:
    axis, x = call.inputs
    return call.add_many(Split(axes(axis, x.rank)[0]), [x], call.results)


@reads("tf.SplitV", ignored=("num_split",))
def split(call: Call) -> list[Value]:
    (axis,) = axes(call.inputs[2], call.x.rank)
    lengths = tuple(result.shape[axis] or 0 for result in call.results)
    if 0 in lengths:
        raise RefusedError("it splits off a part that is empty, or of open length")
    return call.add_many(Split(axis, lengths), [call.x], call.results)


@reads("tf.Tile", "tf.BroadcastTo")
def repeat(call: Call) -> Value:
    method = "repeat" if call.kind == "tf.Tile" else "expand"
    return call.add(Repeat(method, tuple(sizes(call.inputs[1]))), call.x)
