"""Reshaping, transposing, joining, splitting and repeating."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import Role
from ports.codegen.tree import Expression, Variable, expression
from ports.graph.core import Op, Size, Value
from ports.graph.orders import Order, source_order, without, written_axis
from ports.ops.reduce import Reduce
from ports.ops.registry import Call, axes, reads, sizes
from ports.ops.sizes import arithmetic, known, lengths_of
from ports.ops.windows import ChannelOp


@dataclass(frozen=True)
class Reshape(Op):
    shape: tuple[Size, ...]

    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        before, after = _orders(emitter, emitter.x, emitter.outputs[0])
        x = emitter.get(emitter.x, before)
        if merged := _merged_axes(emitter.x, before, emitter.outputs[0], after):
            ends = merged[:1] if merged[1] == len(before) - 1 else merged
            code = x.method("flatten", *tree.axis_numbers(ends))
        else:
            shape = [emitter.size(self.shape[axis]) for axis in after] or [expression(())]
            code = x.method("reshape", *shape)
        if _becomes_a_sequence(emitter, after):
            code, after = emitter.move(emitter.step(code), after), source_order(3)
        emitter.give(code, after)

    def to_keras(self, emitter: KerasEmitter) -> None:
        (result,) = emitter.outputs
        before, after = _orders(emitter, emitter.x, result)
        x, lengths = emitter.get(emitter.x, before), _lengths(emitter.x, result)
        rest = [result.shape[axis] or -1 for axis in after[1:]]
        keeps_batch = rest and before and lengths and lengths[0][before[0]] == lengths[1][after[0]]
        merged = _merged_axes(emitter.x, before, result, after)
        if merged and merged[0] == 1 and len(rest) > 1 and -1 not in rest:
            # Unlike `ops.reshape`, the layer tells TensorFlow what length the -1 stands for.
            emitter.give(emitter.layer("layers.Reshape", x, {"shape": (-1, *rest[1:])}), after)
        elif keeps_batch and rest.count(-1) <= 1 and not emitter.in_a_class:
            emitter.give(emitter.layer("layers.Reshape", x, {"shape": tuple(rest)}), after)
        else:
            shape = tuple(emitter.size(self.shape[axis]) for axis in after)
            emitter.give(tree.call("ops.reshape", x, shape), after)


def _becomes_a_sequence(emitter: Emitter, order: Order) -> bool:
    """Whether an image's pixels become steps, which the layers after it want features last."""
    users = emitter.plan.consumers.get(emitter.outputs[0], ())
    stays_an_image = any(isinstance(node.op, ChannelOp | Reshape | Transpose) for node in users)
    return emitter.x.rank > 3 and order == (0, 2, 1) and not stays_an_image


def _lengths(*values: Value) -> list[list[tuple[int, ...]]] | None:
    """Each axis's length in each trace, by which the axes of two values can be matched."""
    if all(value.examples for value in values):
        return [list(zip(*value.examples, strict=True)) for value in values]
    rest = {(value.shape[:1], math.prod(size or 0 for size in value.shape[1:])) for value in values}
    if len(rest) == 1 and rest.pop()[1]:  # only the batch is open, and it stays
        return [[(size or 2,) for size in value.shape] for value in values]
    return None


def _merged_axes(x: Value, before: Order, y: Value, after: Order) -> tuple[int, int] | None:
    """The first and the last of the axes, as held, that become one, if a reshape does no more."""
    lengths, lost = _lengths(x, y), x.rank - y.rank
    if not lengths or lost < 1:
        return None
    old = [(x.shape[axis], lengths[0][axis]) for axis in before]
    new = [(y.shape[axis], lengths[1][axis]) for axis in after]
    for first in reversed(range(y.rank)):
        last = first + lost
        if old[:first] == new[:first] and old[last + 1 :] == new[first + 1 :]:
            return first, last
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

    only_relabels = True
    is_pure = True


