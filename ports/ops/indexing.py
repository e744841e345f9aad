"""Slices, new and dropped axes, flips, rolls and gathers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.tree import NONE, Expression, compact, expression, one_or_tuple, operation
from ports.graph.core import SIZE, Op, Size, Value
from ports.graph.orders import Order, without
from ports.ops.elementwise import CASTS, compute
from ports.ops.parameters import Ints
from ports.ops.registry import Call, RefusedError, axes, numbers, reads, reads_torch, sizes
from ports.ops.shape import transposed
from ports.ops.sizes import arithmetic, spread
from ports.ops.torch_call import TorchCall

ALL = slice(None)
Item = Size | slice | None


@dataclass(frozen=True)
class Index(Op):
    items: tuple[Item, ...]  # one for each axis, and None for each new one

    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        emitter.give(*self._subscript(emitter, self.items, takes_lone_slice=True))

    def to_keras(self, emitter: KerasEmitter) -> None:
        old = [item for item in self.items if item is not None]
        # A symbolic tensor takes no lone slice.
        code, order = self._subscript(emitter, old, takes_lone_slice=emitter.in_a_class)
        kept = [item for item in self.items if isinstance(item, slice | None)]
        if new := [axis for axis, item in enumerate(kept) if item is None]:
            code = emitter.with_new_axes(code, new, len(kept) - len(new))
        emitter.give(code, order)

    def _subscript(
        self, emitter: Emitter, items: Sequence[Item], takes_lone_slice: bool
    ) -> tuple[Expression, Order | None]:
        if None in self.items:
            x, items, order = emitter.get(emitter.x), list(items), None
        else:
            x, order = emitter.as_held(emitter.x)
            items = [items[axis] for axis in order]
            order = without(order, [a for a in order if not isinstance(self.items[a], slice)])
        while items and items[-1] == ALL:
            items.pop()

        def written(item: Item) -> Expression:
            if not isinstance(item, slice):
                return NONE if item is None else emitter.size(item)
            start, stop = (
                None if n is None else emitter.size(n) for n in (item.start or None, item.stop)
            )
            return expression(slice(start, stop, None if item.step == 1 else item.step))

        index = [*map(written, items)]
        if len(items) == 1 and isinstance(items[0], slice) and not takes_lone_slice:
            index.append(expression(...))
        return x[one_or_tuple(index)] if index else x, order


@dataclass(frozen=True)
class Flip(Op):
    axes: tuple[int, ...]

    keeps_open_axes = True

    def to_torch(self, emitter: Emitter) -> None:
        x, order = emitter.as_held(emitter.x)
        emitter.give(x.method("flip", *map(order.index, self.axes)), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, order = emitter.as_held(emitter.x)
        emitter.give(tree.call("ops.flip", x, compact(tuple(map(order.index, self.axes)))), order)


@dataclass(frozen=True)
class Roll(Op):
    shifts: tuple[Size, ...]
    axes: tuple[int, ...]

    def to_torch(self, emitter: Emitter) -> None:
        x, order = emitter.as_held(emitter.x)
        shifts, axes = tuple(map(emitter.size, self.shifts)), tuple(map(order.index, self.axes))
        emitter.give(x.method("roll", shifts, axes), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, order = emitter.as_held(emitter.x)
        shifts, axes = tuple(map(emitter.size, self.shifts)), tuple(map(order.index, self.axes))
        emitter.give(tree.call("ops.roll", x, shifts, axes), order)


@dataclass(frozen=True)
class Gather(Op):
    axis: int
    pointwise: bool = False  # with an index for each value of the result

    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        x, indices = map(emitter.get, emitter.inputs)
        if self.pointwise:
            emitter.give(x.method("gather", self.axis, indices.method("long")))
        else:
            emitter.give(x[(*[ALL] * self.axis, indices)] if self.axis else x[indices])

    def to_keras(self, emitter: KerasEmitter) -> None:
        function = "ops.take_along_axis" if self.pointwise else "ops.take"
        emitter.give(tree.call(function, *map(emitter.get, emitter.inputs), axis=self.axis))


@dataclass(frozen=True)
class OneHot(Op):
    depth: int

    def to_torch(self, emitter: Emitter) -> None:
        x = emitter.get(emitter.x)  # `F.one_hot` would raise where TensorFlow gives a row of zeros
        classes = tree.call("torch.arange", self.depth, device=x.attribute("device"))
        emitter.give(operation("==", x[..., None], classes).method(CASTS[emitter.outputs[0].dtype]))

    def to_keras(self, emitter: KerasEmitter) -> None:
        emitter.give(tree.call("ops.one_hot", emitter.get(emitter.x), self.depth, dtype="int32"))


def indexed(call: Call, x: Value, items: list[Item]) -> Value:
    """`x[items]`, which need not reach the last axis."""
    items = [*items, *[ALL] * (x.rank + items.count(None) - len(items))]
    lengths, shape = iter(x.shape), list[int | None]()
    for item in items:
        length = 1 if item is None else next(lengths)
        if isinstance(item, slice):
            is_open = length is None or any(
                isinstance(end, Value) for end in (item.start, item.stop)
            )
            shape.append(None if is_open else len(range(length or 0)[item]))
        elif item is None:
            shape.append(1)
    if all(item == ALL for item in items):
        return x
    if (
        x.node
        and isinstance(before := x.node.op, Index)
        and _only_adds_axes(*before.items, *items)
        and x.node.origin.scopes == call.origin.scopes
    ):
        earlier = iter(before.items)  # `x[:, None][:, :, None]` is `x[:, None, None]`
        x, items = x.node.inputs[0], [item and next(earlier) for item in items]
    return call.add(Index(tuple(items)), x, shape=tuple(shape), dtype=x.dtype)


def _only_adds_axes(*items: Item) -> bool:
    return all(item is None or item == ALL for item in items)


def along(call: Call, x: Value, axis: int, item: Item) -> Value:
    return indexed(call, x, [*[ALL] * axis, item])


def with_new_axis(call: Call, x: Value, axis: int) -> Value:
    return along(call, x, axis, None)


@reads("tf.StridedSlice")
def strided_slice(
    call: Call,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Value:
    x, begin, end, strides = call.inputs
    entries = list(zip(sizes(begin), sizes(end), numbers(strides), strict=True))
    unnamed = x.rank - len(entries) + new_axis_mask.bit_count() + ellipsis_mask.bit_count()
    items: list[Item] = []
    for place, (start, stop, step) in enumerate(entries):
        bit = 1 << place
        if ellipsis_mask & bit:
            items += [ALL] * unnamed
        elif new_axis_mask & bit:
            items.append(None)
        elif shrink_axis_mask & bit:
            items.append(start)
        else:
            ends: Any = None if begin_mask & bit else start, None if end_mask & bit else stop
            if step < 0:  # PyTorch slices only forwards, so flip, and count from the other end
                if any(isinstance(end, Value) for end in ends):
                    raise RefusedError("it slices backwards from an open size")
                axis = len(items) - items.count(None)
                x = call.add(Flip((axis,)), x, shape=x.shape)
                ends = [None if end is None else -1 - end for end in ends]
            items.append(slice(ends[0] or None, ends[1], None if abs(step) == 1 else abs(step)))
    items += [ALL] * (0 if ellipsis_mask else unnamed)
    return x if all(item == ALL for item in items) else call.add(Index(tuple(items)), x)


@reads("tf.Slice")
def block(call: Call) -> Value:
    x, begin, lengths = call.inputs
    items = (
        slice(start or None, None if length == -1 else arithmetic(call, "+", start, length))
        for start, length in zip(sizes(begin), sizes(lengths), strict=True)
    )
    return call.add(Index(tuple(items)), x)


@reads("tf.ExpandDims")
def expand_dims(call: Call) -> Value:
    return with_new_axis(call, call.x, axes(call.inputs[1], call.result.rank)[0])


@reads("tf.Squeeze")
def squeeze(call: Call, *, squeeze_dims: list[int]) -> Value:
    x = call.x
    gone = [axis % x.rank for axis in squeeze_dims] or [a for a, n in enumerate(x.shape) if n == 1]
    return call.add(Index(tuple(0 if axis in gone else ALL for axis in range(x.rank))), x)


@reads("tf.ReverseV2")
def flip(call: Call) -> Value:
    return call.add(Flip(axes(call.inputs[1], call.x.rank)), call.x)


@reads("tf.Roll")
def roll(call: Call) -> Value:
    x, shifts, along = call.inputs
    return call.add(Roll(tuple(sizes(shifts)), axes(along, x.rank)), x)


@reads("tf.OneHot")
def one_hot(call: Call, *, axis: int) -> Value:
    x, depth, on, off = call.inputs
    (classes,), dtype = numbers(depth), call.result.dtype
    is_plain = (on.constant, off.constant) == (1, 0) and dtype in CASTS
    y = call.add(OneHot(classes), x, shape=(*x.shape, classes), dtype=dtype if is_plain else "bool")
    y = y if is_plain else compute(call, "SelectV2", y, on, off)
    place = axis % y.rank
    return transposed(call, y, (*range(place), x.rank, *range(place, x.rank)))


def is_tensor(item: object) -> TypeGuard[Value]:
    return isinstance(item, Value) and item.dtype != SIZE


@reads_torch("unsqueeze")
def unsqueeze(call: TorchCall, x: Value, dim: int) -> Value:
    return with_new_axis(call, x, dim % call.result.rank)


@reads_torch("squeeze")
def torch_squeeze(call: TorchCall, x: Value, *dims: Ints, dim: Ints | None = None) -> Value:
    given = spread(dims if dim is None else (dim,)) if dims or dim is not None else range(x.rank)
    asked = [axis % x.rank for axis in given if x.rank]
    return indexed(call, x, [0 if n == 1 and a in asked else ALL for a, n in enumerate(x.shape)])


@reads_torch("select")
def select(call: TorchCall, x: Value, dim: int, index: Size) -> Value:
    return along(call, x, dim % x.rank, index)


@reads_torch("narrow")
def narrow(call: TorchCall, x: Value, dim: int, start: Size, length: Size) -> Value:
    return along(call, x, dim % x.rank, slice(start, arithmetic(call, "+", start, length) or None))


@reads_torch("flip")
def torch_flip(call: TorchCall, x: Value, *axes: Ints, dims: Ints = ()) -> Value:
    return call.add(Flip(tuple(axis % x.rank for axis in spread(axes or (dims,)))), x)


@reads_torch("roll")
def torch_roll(call: TorchCall, x: Value, shifts: Ints, dims: Ints) -> Value:
    return call.add(
        Roll(tuple(spread((shifts,))), tuple(axis % x.rank for axis in spread((dims,)))), x
    )


@reads_torch("one_hot")
def torch_one_hot(call: TorchCall, x: Value, num_classes: int = -1) -> Value:
    if num_classes < 0:
        raise RefusedError("its one_hot has no num_classes, so a shape depends on values")
    return call.add(OneHot(num_classes), x)
