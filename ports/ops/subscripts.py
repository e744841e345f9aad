"""PyTorch's `x[index]` and `x[index] = value`, with slices, masks and tensors in any mix.

As in PyTorch, numbers and slices go first. The index tensors are then broadcast together, and their
axes take the place of those that they index, or come first where those stand apart.
"""

from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np

from ports.graph.core import SIZE, Size, Value
from ports.ops.elementwise import compute
from ports.ops.gather import (
    gathered,
    positions,
    taken_at,
    with_axes_first,
    with_leading_axes_at,
    with_trailing_axes,
)
from ports.ops.indexing import ALL, along, indexed, is_tensor
from ports.ops.pad import padded
from ports.ops.parameters import TensorOrNumber
from ports.ops.recurrent import final_state
from ports.ops.registry import RefusedError, reads_torch
from ports.ops.scalars import as_size
from ports.ops.scatter import Scatter, scattered
from ports.ops.selection import true_places
from ports.ops.shape import Join, transposed
from ports.ops.torch_call import TorchCall


def is_mask(item: object) -> TypeGuard[Value]:
    return isinstance(item, Value) and item.dtype in ("bool", "uint8")


def _has_axes(item: object) -> TypeGuard[Value]:
    return isinstance(item, Value) and item.rank > 0


def _items(call: TorchCall, x: Value, index: object) -> list[Any]:
    """With slices in place of `...`, so that the items cover every axis."""
    is_list_of_items = isinstance(index, list) and any(
        is_tensor(item) or not isinstance(item, int | np.integer | Value) for item in index
    )
    given: Any = index if isinstance(index, tuple) or is_list_of_items else [index]
    items = [_item(call, item) for item in given]
    place = items.index(...) if ... in items else len(items)
    items[place : place + 1] = []
    covered = sum(item.rank if is_mask(item) else 1 for item in items if item is not None)
    items[place:place] = [ALL] * (x.rank - covered)
    return items


def _item(call: TorchCall, item: Any) -> Any:
    if isinstance(item, slice):
        start, stop, step = (
            as_size(call, end) if isinstance(end, Value) else end
            for end in (item.start, item.stop, item.step)
        )
        if isinstance(step, Value):
            raise RefusedError("the step of its slice is an open size or a tensor")
        return slice(start, stop, step)
    if isinstance(item, list | tuple | range | np.ndarray | bool):
        array = np.asarray(item)
        if array.dtype == object:
            raise RefusedError("it indexes with a list of open sizes or of tensors")
        item = Value.of(array if array.size else array.astype(np.int64))
    if is_mask(item) and not item.rank:
        raise RefusedError("it selects with a single truth value")
    if isinstance(item, Value) and item.constant is not None and not item.rank:
        return int(item.constant)
    return int(item) if isinstance(item, np.integer) else item


def _without_masks(call: TorchCall, items: list[Any]) -> list[Any]:
    found: list[Any] = []
    for item in items:
        found += true_places(call, item) if is_mask(item) else [item]
    return found


def _place_of_index_axes(items: list[Any]) -> int:
    """How many axes of `x[items]` come before those of its index tensors."""
    kept = [item for item in items if _has_axes(item) or isinstance(item, slice | None)]
    places = [place for place, item in enumerate(kept) if _has_axes(item)]
    are_neighbours = places and places[-1] - places[0] == len(places) - 1
    return places[0] if are_neighbours else 0


@reads_torch("getitem")
def get_item(call: TorchCall, x: Value, index: object) -> Value:
    items = _without_masks(call, _items(call, x, index))
    if not any(map(is_tensor, items)):
        if x.node and x.node.op == Join(0, stack=True) and isinstance(items[0], int):
            return indexed(call, x.node.inputs[items[0]], items[1:])  # `h_n[-1]`
        return final_state(x, items) or indexed(call, x, items)

    x = indexed(call, x, [ALL if is_tensor(item) else item for item in items])
    items = [item for item in items if is_tensor(item) or isinstance(item, slice | None)]
    for axis in reversed(range(x.rank)):
        if is_tensor(items[axis]) and not items[axis].rank:
            x = gathered(call, x, axis, items.pop(axis))
    axes = [axis for axis, item in enumerate(items) if is_tensor(item)]
    if len(axes) < 2:
        return gathered(call, x, axes[0], items[axes[0]]) if axes else x
    y = taken_at(call, with_axes_first(call, x, axes), [items[axis] for axis in axes])
    index_rank = y.rank - (x.rank - len(axes))
    return with_leading_axes_at(call, y, index_rank, _place_of_index_axes(items))


@reads_torch("setitem")
def set_item(call: TorchCall, x: Value, index: object, value: TensorOrNumber) -> Value:
    items = _items(call, x, index)
    if call.made.get(x) == (items, value):
        return x  # `x[i] += y` changes x, and then assigns the same again
    if _is_fixed_block(x, items):
        result = _with_block(call, x, items, value)
    else:
        result = _with_values(call, Scatter(), x, items, value)
    if not any(map(is_tensor, items)):
        call.made[result] = items, value
    return result


@reads_torch("index_put")
def index_put(
    call: TorchCall,
    x: Value,
    indices: Sequence[Value | None],
    values: Value,
    accumulate: bool = False,
) -> Value:
    items = _items(call, x, tuple(index or ALL for index in indices))
    return _with_values(call, Scatter("sum" if accumulate else ""), x, items, values)