@dataclass(frozen=True)
class Join(Op):
    axis: int
    stack: bool = False

    is_pure = True

    def lowered(self, emitter: Emitter) -> tuple[list[Expression], int, Order | None]:
        order = None if self.stack else emitter.leading_order(emitter.inputs)
        parts = [emitter.get(value, order) for value in emitter.inputs]
        place = self.axis if order is None else order.index(self.axis)
        return parts, written_axis(place, emitter.outputs[0].rank), order

    def to_torch(self, emitter: Emitter) -> None:
        parts, dim, order = self.lowered(emitter)
        emitter.give(tree.call("torch.stack" if self.stack else "torch.cat", parts, dim=dim), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        parts, axis, order = self.lowered(emitter)
        if self.stack:
            parts = [*map(emitter.as_tensor, parts)]
        emitter.give(
            tree.call("ops.stack" if self.stack else "ops.concatenate", parts, axis=axis), order
        )


@dataclass(frozen=True)
class Split(Op):
    axis: int
    lengths: tuple[Size, ...] | None = None  # None for equal parts
    unstack: bool = False

    def to_torch(self, emitter: Emitter) -> None:
        x, order = emitter.as_held(emitter.x)
        dim = written_axis(order.index(self.axis), len(order))
        if self.unstack:
            self._give(emitter, x.method("unbind", dim), without(order, [self.axis]))
        elif self.lengths:
            lengths = tuple(map(emitter.size, self.lengths))
            self._give(emitter, x.method("split", lengths, dim=dim), order)
        else:
            self._give(emitter, x.method("chunk", len(emitter.outputs), dim=dim), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, order = emitter.as_held(emitter.x)
        axis = written_axis(order.index(self.axis), len(order))
        if self.unstack:
            self._give(emitter, tree.call("ops.unstack", x, axis=axis), without(order, [self.axis]))
        else:
            lengths: list[Any] = [
                emitter.size(n) if isinstance(n, Value) else n for n in self.lengths or ()
            ]
            cuts = [*itertools.accumulate(lengths[:-1])] if lengths else len(emitter.outputs)
            self._give(emitter, tree.call("ops.split", x, cuts, axis=axis), order)

    def _give(self, emitter: Emitter, code: Expression, order: Order) -> None:
        parts = tuple(Variable() for _ in emitter.outputs)  # a tuple even of one
        emitter.assign(expression(parts), code, None, Role.ARITHMETIC)
        emitter.give_all(parts, order)


@dataclass(frozen=True)
class Repeat(Op):
    method: str  # repeat, by these counts; or expand, to these sizes
    amounts: tuple[Size, ...]

    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        same_rank = emitter.x.rank == len(self.amounts)
        order = emitter.order(emitter.x) if same_rank else source_order(len(self.amounts))
        amounts = [emitter.size(self.amounts[axis]) for axis in order]
        x = emitter.get(emitter.x, order if same_rank else None)
        emitter.give(x.method(self.method, *amounts), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, order = emitter.as_held(emitter.x)
        amounts = tuple(emitter.size(self.amounts[axis]) for axis in order)
        emitter.give(tree.call("ops.tile", x, amounts), order)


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


def transposed(call: Call, x: Value, axes: Sequence[int]) -> Value:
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
    lengths = sizes(call.inputs[1])
    if -1 in lengths:  # the rest
        place, rest = lengths.index(-1), lengths_of(call, call.x)[axis]
        for length in lengths[:place] + lengths[place + 1 :]:
            rest = arithmetic(call, "-", rest, length)
        lengths[place] = rest
    return call.add_many(Split(axis, tuple(lengths)), [call.x], call.results)


@reads("tf.Tile", "tf.BroadcastTo")
def repeat(call: Call) -> Value:
    if call.result.rank == 0:
        return call.x
    method = "repeat" if call.kind == "tf.Tile" else "expand"
    return call.add(Repeat(method, tuple(sizes(call.inputs[1]))), call.x)
