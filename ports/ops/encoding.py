"""From numbers to buckets, and from ids to the vectors that Keras's `output_mode` asks for."""

from dataclasses import dataclass

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.graph.core import Op, Value
from ports.ops.elementwise import Cast, compute, converted
from ports.ops.indexing import OneHot, along, indexed
from ports.ops.reduce import Reduce
from ports.ops.registry import Call, RefusedError, reads
from ports.report.causes import Cause

EXACT_IN_FLOAT32 = 1 << 24


@dataclass(frozen=True)
class Bucketize(Op):
    """A value on a boundary is in the bucket above it."""

    boundaries: tuple[float, ...]  # which TensorFlow holds in float32

    keeps_open_axes = True
    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        boundaries = emitter.buffer(np.array(self.boundaries, emitter.x.dtype), "boundaries")
        x = emitter.get(emitter.x)
        emitter.give(tree.call("torch.bucketize", x, boundaries, right=True))


@dataclass(frozen=True)
class CountIds(Op):
    """For each row of ids. A second input has their weights."""

    depth: int
    is_binary: bool

    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        ids, *weights = map(emitter.get, emitter.inputs)
        function = "multi_hot" if self.is_binary else "count_ids"
        emitter.give(tree.call(function, ids, self.depth, *weights))


def takes_dense(call: Call) -> bool:
    """With a sparse or ragged input a layer is traced through, and its ops are refused."""
    return isinstance(call.x, Value)


def refuse_sparse(sparse: bool, ragged: bool = False) -> None:
    if sparse or ragged:
        option = "sparse" if sparse else "ragged"
        raise RefusedError(f"it gives a {option} tensor; with {option}=False it has a port")


def encoded(
    call: Call,
    ids: Value,
    output_mode: str,
    idf_weights: np.ndarray | None = None,
    count_weights: Value | None = None,
) -> Value:
    """The call's result, from its int64 ids. Those past the result's width are left out."""
    if output_mode == "int":
        return converted(call, ids, call.result.dtype)
    depth = call.result.shape[-1]
    if not depth:
        raise RefusedError("the width of its result is unknown")
    if output_mode == "one_hot":
        return _one_hot(call, ids, depth)
    counts = _counts(call, ids, depth, output_mode == "multi_hot", count_weights)
    if idf_weights is None:
        return converted(call, counts, call.result.dtype)
    factors = Value.of(idf_weights)
    factors.name = "idf_weights"
    return compute(call, "Mul", counts, factors)


def _one_hot(call: Call, ids: Value, depth: int) -> Value:
    if ids.rank > 1 and ids.shape[-1] is None:
        raise RefusedError("it drops its input's last axis only where that has length 1")
    while ids.rank >= call.result.rank:
        ids = along(call, ids, ids.rank - 1, 0)
    return call.add(OneHot(depth), ids)


def _counts(call: Call, ids: Value, depth: int, is_binary: bool, weights: Value | None) -> Value:
    if weights and (ids.rank != 2 or weights.shape != ids.shape):
        raise RefusedError("its count_weights are not one for each id of a row")
    if ids.rank > 2:  # Keras then sums over the first axis after the batch
        each = call.add(OneHot(depth), ids, shape=(*ids.shape, depth))
        return call.add(Reduce("amax" if is_binary else "sum", (1,), False), each)
    rows = ids if ids.rank == 2 else indexed(call, ids, [None])  # the whole batch is one row
    counts = call.add(
        CountIds(depth, is_binary),
        *([rows, weights] if weights else [rows]),
        shape=(rows.shape[0], depth),
        dtype=(weights or ids).dtype,
    )
    return counts if ids.rank == 2 else along(call, counts, 0, 0)


def _buckets(call: Call, boundaries: list[float]) -> Value:
    x = call.x if call.x.dtype == "float64" else converted(call, call.x, "float32")
    op = Bucketize(tuple(np.array(boundaries, np.float32).tolist()))
    return call.add(op, x, shape=x.shape, dtype="int64")


@reads("tf.Bucketize")
def bucketize(call: Call, *, boundaries: list[float]) -> Value:
    return converted(call, _buckets(call, boundaries), call.result.dtype)


@reads("Discretization", ignored=("num_bins", "epsilon"), when=takes_dense)
def discretization(
    call: Call, *, bin_boundaries: list[float], output_mode: str = "int", sparse: bool = False
) -> Value:
    refuse_sparse(sparse)
    return encoded(call, _buckets(call, bin_boundaries), output_mode)


@reads("CategoryEncoding", when=takes_dense)
def category_encoding(call: Call, *, num_tokens: int, output_mode: str, sparse: bool) -> Value:
    refuse_sparse(sparse)
    if call.keras_version == 2:
        message = "It raises on ids outside its range, which the port takes without a check."
        call.note(Cause.ASSERTION, message, "Check them before the call.")
    ids = call.x
    # Keras 3 casts its input to float when it is traced, which changes no id that counts.
    before = ids.node.inputs[0] if ids.node and isinstance(ids.node.op, Cast) else ids
    if ids.dtype == "float32" and before.dtype.startswith("int") and num_tokens < EXACT_IN_FLOAT32:
        ids = before
    weights = call.arguments.get("count_weights")
    weights = weights and converted(call, weights, call.result.dtype)
    return encoded(call, converted(call, ids, "int64"), output_mode, count_weights=weights)
