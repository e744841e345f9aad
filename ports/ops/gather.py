"""Reading by index tensors, along one axis or several at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import Role
from ports.graph.core import SIZE, Op, Shape, Size, Value
from ports.ops.indexing import ALL, Gather, Index, along, indexed
from ports.ops.registry import Call, RefusedError, axes, reads, reads_torch, sizes
from ports.ops.shape import Join, Repeat, Reshape, transposed
from ports.ops.sizes import Create, lengths_of
from ports.ops.torch_call import TorchCall


@dataclass(frozen=True)
class TakeAt(Op):
    """`x[i, j]`. Its inputs are a tensor, and an index for each of its leading axes."""

    is_pure = True

    @property
    def title(self) -> str:
        return "indexing"

    def to_torch(self, emitter: Emitter) -> None:
        x, *indices = map(emitter.get, emitter.inputs)
        emitter.give(x[tuple(indices)])

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, *indices = map(emitter.get, emitter.inputs)
        emitter.give(tree.call("take_at", x, indices), role=Role.HELPER)


def broadcast_shape(values: Sequence[Value]) -> Shape:
    rank, shape = max(value.rank for value in values), list[int | None]()
    for axis in range(-rank, 0):
        lengths = {value.shape[axis] for value in values if value.rank >= -axis} - {1}
        fixed = [length for length in lengths if length is not None]
        shape.append(fixed[0] if fixed else next(iter(lengths), 1))
    return tuple(shape)


def gathered(call: Call, x: Value, axis: int, index: Value) -> Value:
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    return call.add(Gather(axis), x, index, shape=shape, dtype=x.dtype)


def taken_at(call: Call, x: Value, indices: Sequence[Value]) -> Value:
    if len(indices) == 1:
        return gathered(call, x, 0, indices[0])
    shape = (*broadcast_shape(indices), *x.shape[len(indices) :])
    return call.add(TakeAt(), x, *indices, shape=shape, dtype=x.dtype)


def with_axes_first(call: Call, x: Value, first: Sequence[int]) -> Value:
    return transposed(call, x, [*first, *(axis for axis in range(x.rank) if axis not in first)])


def with_leading_axes_at(call: Call, x: Value, count: int, place: int) -> Value:
    """With its first `count` axes moved, so that `place` others come before them."""
    others = range(count, x.rank)
    return transposed(call, x, [*others[:place], *range(count), *others[place:]])


def with_trailing_axes(call: Call, x: Value, count: int) -> Value:
    if x.constant is not None:
        return Value.of(x.constant.reshape(x.constant.shape + (1,) * count))
    return indexed(call, x, [*[ALL] * x.rank, *[None] * count])


def flattened(call: Call, x: Value) -> Value:
    if x.rank == 1:
        return x
    length = None if None in x.shape else int(np.prod([n or 0 for n in x.shape]))
    return call.add(Reshape((-1,)), x, shape=(length,), dtype=x.dtype)


def positions(call: Call, x: Value, axis: int) -> Value:
    """0, 1, 2 and so on, as far as that axis is long."""
    length = lengths_of(call, x)[axis]
    if isinstance(length, int):
        return Value.of(np.arange(length, dtype=np.int32))
    return call.add(Create("arange", (length,)), x, shape=(None,), dtype="int32")


def cut_to(call: Call, x: Value, index: Value, but: int | None = None) -> Value:
    """PyTorch's pointwise indices may be shorter than `x` along any axis."""
    cuts = []
    for axis, length in enumerate(lengths_of(call, index)):
        ours, theirs = ([shape[axis] for shape in value.examples] for value in (x, index))
        is_whole = x.shape[axis] == index.shape[axis] and (x.shape[axis] or ours == theirs)
        cuts.append(ALL if axis == but or is_whole else slice(length))
    return indexed(call, x, [*cuts])


