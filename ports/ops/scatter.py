"""Writing by index tensors: scatters, updates of a block, segment reductions and counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import Role
from ports.codegen.tree import Expression, omit_if_default
from ports.graph.core import SIZE, Op, Size, Value
from ports.ops.elementwise import Cast, compute, converted, is_number
from ports.ops.gather import (
    columns,
    cut_to,
    flattened,
    require_valid_indices,
    with_an_axis,
    with_axes_first,
    with_leading_axes_at,
    with_trailing_axes,
)
from ports.ops.parameters import TensorOrNumber
from ports.ops.reduce import reduced
from ports.ops.registry import Call, RefusedError, reads, reads_torch, sizes
from ports.ops.scalars import as_size
from ports.ops.shape import joined, reshaped
from ports.ops.sizes import Create, arithmetic, is_zeros, lengths_of, product
from ports.ops.torch_call import TorchCall

# PyTorch's names for reductions, by TensorFlow's.
REDUCTIONS = {"Update": "", "Add": "sum", "Sub": "sum", "Sum": "sum"}
REDUCTIONS |= {"Max": "amax", "Min": "amin", "Prod": "prod"}


@dataclass(frozen=True)
class Scatter(Op):
    """A copy of a tensor with new values in it. Its inputs are that, the values, and the indices.

    With an `axis` there is one index, with a place along that axis for each value. Without, there
    is an index for each leading axis, as in `x[i, j] = values`.
    """

    reduction: str = ""  # of the values that go to one place; without one, the last stays
    include_self: bool = True
    axis: int | None = None

    keeps_open_axes = True
    is_pure = True

    @property
    def only_puts_or_adds(self) -> bool:
        return self.reduction in ("", "sum") and self.include_self

    def to_torch(self, emitter: Emitter) -> None:
        x, values, *indices = map(emitter.get, emitter.inputs)
        include_self = omit_if_default(self.include_self, True)
        if self.axis is not None:
            given = self.axis, indices[0].method("long"), values.method("expand_as", indices[0])
            if self.reduction:
                code = x.method("scatter_reduce", *given, self.reduction, include_self=include_self)
            else:
                code = x.method("scatter", *given)
        elif self.only_puts_or_adds:
            code = x.method("index_put", tuple(indices), values, accumulate=self._accumulate)
        else:
            code = tree.call(
                "index_reduce", x, indices, values, self.reduction, include_self=include_self
            )
        emitter.give(code)

    def to_keras(self, emitter: KerasEmitter) -> None:
        x = emitter.get(emitter.x)
        values, *given = (_number_or_tensor(emitter, value) for value in emitter.inputs[1:])
        indices = given if self.axis is None else tree.call("indices_along", *given, axis=self.axis)
        if self.only_puts_or_adds:
            code = tree.call("index_put", x, indices, values, accumulate=self._accumulate)
        else:
            include_self = omit_if_default(self.include_self, True)
            code = tree.call(
                "index_reduce", x, indices, values, self.reduction, include_self=include_self
            )
        emitter.give(code, role=Role.HELPER)

    @property
    def _accumulate(self) -> tree.Omittable:
        return omit_if_default(self.reduction == "sum", False)


def _number_or_tensor(emitter: Emitter, value: Value) -> Expression:
    return emitter.operand(value, ()) if is_number(value) else emitter.get(value)


@dataclass(frozen=True)
class Segments(Op):
    """The rows of its first input, reduced by the ids in its second."""

    reduction: str
    count: Size

    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        given = *map(emitter.get, emitter.inputs), emitter.size(self.count)
        if self.reduction == "sum":
            emitter.give(tree.call("segment_sum", *given))
        else:
            emitter.give(tree.call("segment_reduce", *given, self.reduction))

    def to_keras(self, emitter: KerasEmitter) -> None:
        given = *map(emitter.get, emitter.inputs), emitter.size(self.count)
        emitter.give(tree.call(f"ops.segment_{self.reduction.removeprefix('a')}", *given))


@dataclass(frozen=True)
class Bincount(Op):
    """TensorFlow's, of numbers and their weights."""

    length: Size

    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        x, weights = map(emitter.get, emitter.inputs)
        emitter.give(tree.call("bincount", x, emitter.size(self.length), weights))


@dataclass(frozen=True)
class SliceUpdate(Op):
    starts: tuple[Size, ...]

    keeps_open_axes = True
    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        x, order = emitter.as_held(emitter.x)
        starts = [emitter.size(self.starts[axis]) for axis in order]
        values = emitter.get(emitter.inputs[1], order)
        emitter.give(tree.call("slice_update", x, starts, values), order)


