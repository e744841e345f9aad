"""Slices, new and dropped axes, flips, rolls and gathers."""

from dataclasses import dataclass
from typing import Any

from ports.graph.core import Op, Size, Value
from ports.graph.layout import Site, without
from ports.graph.program import invoke
from ports.ops.registry import Call, RefusedError, axes, numbers, reads, sizes
from ports.ops.sizes import arithmetic

ALL = slice(None)
Item = Size | slice | None


@dataclass(frozen=True)
class Index(Op):
    items: tuple[Item, ...]  # one for each axis, and None for each new one

    def to_torch(self, site: Site) -> None:
        if None in self.items:
            x, items, order = site.get(site.x), list(self.items), None
        else:
            x, order = site.as_held(site.x)
            items = [self.items[axis] for axis in order]
            order = without(order, [a for a in order if not isinstance(self.items[a], slice)])
        while items and items[-1] == ALL:
            items.pop()

        def written(item: Item) -> str:
            if not isinstance(item, slice):
                return "None" if item is None else site.size(item)
            ends = (
                "" if end is None else site.size(end) for end in (item.start or None, item.stop)
            )
            return ":".join(ends) + ("" if item.step in (None, 1) else f":{item.step}")

        site.give(f"{x}[{', '.join(map(written, items))}]" if items else x, order)


@dataclass(frozen=True)
class Flip(Op):
    axes: tuple[int, ...]

    def to_torch(self, site: Site) -> None:
        x, order = site.as_held(site.x)
        site.give(invoke(f"{x}.flip", *map(order.index, self.axes)), order)


@dataclass(frozen=True)
class Roll(Op):
    shifts: tuple[int, ...]
    axes: tuple[int, ...]

    def to_torch(self, site: Site) -> None:
        x, order = site.as_held(site.x)
        site.give(invoke(f"{x}.roll", self.shifts, tuple(map(order.index, self.axes))), order)


@dataclass(frozen=True)
class Gather(Op):
    axis: int

    def to_torch(self, site: Site) -> None:
        x, indices = map(site.get, site.inputs)
        site.give(f"{x}[{':, ' * self.axis}{indices}]")


@dataclass(frozen=True)
class OneHot(Op):
    depth: int

    def to_torch(self, site: Site) -> None:
        x = site.get(site.x)  # `F.one_hot` would raise where TensorFlow gives a row of zeros
        site.give(f"({x}[..., None] == torch.arange({self.depth}, device={x}.device)).float()")


def with_new_axis(call: Call, x: Value, axis: int) -> Value:
    items = (*[ALL] * axis, None, *[ALL] * (x.rank - axis))
    return call.add(Index(items), x, shape=(*x.shape[:axis], 1, *x.shape[axis:]), dtype=x.dtype)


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
    return call.add(Roll(tuple(numbers(shifts)), axes(along, x.rank)), x)


@reads("tf.GatherV2", "tf.ResourceGather", ignored=("validate_indices",))
def gather(call: Call, *, batch_dims: int) -> Value:
    x, indices, *along = call.inputs
    if batch_dims:
        raise RefusedError("it gathers with batch_dims")
    axis = axes(along[0], x.rank)[0] if along else 0
    if indices.rank == 0 and (indices.constant is not None or indices.dtype == "size"):
        return call.add(Index((*[ALL] * axis, *sizes(indices), *[ALL] * (x.rank - axis - 1))), x)
    return call.add(Gather(axis), x, indices)


@reads("tf.OneHot")
def one_hot(call: Call, *, axis: int) -> Value:
    x, *settings = call.inputs
    depth, on, off = (numbers(value)[0] for value in settings)
    if axis not in (-1, x.rank) or (on, off, call.result.dtype) != (1, 0, "float32"):
        raise RefusedError("only one-hot rows of float zeros and ones are supported")
    return call.add(OneHot(depth), x)
