"""`EmbeddingBag`, read as a lookup and a reduction of each bag's rows."""

from ports.graph.core import Value
from ports.ops.dense import Embedding
from ports.ops.elementwise import compute, converted
from ports.ops.gather import gathered, positions, with_trailing_axes
from ports.ops.reduce import reduced
from ports.ops.registry import RefusedError, reads_torch
from ports.ops.scatter import segments
from ports.ops.sizes import arithmetic, lengths_of
from ports.ops.sorting import SearchSorted
from ports.ops.torch_call import TorchCall


@reads_torch("embedding_bag")
def embedding_bag(
    call: TorchCall,
    x: Value,
    weight: Value,
    offsets: Value | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Value:
    if len(call.results) > 1:
        raise RefusedError("it calls torch.embedding_bag; F.embedding_bag has a port")
    if max_norm is not None or scale_grad_by_freq:
        raise RefusedError("its embedding has max_norm or scale_grad_by_freq")
    if call.owns(weight):
        rows = call.add(Embedding(call.take(weight)), x, shape=(*x.shape, weight.shape[1]))
    else:
        rows = gathered(call, weight, 0, x)
    if per_sample_weights:
        rows = compute(call, "Mul", rows, with_trailing_axes(call, per_sample_weights, 1))
    is_kept = None
    if padding_idx is not None:
        is_kept = compute(call, "NotEqual", x, padding_idx % (weight.shape[0] or 1), dtype=x.dtype)
    if offsets is None:
        return _of_equal_bags(call, rows, is_kept, mode)

    count = arithmetic(call, "-", lengths_of(call, offsets)[0], int(include_last_offset))
    starts = converted(call, offsets, "int32")
    bags = call.add(
        SearchSorted("right"), starts, positions(call, x, 0), shape=x.shape, dtype="int32"
    )
    bags = compute(call, "Sub", bags, 1, dtype="int32")
    if include_last_offset:  # ids past it belong to no bag
        is_inside = compute(call, "Less", bags, count, dtype="int32")
        bags = compute(call, "SelectV2", is_inside, bags, -1, dtype="int32")
    if is_kept:
        bags = compute(call, "SelectV2", is_kept, bags, -1, dtype="int32")
    y = segments(call, "amax" if mode == "max" else "sum", rows, bags, count)
    sizes = segments(call, "sum", compute(call, "OnesLike", bags), bags, count)
    return _finished(call, y, with_trailing_axes(call, sizes, 1), mode)


def _of_equal_bags(call: TorchCall, rows: Value, is_kept: Value | None, mode: str) -> Value:
    if is_kept is None:
        return reduced(call, "amax" if mode == "max" else mode, rows, 1, False)
    is_kept = with_trailing_axes(call, is_kept, 1)
    rows = compute(call, "SelectV2", is_kept, rows, float("-inf") if mode == "max" else 0)
    y = reduced(call, "amax" if mode == "max" else "sum", rows, 1, False)
    return _finished(
        call, y, reduced(call, "sum", converted(call, is_kept, y.dtype), 1, False), mode
    )


def _finished(call: TorchCall, y: Value, sizes: Value, mode: str) -> Value:
    """From each bag's sum or maximum, and its size. An empty bag gives zeros."""
    if mode == "mean":
        return compute(call, "RealDiv", y, compute(call, "Maximum", sizes, 1))
    return compute(call, "SelectV2", sizes, y, 0) if mode == "max" else y
