"""PyTorch's indexing with several tensors, for reading and for writing."""

import math
from typing import Any

from keras import ops


def merge_leading_axes(x: Any, count: int) -> Any:
    shape = ops.shape(x)
    return ops.reshape(x, (math.prod(shape[:count]), *shape[count:]))


def merged_index(x: Any, indices: list[Any]) -> Any:
    """An index for each leading axis of `x`, as one index into those axes when they are merged."""
    merged = 0
    for index, length in zip(indices, ops.shape(x), strict=False):
        index = ops.cast(index, "int32")
        merged = merged * length + ops.where(index < 0, index + length, index)
    return merged


def take_at(x: Any, indices: list[Any]) -> Any:
    """`x[i, j]`, for index tensors that broadcast against each other."""
    return ops.take(merge_leading_axes(x, len(indices)), merged_index(x, indices), axis=0)


def indices_along(index: Any, axis: int) -> list[Any]:
    """An index for every axis: `index` for `axis`, and its values' own places for the others."""
    indices = []
    for other, length in enumerate(ops.shape(index)):
        shape = [length if a == other else 1 for a in range(ops.ndim(index))]
        indices.append(index if other == axis else ops.reshape(ops.arange(length), shape))
    return indices


def as_row_updates(x: Any, indices: list[Any], values: Any) -> tuple[Any, Any, Any]:
    """`x` as a table, a vector of the rows that the indices name, and the values for each."""
    table, rows = merge_leading_axes(x, len(indices)), merged_index(x, indices)
    values = ops.broadcast_to(ops.cast(values, x.dtype), (*ops.shape(rows), *ops.shape(table)[1:]))
    return table, ops.reshape(rows, (-1,)), merge_leading_axes(values, ops.ndim(rows))


def index_put(x: Any, indices: list[Any], values: Any, accumulate: bool = False) -> Any:
    """A copy of `x` after `x[i, j] = values`. With `accumulate`, every value is added."""
    table, rows, values = as_row_updates(x, indices, values)
    if accumulate:
        table = table + ops.segment_sum(values, rows, ops.shape(table)[0])
    else:
        table = ops.scatter_update(table, rows[:, None], values)
    return ops.reshape(table, ops.shape(x))


def index_reduce(
    x: Any, indices: list[Any], values: Any, reduction: str, include_self: bool = True
) -> Any:
    """A copy of `x`, where each place that is named has the reduction of the values sent to it."""
    table, rows, values = as_row_updates(x, indices, values)
    length = ops.shape(table)[0]
    if include_self:
        rows = ops.concatenate([ops.arange(length, dtype="int32"), rows])
        values = ops.concatenate([table, values])
    counts = ops.segment_sum(ops.ones_like(values), rows, length)
    if reduction == "amax":
        reduced = ops.segment_max(values, rows, length)
    elif reduction == "amin":
        reduced = ops.segment_min(values, rows, length)
    elif reduction == "prod":
        reduced = ops.segment_prod(values, rows, length)
    else:
        reduced = ops.segment_sum(values, rows, length)
    if reduction == "mean":
        reduced = reduced / ops.maximum(counts, 1)
    return ops.reshape(ops.where(counts > 0, reduced, table), ops.shape(x))


def masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    """A copy of `x`, with the values of `source` in turn at the places where `mask` is true."""
    mask = ops.logical_and(mask, ops.ones_like(x, dtype="bool"))
    turns = ops.cumsum(ops.cast(ops.reshape(mask, (-1,)), "int32"))
    # Turns count from 1, and the places before the first need something to look up.
    values = ops.concatenate([ops.zeros((1,), x.dtype), ops.reshape(source, (-1,))])
    return ops.where(mask, ops.reshape(ops.take(values, turns), ops.shape(mask)), x)
