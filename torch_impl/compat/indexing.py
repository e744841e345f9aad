"""TensorFlow's top-k, segment reductions and updates by index."""

import math

import torch


def top_k(x: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Of equal values the earlier comes first, which `torch.topk` does not promise."""
    values, indices = x.sort(dim=-1, descending=True, stable=True)
    return values[..., :k], indices[..., :k]


def segment_sum(values: torch.Tensor, ids: torch.Tensor, count: int) -> torch.Tensor:
    """The sum of the rows that have each id. Rows with a negative id are dropped."""
    sums = values.new_zeros((count + 1, *values.shape[1:]))
    return sums.scatter_add(0, segment_index(values, ids, count), values)[:count]


def segment_reduce(
    values: torch.Tensor, ids: torch.Tensor, count: int, reduction: str
) -> torch.Tensor:
    """As `segment_sum`. A segment without rows gets the reduction's neutral value."""
    limits = torch.finfo(values.dtype) if values.is_floating_point() else torch.iinfo(values.dtype)
    neutral = {"amax": limits.min, "amin": limits.max, "prod": 1}[reduction]
    start = values.new_full((count + 1, *values.shape[1:]), neutral)
    return start.scatter_reduce(0, segment_index(values, ids, count), values, reduction)[:count]


def segment_index(values: torch.Tensor, ids: torch.Tensor, count: int) -> torch.Tensor:
    """The id of each value, where those that are dropped have the spare id `count`."""
    ids = torch.where(ids < 0, count, ids.long())
    return ids.reshape(-1, *[1] * (values.dim() - 1)).expand_as(values)


def bincount(x: torch.Tensor, length: int, weights: torch.Tensor) -> torch.Tensor:
    """For each row, the sum of the weights of each number below `length`."""
    sums = weights.new_zeros((*x.shape[:-1], length + 1))
    return sums.scatter_add(-1, x.long().clamp(max=length), weights)[..., :length]


def index_reduce(
    x: torch.Tensor,
    indices: list[torch.Tensor],
    values: torch.Tensor,
    reduction: str,
    include_self: bool = True,
) -> torch.Tensor:
    """A copy of `x`, where each place that is named has the reduction of the values sent to it."""
    places = torch.arange(math.prod(x.shape), device=x.device).reshape(x.shape)[tuple(indices)]
    values = values.expand_as(places).flatten()
    flat = x.flatten()
    flat = flat.scatter_reduce(0, places.flatten(), values, reduction, include_self=include_self)
    return flat.reshape(x.shape)


def slice_update(x: torch.Tensor, starts: list[int], values: torch.Tensor) -> torch.Tensor:
    """A copy of `x` with a block of new values, which is moved inwards if it would stick out."""
    block = []
    for start, length, limit in zip(starts, values.shape, x.shape, strict=True):
        start = min(max(start, 0), limit - length)
        block.append(slice(start, start + length))
    x = x.clone()
    x[tuple(block)] = values
    return x