def scattered(
    call: Call, op: Scatter, x: Value, values: TensorOrNumber, indices: Sequence[Value]
) -> Value:
    if op.reduction and x.dtype == "bool":
        raise RefusedError("it reduces truth values by index")
    if op.reduction == "mean" and "int" in x.dtype:
        raise RefusedError("it takes the mean of integers by index")
    values = converted(call, values, x.dtype)
    if values.dtype == SIZE:
        values = call.add(Cast(x.dtype), values, shape=(), dtype=x.dtype)
    return call.add(op, x, values, *indices, shape=x.shape, dtype=x.dtype)


def segments(call: Call, reduction: str, values: Value, ids: Value, count: Size) -> Value:
    shape = (count if isinstance(count, int) else None, *values.shape[1:])
    return call.add(Segments(reduction, count), values, ids, shape=shape, dtype=values.dtype)


def _largest_id_and_one(call: Call, ids: Value) -> Size:
    """0 where there are no ids."""
    ids = joined(call, [Value.of(np.array([-1], ids.dtype)), ids], 0)
    return arithmetic(call, "+", as_size(call, reduced(call, "amax", ids, None, False)), 1)


def _ones_like(call: Call, x: Value) -> Value:
    return compute(call, "OnesLike", x)


@reads(*(f"tf.TensorScatter{name}" for name in ("Update", "Add", "Sub", "Max", "Min")))
def tensor_scatter(call: Call, *, bad_indices_policy: str = "") -> Value:
    require_valid_indices(bad_indices_policy)
    x, indices, values = call.inputs
    name = call.kind.removeprefix("tf.TensorScatter")
    values = compute(call, "Neg", values) if name == "Sub" else values
    return scattered(call, Scatter(REDUCTIONS[name]), x, values, _scatter_indices(call, indices))


def _scatter_indices(call: Call, indices: Value) -> list[Value]:
    """Unlike `gather_nd`, the scatters take a vector for several places along the first axis."""
    return [indices] if indices.rank == 1 else columns(call, indices)


@reads("tf.ScatterNd")
def scatter_nd(call: Call, *, bad_indices_policy: str = "") -> Value:
    require_valid_indices(bad_indices_policy)
    indices, values, shape = call.inputs
    zeros = call.add(Create("full", tuple(sizes(shape)), 0), values)
    return scattered(call, Scatter("sum"), zeros, values, _scatter_indices(call, indices))


@reads("tf.XlaDynamicUpdateSlice")
def slice_update(call: Call) -> Value:
    x, values, starts = call.inputs
    return call.add(SliceUpdate(tuple(sizes(starts))), x, values)


@reads(*(f"tf.UnsortedSegment{name}" for name in ("Sum", "Max", "Min", "Prod")))
def unsorted_segments(call: Call) -> Value:
    values, ids, count = call.inputs
    if ids.rank != 1:
        lengths = lengths_of(call, values)
        values = reshaped(call, values, [product(call, lengths[: ids.rank]), *lengths[ids.rank :]])
    reduction = REDUCTIONS[call.kind.removeprefix("tf.UnsortedSegment")]
    return call.add(Segments(reduction, *sizes(count)), values, flattened(call, ids))


@reads(*(f"tf.Segment{name}" for name in ("Sum", "Mean", "Max", "Min", "Prod")))
def sorted_segments(call: Call) -> Value:
    """There are as many as the last id says. One without rows is 0, or 1 for a product."""
    values, ids = call.inputs
    name, count = call.kind.removeprefix("tf.Segment"), _largest_id_and_one(call, ids)
    result = segments(call, REDUCTIONS.get(name, "sum"), values, ids, count)
    if name in ("Sum", "Prod"):
        return result
    rows = segments(call, "sum", _ones_like(call, ids), ids, count)
    rows = with_trailing_axes(call, rows, values.rank - 1)
    if name != "Mean":
        return compute(call, "SelectV2", rows, result, 0)
    if "int" in values.dtype:
        raise RefusedError("it takes the mean of integers by index")
    return compute(call, "RealDiv", result, compute(call, "Maximum", rows, 1))


@reads("tf.Bincount", "tf.DenseBincount")
def bincount(call: Call, *, binary_output: bool = False) -> Value:
    x, length, weights = call.inputs
    if call.result.rank == 1:
        x = flattened(call, x)
    if 0 in weights.shape or binary_output:
        weights = _ones_like(call, x)
    elif call.result.rank == 1:
        weights = flattened(call, weights)
    counts = call.add(Bincount(*sizes(length)), x, weights)
    return compute(call, "Minimum", counts, 1) if binary_output else counts


