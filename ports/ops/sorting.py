"""Sorting, the largest values, and searching what is sorted. Equal values keep their order."""

from dataclasses import dataclass, replace

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.tree import Expression, omit_if_default
from ports.graph.core import Op, Size, Value
from ports.graph.orders import Order
from ports.ops.elementwise import compute, converted
from ports.ops.gather import with_trailing_axes
from ports.ops.indexing import Gather, along, with_new_axis
from ports.ops.parameters import TensorOrNumber
from ports.ops.reduce import reduced
from ports.ops.registry import Call, RefusedError, reads, reads_torch, sizes
from ports.ops.torch_call import TorchCall


def _reversed_order(code: Expression, dtype: str) -> Expression:
    """Values that sort the other way. A flip would reverse the order of equal values too."""
    return -1 - code if "int" in dtype else -code  # the lowest integer has no negative


@dataclass(frozen=True)
class Sort(Op):
    """The sorted values, or the indices that sort them."""

    axis: int
    descending: bool
    indices: bool

    keeps_open_axes = True
    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        x, order = emitter.as_held(emitter.x)
        dim, descending = order.index(self.axis), omit_if_default(self.descending, False)
        method = "argsort" if self.indices else "sort"
        code = x.method(method, dim=dim, descending=descending, stable=True)
        emitter.give(code if self.indices else code[0], order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        def turned(code: Expression) -> Expression:
            return _reversed_order(code, emitter.x.dtype) if self.descending else code

        x, order = emitter.as_held(emitter.x)
        function = "ops.argsort" if self.indices else "ops.sort"
        code = tree.call(function, turned(x), axis=order.index(self.axis))
        emitter.give(tree.call("ops.cast", code, "int64") if self.indices else turned(code), order)


@dataclass(frozen=True)
class TopK(Op):
    """The values in order, and their indices."""

    axis: int
    count: Size
    largest: bool = True

    def to_torch(self, emitter: Emitter) -> None:
        self._write(emitter, "top_k")

    def to_keras(self, emitter: KerasEmitter) -> None:
        self._write(emitter, "ops.top_k")

    def _write(self, emitter: Emitter, function: str) -> None:
        def turned(code: Expression) -> Expression:
            return code if self.largest else _reversed_order(code, emitter.x.dtype)

        order: Order = (*(a for a in emitter.order(emitter.x) if a != self.axis), self.axis)
        code = tree.call(function, turned(emitter.get(emitter.x, order)), emitter.size(self.count))
        values, indices = emitter.unpack(code, 2)
        emitter.give_all([turned(values), indices], order)


@dataclass(frozen=True)
class SearchSorted(Op):
    """Where its second input's values would go in the sorted last axis of its first."""

    side: str

    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        # PyTorch warns of any other tensors.
        given = (emitter.get(value).method("contiguous") for value in emitter.inputs)
        side = omit_if_default(self.side, "left")
        emitter.give(tree.call("torch.searchsorted", *given, side=side, out_int32=True))

    def to_keras(self, emitter: KerasEmitter) -> None:
        side = omit_if_default(self.side, "left")
        emitter.give(tree.call("ops.searchsorted", *map(emitter.get, emitter.inputs), side=side))


def _signed(call: Call, x: Value) -> Value:
    """Keras sorts one way only, and the other way by negating."""
    return converted(call, x, "int32") if x.dtype in ("bool", "uint8") else x


def _as_results(call: Call, *values: Value) -> list[Value]:
    pairs = zip(values, call.results, strict=True)
    return [converted(call, y, like.dtype) for y, like in pairs]


def _sorted(call: Call, x: Value, dim: int, descending: bool) -> tuple[Value, Value]:
    x = _signed(call, x)
    values = call.add(Sort(dim % x.rank, descending, False), x, shape=x.shape, dtype=x.dtype)
    indices = call.add(Sort(dim % x.rank, descending, True), x, shape=x.shape, dtype="int64")
    return values, indices


def _top(call: Call, x: Value, count: Size, dim: int, largest: bool) -> list[Value]:
    x = _signed(call, x)
    like = [replace(call.result, dtype=dtype) for dtype in (x.dtype, "int32")]
    return _as_results(call, *call.add_many(TopK(dim % x.rank, count, largest), [x], like))


@reads("tf.TopKV2", ignored=("sorted", "Tk", "index_type"))
def top_k(call: Call) -> list[Value]:
    x, (count,) = call.x, sizes(call.inputs[1])
    if count == x.shape[-1]:  # TensorFlow sorts by taking all of the last axis, from the top
        return _as_results(call, *_sorted(call, x, -1, True))
    return _top(call, x, count, -1, largest=True)


@reads("tf.LowerBound", "tf.UpperBound")
def bound(call: Call) -> Value:
    side = "left" if call.kind == "tf.LowerBound" else "right"
    places = call.add(SearchSorted(side), *call.inputs, dtype="int32")
    return converted(call, places, call.result.dtype)


@reads_torch("sort", "argsort", "msort")
def torch_sort(
    call: TorchCall,
    x: Value,
    dim: int = -1,
    descending: bool = False,
    stable: bool | None = None,
) -> list[Value]:
    if call.kind == "torch.msort":
        return _as_results(call, _sorted(call, x, 0, False)[0])
    values, indices = _sorted(call, x, dim, descending)
    return _as_results(call, *([indices] if call.kind == "torch.argsort" else [values, indices]))


@reads_torch("topk")
def torch_top_k(
    call: TorchCall,
    x: Value,
    k: Size,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> list[Value]:
    return _top(call, x, k, dim, largest)


@reads_torch("kthvalue")
def kth_value(
    call: TorchCall, x: Value, k: int, dim: int = -1, keepdim: bool = False
) -> list[Value]:
    axis = dim % x.rank
    item = slice(k - 1, k) if keepdim else k - 1
    return [along(call, y, axis, item) for y in _sorted(call, x, axis, False)]


@reads_torch("searchsorted")
def search_sorted(
    call: TorchCall,
    sorted_sequence: Value,
    x: TensorOrNumber,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    edges, side = sorted_sequence, side or ("right" if right else "left")
    if not isinstance(x, Value):
        raise RefusedError("it searches for a plain number")
    if sorter:
        edges = call.add(
            Gather(edges.rank - 1, True), edges, sorter, shape=edges.shape, dtype=edges.dtype
        )
    dtype = next((value.dtype for value in (edges, x) if "float" in value.dtype), "int64")
    edges, x = converted(call, edges, dtype), converted(call, x, dtype)
    if edges.rank == 1:
        places = call.add(SearchSorted(side), edges, x, dtype="int32")
    else:  # Keras searches one sequence only, so count the edges that come before each value
        pair = with_new_axis(call, edges, edges.rank - 1), with_trailing_axes(call, x, 1)
        before = compute(call, "Less" if side == "left" else "LessEqual", *pair, dtype=dtype)
        places = reduced(call, "sum", converted(call, before, "int32"), -1, False)
    return converted(call, places, call.result.dtype)


@reads_torch("bucketize")
def bucketize(
    call: TorchCall, x: Value, boundaries: Value, *, out_int32: bool = False, right: bool = False
) -> Value:
    return search_sorted(call, boundaries, x, right=right)