def columns(call: Call, indices: Value) -> list[Value]:
    """An index for each axis, from TensorFlow's form, which has them along its last axis."""
    count, last = indices.shape[-1], indices.rank - 1
    if not count:
        raise RefusedError("its indices name no axis, or an open number of axes")
    if indices.constant is not None:
        return [Value.of(indices.constant[..., place]) for place in range(count)]
    if indices.node and indices.node.op == Join(last, stack=True) and last:
        return list(indices.node.inputs)
    return [along(call, indices, last, place) for place in range(count)]


@reads("tf.GatherV2", "tf.ResourceGather", ignored=("validate_indices",))
def gather(call: Call, *, batch_dims: int) -> Value:
    x, index, *given = call.inputs
    batch_dims += index.rank if batch_dims < 0 else 0
    axis = axes(given[0], x.rank)[0] if given else batch_dims
    if index.rank == 0 and (index.constant is not None or index.dtype == SIZE):
        return call.add(Index((*[ALL] * axis, *sizes(index), *[ALL] * (x.rank - axis - 1))), x)
    if not batch_dims:
        return call.add(Gather(axis), x, index)
    if x.rank == index.rank == batch_dims + 1:
        return call.add(Gather(axis, pointwise=True), x, index)
    rows = [
        with_trailing_axes(call, positions(call, index, place), index.rank - place - 1)
        for place in range(batch_dims)
    ]
    y = taken_at(call, with_axes_first(call, x, [*range(batch_dims), axis]), [*rows, index])
    between = range(index.rank, index.rank + axis - batch_dims)  # the batch and the axis
    return with_axes_first(call, y, [*range(batch_dims), *between])


@reads("tf.GatherNd", "tf.ResourceGatherNd")
def gather_nd(call: Call, *, bad_indices_policy: str = "") -> Value:
    require_valid_indices(bad_indices_policy)
    return taken_at(call, call.x, columns(call, call.inputs[1]))


def require_valid_indices(bad_indices_policy: str) -> None:
    if bad_indices_policy == "IGNORE":
        raise RefusedError("it ignores indices that are out of range")


def with_an_axis(call: Call, index: Value) -> Value:
    """PyTorch takes a single index for a vector of one."""
    return index if index.rank else with_trailing_axes(call, index, 1)


@reads_torch("index_select")
def index_select(call: TorchCall, x: Value, dim: int, index: Value) -> Value:
    return gathered(call, x, dim % x.rank, with_an_axis(call, index))


@reads_torch("gather")
def torch_gather(
    call: TorchCall, x: Value, dim: int, index: Value, *, sparse_grad: bool = False
) -> Value:
    axis, index = dim % x.rank, with_an_axis(call, index)
    x = cut_to(call, x, index, axis)
    y = call.add(Gather(axis, pointwise=True), x, index, shape=index.shape)
    return y if call.result.rank else along(call, y, 0, 0)


@reads_torch("take")
def take(call: TorchCall, x: Value, index: Value) -> Value:
    return gathered(call, flattened(call, x), 0, index)


@reads_torch("take_along_dim")
def take_along_dim(call: TorchCall, x: Value, indices: Value, dim: int | None = None) -> Value:
    if dim is None:
        return take(call, x, flattened(call, indices))
    axis = dim % x.rank
    x, indices = _repeated_like(call, x, indices, axis), _repeated_like(call, indices, x, axis)
    return call.add(Gather(axis, pointwise=True), x, indices)


def _repeated_like(call: Call, x: Value, other: Value, but: int) -> Value:
    """`x`, broadcast against `other` along every axis but one."""
    counts: list[Size] = [1] * x.rank
    shape = list(x.shape)
    for axis, length in enumerate(lengths_of(call, other)):
        if axis != but and x.shape[axis] == 1:
            counts[axis], shape[axis] = length, other.shape[axis]
    if tuple(shape) == x.shape:
        return x
    return call.add(Repeat("repeat", tuple(counts)), x, shape=tuple(shape), dtype=x.dtype)
