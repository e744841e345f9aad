"""Telling whether a mask is causal at every length, by evaluating it on one symbolic row.

A tensor whose last two axes are queries and keys is here a row of its values: for a key far before
the query, just before it, at it, just after it and far after it. A step that might tell two far
keys apart, as a sliding window does, is not followed.
"""

from collections.abc import Callable

import numpy as np

from ports.graph.core import Node, Value
from ports.ops.elementwise import Cast, Triangle
from ports.ops.idioms.matching import elementwise_name, number, only_reshapes
from ports.ops.indexing import Index
from ports.ops.shape import Repeat, Reshape, Transpose
from ports.ops.sizes import Create

FAR = 2**40
OFFSETS = np.array([-FAR, -1, 0, 1, FAR])  # of the key from the query
VISIBLE = OFFSETS <= 0
MAX_DEPTH = 16

ORDERINGS: dict[str, Callable[..., np.ndarray]] = {
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
}
FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **ORDERINGS,
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "LogicalNot": np.logical_not,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "SelectV2": np.where,
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Log": np.log,
}
FILLS = {"OnesLike": 1, "ZerosLike": 0}


def row_of(value: Value, depth: int = 0) -> np.ndarray | None:
    """None unless its values depend on nothing but whether the key is before or after the query."""
    if value.constant is not None:
        return _row_of_constant(value.constant)
    if value.node is None or depth > MAX_DEPTH:
        return None
    with np.errstate(all="ignore"):
        row = _row_of_step(value.node, depth + 1)
        if row is None or row[0] != row[1] or row[3] != row[4]:
            return None
        return row.astype(value.dtype)


def _row_of_constant(array: np.ndarray) -> np.ndarray | None:
    if array.dtype == object or not array.size:
        return None
    if np.all(array == array.flat[0]):
        return np.full(len(OFFSETS), array.flat[0])
    if array.ndim < 2 or min(array.shape[-2:]) < 2:
        return None
    corner = array.reshape(-1, *array.shape[-2:])[0]
    row = np.array([corner[1, 0], corner[1, 0], corner[0, 0], corner[0, 1], corner[0, 1]])
    queries, keys = np.ogrid[: array.shape[-2], : array.shape[-1]]
    return row if np.all(array == row[2 + np.sign(keys - queries)]) else None


def _row_of_step(node: Node, depth: int) -> np.ndarray | None:
    name = elementwise_name(node)
    if isinstance(node.op, Create):
        return np.full(len(OFFSETS), node.op.fill) if node.op.function == "full" else None
    if name in FILLS:
        return np.full(len(OFFSETS), FILLS[name])
    if name in ORDERINGS and (row := _compared_positions(node)) is not None:
        return row
    if name in FUNCTIONS:
        rows = []
        for operand in node.inputs:
            rows.append(row_of(operand, depth))
            if rows[-1] is None:
                return None
        return FUNCTIONS[name](*rows)
    if isinstance(node.op, Cast | Triangle | Transpose | Index | Reshape | Repeat):
        row = row_of(node.inputs[0], depth)
        return None if row is None else _moved(node, row)
    return None


def _moved(node: Node, row: np.ndarray) -> np.ndarray | None:
    x, y = node.inputs[0], node.outputs[0]
    match node.op:
        case Triangle(int() | None as lower, int() | None as upper):
            first, last = -FAR if lower is None else -lower, FAR if upper is None else upper
            kept = np.clip(OFFSETS, first, last) == OFFSETS
            is_followed = {lower, upper} <= {None, 0, -1} and 1 not in x.shape[-2:]
            return np.where(kept, row, 0) if is_followed else None
        case Triangle():
            return None
        case _ if isinstance(node.op, Cast) or np.all(row == row[0]):
            return row
        case Transpose(axes) if axes[-2:] == (x.rank - 1, x.rank - 2):
            return row[::-1]
        case Index(items) if all(map(_is_from_the_start, items[-2:])):
            return row if 1 not in y.shape[-2:] else None
        case Repeat("repeat", amounts) if amounts[-2:] == (1, 1):
            return row
        case Repeat("expand", _):
            return row
        case Reshape() if x.shape[-2:] == y.shape[-2:] and _keeps_matrices(node):
            return row
    return None


def _is_from_the_start(item: object) -> bool:
    return isinstance(item, slice) and item.start in (None, 0) and item.step in (None, 1)


def _keeps_matrices(reshape: Node) -> bool:
    """Where the lengths are open, the traces must show that the last two stay."""
    x, y = reshape.inputs[0], reshape.outputs[0]
    before, after = ([shape[-2:] for shape in value.examples] for value in (x, y))
    return None not in x.shape[-2:] or (bool(before) and before == after)


def _compared_positions(node: Node) -> np.ndarray | None:
    """For `keys <= queries[:, None]` and the like, where both are ranges."""
    left, right = map(positions, node.inputs)
    if left is None or right is None or {left[0], right[0]} != {-1, -2}:
        return None
    sides = [start + OFFSETS if axis == -1 else start for axis, start in (left, right)]
    return ORDERINGS[elementwise_name(node)](*sides)


def positions(value: Value) -> tuple[int, int] | None:
    """For a range: along which axis it counts, from the end, and the number that it starts at."""
    node = value.node
    long_axes = [axis - value.rank for axis, size in enumerate(value.shape) if size != 1]
    if node is None or len(long_axes) != 1:
        return None
    if isinstance(node.op, Create):
        is_range = node.op.function == "arange" and node.op.sizes[:-1] in ((), (0,))
        return (-1, 0) if is_range else None
    adds_one = elementwise_name(node) == "AddV2" and number(node.inputs[1]) == 1
    is_cast = isinstance(node.op, Cast) and node.op.dtype in ("int32", "int64", "float32")
    if not (adds_one or is_cast or only_reshapes(node.op) or isinstance(node.op, Transpose)):
        return None
    inner = positions(node.inputs[0])
    return None if inner is None else (long_axes[0], inner[1] + int(adds_one))