@reads_torch("bincount")
def torch_bincount(
    call: TorchCall, x: Value, weights: Value | None = None, minlength: Size = 0
) -> Value:
    ids = converted(call, x, "int32")
    if isinstance(minlength, int) and minlength:  # as one more id, since Keras compares no sizes
        last = Value.of(np.array([minlength - 1], np.int32))
        count = _largest_id_and_one(call, joined(call, [last, ids], 0))
    elif minlength:
        largest = reduced(call, "amax", ids, None, False)
        longer = compute(call, "AddV2", largest, 1, dtype="int32")
        count = as_size(call, compute(call, "Maximum", longer, minlength, dtype="int32"))
    else:
        count = _largest_id_and_one(call, ids)
    values = converted(call, weights or _ones_like(call, x), call.result.dtype)
    return segments(call, "sum", values, ids, count)


@reads_torch("scatter")
def torch_scatter(
    call: TorchCall,
    x: Value,
    dim: int,
    index: Value,
    src: TensorOrNumber | None = None,
    *,
    value: float = 0,
    reduce: str | None = None,
) -> Value:
    reduction = {None: "", "add": "sum", "multiply": "prod"}[reduce]
    return scatter_reduce(call, x, dim, index, value if src is None else src, reduction)


@reads_torch("scatter_add")
def scatter_add(call: TorchCall, x: Value, dim: int, index: Value, src: Value) -> Value:
    return scatter_reduce(call, x, dim, index, src, "sum")


@reads_torch("scatter_reduce")
def scatter_reduce(
    call: TorchCall,
    x: Value,
    dim: int,
    index: Value,
    src: TensorOrNumber,
    reduce: str,
    *,
    include_self: bool = True,
) -> Value:
    if 0 in index.shape:
        return x
    index = with_an_axis(call, index)
    if isinstance(src, Value) and src.rank:
        src = cut_to(call, src, index)
    op = Scatter({"max": "amax", "min": "amin"}.get(reduce, reduce), include_self, dim % x.rank)
    return scattered(call, op, x, src, [index])


def _along_axis(
    call: Call, op: Scatter, x: Value, dim: int, index: Value, values: TensorOrNumber
) -> Value:
    """For the functions that write whole slices of `x`."""
    axis, index = dim % x.rank, with_an_axis(call, index)
    rows = with_axes_first(call, x, [axis])
    if isinstance(values, Value) and values.rank:
        values = with_axes_first(call, values, [axis])
    if op == Scatter("sum") and x.dtype != "bool" and isinstance(values, Value) and values.rank:
        sums = segments(call, "sum", values, index, _length(call, x, axis))
        rows = sums if is_zeros(x) else compute(call, "AddV2", rows, sums)
    else:
        rows = scattered(call, op, rows, values, [index])
    return with_leading_axes_at(call, rows, 1, axis)


def _length(call: Call, x: Value, axis: int) -> Size:
    """Without making `x`, if it is only zeros of that size."""
    op = x.node and x.node.op
    if isinstance(op, Create) and op.function == "full":
        return op.sizes[axis]
    return lengths_of(call, x)[axis]


@reads_torch("index_add")
def index_add(
    call: TorchCall, x: Value, dim: int, index: Value, source: Value, *, alpha: float = 1
) -> Value:
    source = source if alpha == 1 else compute(call, "Mul", source, alpha)
    return _along_axis(call, Scatter("sum"), x, dim, index, source)


@reads_torch("index_copy")
def index_copy(call: TorchCall, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _along_axis(call, Scatter(), x, dim, index, source)


@reads_torch("index_fill")
def index_fill(call: TorchCall, x: Value, dim: int, index: Value, value: TensorOrNumber) -> Value:
    if isinstance(value, Value) and value.constant is None:
        # Its gradient counts a slice once, however often the index names it.
        is_named = compute(call, "ZerosLike", x)
        is_named = _along_axis(call, Scatter(), is_named, dim, index, 1)
        return compute(call, "SelectV2", is_named, value, x)
    return _along_axis(call, Scatter(), x, dim, index, value)


@reads_torch("index_reduce")
def index_reduce(
    call: TorchCall,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduce: str,
    *,
    include_self: bool = True,
) -> Value:
    return _along_axis(call, Scatter(reduce, include_self), x, dim, index, source)


@reads_torch("put")
def put(call: TorchCall, x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    op = Scatter("sum" if accumulate else "")
    flat = scattered(
        call, op, flattened(call, x), flattened(call, source), [flattened(call, index)]
    )
    return reshaped(call, flat, lengths_of(call, x))
