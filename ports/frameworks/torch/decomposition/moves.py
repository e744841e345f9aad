"""Functions that move values about."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ports.frameworks.torch.decomposition.table import decomposes, fixed
from ports.ops.registry import RefusedError


@decomposes("empty")
def empty(*size: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Any values will do, and zeros are the same in every run."""
    return torch.zeros(*size, dtype=dtype)


@decomposes("empty_like")
def empty_like(x: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
    return torch.zeros_like(x, dtype=dtype)


@decomposes("new_empty")
def new_empty(x: Tensor, *size: Any, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_zeros(*size, dtype=dtype)


@decomposes("fill")
def fill(x: Tensor, value: Tensor) -> Tensor:
    return torch.as_tensor(value).to(x.dtype).expand(x.shape)


@decomposes("linspace", whole=True)
def linspace(start: float, end: float, steps: int, *, dtype: torch.dtype | None = None) -> Tensor:
    if dtype and not dtype.is_floating_point:  # rounding would decide some of them
        raise RefusedError("it spaces integers evenly over an open size")
    # As PyTorch rounds: from the nearer end, and once for the product and the sum together.
    places = torch.arange(steps)
    first, last = (torch.zeros(()) + bound for bound in (start, end))
    step = ((last - first) / places[-1].clamp(min=1)).double()
    is_early = places < (places[-1] + 1).clamp(min=2) // 2
    spaced = torch.where(is_early, first + step * places, last - step * (places[-1] - places))
    return spaced.to(dtype or torch.float32)


@decomposes("roll")
def roll_flat(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    """The reader takes any roll by fixed amounts along given axes."""
    if dims not in ((), []):
        raise RefusedError("it rolls by an open size")
    return x.flatten().roll(shifts, 0).reshape(x.shape)


def _is_on_diagonal(rows: int, columns: int, offset: int) -> Tensor:
    return torch.arange(rows)[:, None] + offset == torch.arange(columns)


@decomposes("eye")
def eye(n: int, m: int | None = None, *, dtype: torch.dtype | None = None) -> Tensor:
    return _is_on_diagonal(n, n if m is None else m, 0).to(dtype or torch.float32)


@decomposes("fill_diagonal", whole=True)
def fill_diagonal(x: Tensor, fill_value: float) -> Tensor:
    if x.dim() != 2:
        raise RefusedError("it fills the diagonal of more than two axes")
    return x.masked_fill(_is_on_diagonal(x.shape[0], x.shape[1], 0), fill_value)


def _with_diagonal(matrices: Tensor, values: Tensor, offset: int, shape: Sequence[int]) -> Tensor:
    rows, columns = shape
    before = max(offset, 0)
    after = columns - before - values.shape[-1]
    in_columns = torch.nn.functional.pad(values, (before, after)) if before or after else values
    return torch.where(_is_on_diagonal(rows, columns, offset), in_columns.unsqueeze(-2), matrices)


@decomposes("diag_embed")
def diagonal_matrices(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    side = x.shape[-1] + abs(offset)
    matrices = _with_diagonal(x.new_zeros(()), x, offset, (side, side))
    return matrices.movedim((-2, -1), (dim1, dim2))


@decomposes("diagonal_scatter")
def diagonal_scatter(
    x: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    matrices = x.movedim((dim1, dim2), (-2, -1))
    matrices = _with_diagonal(matrices, src, offset, matrices.shape[-2:])
    return matrices.movedim((-2, -1), (dim1, dim2))


@decomposes("combinations")
def combinations(x: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    places = torch.tensor([*choose(range(fixed(x.shape[0])), r)])
    return x.index_select(0, places.flatten()).reshape(places.shape)
