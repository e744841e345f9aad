"""`x[mask]` in a loss, at a size that does not follow the mask's values, so that it compiles."""

from typing import Any

from keras import ops


def fill_unselected(rows: Any, mask: Any, value: Any) -> Any:
    mask = ops.reshape(mask, (-1,) + (1,) * (ops.ndim(rows) - 1))
    return ops.where(mask, rows, ops.cast(value, rows.dtype))


def padded_selection(x: Any, mask: Any) -> Any:
    """`x[mask]`, with a copy of a selected row in place of each that the mask leaves out."""
    rows = ops.reshape(x, (-1, *ops.shape(x)[ops.ndim(mask) :]))
    mask = ops.reshape(mask, (-1,))
    spare = ops.stop_gradient(ops.take(rows, ops.argmax(ops.cast(mask, "int32")), axis=0))
    return fill_unselected(rows, mask, ops.where(ops.any(mask), spare, ops.zeros_like(spare)))


def count_selected(mask: Any) -> Any:
    return ops.sum(ops.cast(mask, "int32"))


def reduce_selected(rows: Any, mask: Any, method: str, axis: Any = None) -> Any:
    """Over the rows that the mask selects. `axis` includes the first."""
    if method in ("amax", "amin"):  # the padding repeats a selected row, but must get no gradient
        worst = float("-inf" if method == "amax" else "inf")
        return getattr(ops, method)(fill_unselected(rows, mask, worst), axis)
    total = ops.sum(fill_unselected(rows, mask, 0), axis)
    if method == "sum":
        return total
    return total / ops.sum(fill_unselected(ops.ones_like(rows), mask, 0), axis)