@reads_torch("index")
def take_by_indices(call: TorchCall, x: Value, indices: Sequence[Value | None]) -> Value:
    """The form that PyTorch's decompositions use."""
    return get_item(call, x, tuple(index or ALL for index in indices))


@reads_torch("select_scatter")
def select_scatter(call: TorchCall, x: Value, src: Value, dim: int, index: Size) -> Value:
    return set_item(call, x, (*[ALL] * (dim % x.rank), index), src)


@reads_torch("slice_scatter")
def slice_scatter(
    call: TorchCall,
    x: Value,
    src: Value,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: int = 1,
) -> Value:
    return set_item(call, x, (*[ALL] * (dim % x.rank), slice(start, end, step)), src)


def _is_fixed(item: object, length: int | None) -> bool:
    ends = [item.start, item.stop] if isinstance(item, slice) else [item]
    return length is not None and not any(isinstance(end, Value) for end in ends)


def _is_fixed_block(x: Value, items: list[Any]) -> bool:
    if None in items or any(map(is_tensor, items)):
        return False
    for item, length in zip(items, x.shape, strict=True):
        if item != ALL:
            has_gaps = isinstance(item, slice) and item.step not in (None, 1)
            if has_gaps or not _is_fixed(item, length) or not np.arange(length or 0)[item].size:
                return False
    return True


def _with_rank(call: TorchCall, value: Value, rank: int) -> Value:
    """PyTorch adds or drops leading axes of length 1 to fit a value to its place."""
    extra = value.rank - rank
    return indexed(call, value, [0] * extra if extra > 0 else [None] * -extra)


def _with_block(call: TorchCall, x: Value, items: list[Any], value: TensorOrNumber) -> Value:
    """The value is padded to the shape of `x`, and chosen inside the block."""
    inside, pads = np.ones((1,) * x.rank, bool), [(0, 0)] * x.rank
    for axis, item in enumerate(items):
        if item != ALL:
            places = np.arange(x.shape[axis] or 0)
            chosen = np.atleast_1d(places[item])
            pads[axis] = int(chosen[0]), int(places[-1] - chosen[-1])
            inside = inside & np.isin(places, chosen).reshape(-1, *[1] * (x.rank - axis - 1))
    if _has_axes(value):
        block = indexed(call, x, items)
        if value.rank > block.rank:
            value = _with_rank(call, value, block.rank)
        if value.shape != block.shape:
            value = compute(call, "SelectV2", [True], value, block)
        value = indexed(call, value, [ALL if isinstance(item, slice) else None for item in items])
        value = padded(call, value, pads)
    return compute(call, "SelectV2", Value.of(inside), value, x)


def _with_values(
    call: TorchCall, op: Scatter, x: Value, items: list[Any], value: TensorOrNumber
) -> Value:
    partial = [place for place, item in enumerate(items) if item != ALL]
    if len(partial) == 1 and is_mask(mask := items[partial[0]]) and not op.reduction:
        trailing = len(items) - partial[0] - 1
        if not isinstance(value, Value) or value.rank <= trailing:
            # One value for all places needs no tensor whose length follows the mask.
            return compute(call, "SelectV2", with_trailing_axes(call, mask, trailing), value, x)
    items = _without_masks(call, items)
    if None not in items:
        return _scattered(call, op, x, items, value)
    x = indexed(call, x, [None if item is None else ALL for item in items])
    x = _scattered(call, op, x, [ALL if item is None else item for item in items], value)
    return indexed(call, x, [0 if item is None else ALL for item in items])


def _scattered(
    call: TorchCall, op: Scatter, x: Value, items: list[Any], value: TensorOrNumber
) -> Value:
    """Every item but a whole slice becomes an index tensor, and their axes are moved first.

    The value gets the axes of the given tensors, then of the cut slices, then of the whole ones.
    """
    sliced = [axis for axis, item in enumerate(items) if isinstance(item, slice)]
    whole = [axis for axis in sliced if items[axis] == ALL]
    if len(whole) == x.rank:
        whole = whole[1:]
    cut = [axis for axis in sliced if axis not in whole]
    axes = [axis for axis in range(x.rank) if axis not in whole]
    indices = []
    for axis in axes:
        index = _as_index(call, x, axis, items[axis])
        later_cuts = cut[cut.index(axis) + 1 :] if axis in cut else cut
        indices.append(with_trailing_axes(call, index, len(later_cuts)) if index.rank else index)

    if _has_axes(value):
        index_rank = max((item.rank for item in items if is_tensor(item)), default=0)
        place = _place_of_index_axes(items)
        of_indices = range(place, place + index_rank)
        value = _with_rank(call, value, index_rank + len(sliced))
        of_slices = [axis for axis in range(value.rank) if axis not in of_indices]
        moved = [of_slices[sliced.index(axis)] for axis in (*cut, *whole)]
        value = transposed(call, value, [*of_indices, *moved])
    result = scattered(call, op, with_axes_first(call, x, axes), value, indices)
    return transposed(call, result, np.argsort([*axes, *whole]).tolist())


def _as_index(call: TorchCall, x: Value, axis: int, item: Any) -> Value:
    if isinstance(item, Value) and item.dtype != SIZE:
        return item
    if isinstance(item, int):
        return Value.of(np.int32(item))
    if _is_fixed(item, x.shape[axis]):
        return Value.of(np.arange(x.shape[axis] or 0, dtype=np.int32)[item])
    return along(call, positions(call, x, axis), 0, item)
