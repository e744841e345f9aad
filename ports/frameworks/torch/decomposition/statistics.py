"""Order statistics, norms and distances."""

import math

import torch
from torch import Tensor

from ports.frameworks.torch.decomposition.table import decomposes, fixed

MAX_ROWS_WITHOUT_PRODUCT = 25  # past this, `cdist` uses a matrix product
BY_SIZE, ALWAYS = (None, 0, "use_mm_for_euclid_dist_if_necessary"), (1, "use_mm_for_euclid_dist")
Pair = tuple[Tensor, Tensor]


def _nan_last(x: Tensor) -> Tensor:
    """For sorting, since TensorFlow puts a NaN anywhere."""
    return x.masked_fill(x.isnan(), math.inf) if x.is_floating_point() else x


def _picked(x: Tensor, dim: int, index: Tensor, keepdim: bool) -> Pair:
    values = x.gather(dim, index)
    return (values, index) if keepdim else (values.squeeze(dim), index.squeeze(dim))


def _median(x: Tensor, dim: int | None, keepdim: bool, skips_nan: bool) -> Tensor | Pair:
    if dim is None:  # equal values then share the gradient
        x = x.flatten()
        middle = _median(x, 0, False, skips_nan)[0]
        if not x.is_floating_point():
            return middle
        equal = x == middle
        shares = torch.where(equal & x.isfinite(), x - x.detach(), 0) / equal.sum().clamp(min=1)
        return middle.detach() + shares.sum()
    missing = x.isnan()
    place = ((~missing).sum(dim, keepdim=True) - 1).clamp(min=0) // 2
    index = _nan_last(x).sort(dim=dim, stable=True).indices.gather(dim, place)
    if not skips_nan:
        first_missing = missing.int().argmax(dim, keepdim=True)
        index = torch.where(missing.any(dim, keepdim=True), first_missing, index)
    return _picked(x, dim, index, keepdim)


@decomposes("median")
def median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | Pair:
    return _median(x, dim, keepdim, skips_nan=False)


@decomposes("nanmedian")
def nanmedian(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | Pair:
    return _median(x, dim, keepdim, skips_nan=True)


@decomposes("nanquantile")
def nanquantile(
    x: Tensor,
    q: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    q = torch.as_tensor(q, dtype=x.dtype)
    rows = x.flatten() if dim is None else x.movedim(dim, -1)
    last = (~rows.isnan()).sum(-1, keepdim=True) - 1
    places = q.flatten() * last.clamp(min=0)
    ordered = _nan_last(rows).sort(-1).values

    def at(whole: Tensor) -> Tensor:
        return ordered.gather(-1, whole.long())

    if interpolation in ("linear", "midpoint"):
        below, above = at(places.floor()), at(places.ceil())
        found = below.lerp(above, places - places.floor() if interpolation == "linear" else 0.5)
    else:
        found = at(
            {"lower": torch.floor, "higher": torch.ceil}.get(interpolation, torch.round)(places)
        )
    found = found.masked_fill(last < 0, math.nan).movedim(-1, 0)
    if keepdim:
        found = (
            found[(..., *[None] * x.dim())] if dim is None else found.unsqueeze(dim % x.dim() + 1)
        )
    return found if q.dim() else found[0]


@decomposes("quantile")
def quantile(
    x: Tensor,
    q: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    found = nanquantile(x, q, dim, keepdim, interpolation=interpolation)
    return found.masked_fill(x.isnan().any(dim, keepdim), math.nan)


@decomposes("argmax")
def flat_argmax(x: Tensor, dim: None = None, keepdim: bool = False) -> Tensor:
    return x.flatten().argmax(0).reshape([1] * x.dim() if keepdim else [])


@decomposes("argmin")
def flat_argmin(x: Tensor, dim: None = None, keepdim: bool = False) -> Tensor:
    return x.flatten().argmin(0).reshape([1] * x.dim() if keepdim else [])


@decomposes("mode")
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Pair:
    """The smallest of the commonest values, and the last place that has it."""
    dim %= x.dim()
    ordered = x.sort(dim).values
    counts = (ordered.unsqueeze(dim) == ordered.unsqueeze(dim + 1)).sum(dim)
    commonest = ordered.gather(dim, counts.argmax(dim, keepdim=True))
    index = (x == commonest).cumsum(dim).argmax(dim, keepdim=True)
    return _picked(x, dim, index, keepdim)


@decomposes("logcumsumexp")
def log_cumsum_exp(x: Tensor, dim: int) -> Tensor:
    """Each prefix is summed on its own, since one shift for all of them would underflow."""
    rows, places = x.movedim(dim, -1), torch.arange(x.shape[dim])
    prefixes = torch.where(places <= places[:, None], rows.unsqueeze(-2), -math.inf)
    return prefixes.logsumexp(-1).movedim(-1, dim)


@decomposes("cov")
def covariance(
    x: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    rows = x if x.dim() == 2 else x.reshape(1, -1)
    weights = torch.ones_like(rows[0])
    for given in (fweights, aweights):
        weights = weights if given is None else weights * given
    total = weights.sum()
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    found = centred @ (centred * weights).T / (total - lost).clamp(min=0)
    return found[0, 0] if isinstance(rows.shape[0], int) and rows.shape[0] == 1 else found


@decomposes("group_norm")
def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    groups = x.reshape(x.shape[0], num_groups, -1)
    variance, mean = torch.var_mean(groups, -1, correction=0, keepdim=True)
    y = ((groups - mean) * (variance + eps).rsqrt()).reshape(x.shape)
    by_channel = (-1, *[1] * (x.dim() - 2))
    y = y if weight is None else y * weight.reshape(by_channel)
    return y if bias is None else y + bias.reshape(by_channel)


def _power(x: Tensor, exponent: float) -> Tensor:
    """Of values that are not negative, with a gradient of zero at zero."""
    is_zero = x == 0
    at_zero = 0.0 if exponent > 0 else math.inf
    return torch.where(is_zero, at_zero, x.masked_fill(is_zero, 1) ** exponent)


@decomposes("linalg_vector_norm")
def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: int | list[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    sizes, axes = x.abs().to(dtype or x.real.dtype), () if dim is None else dim
    if ord == 0:
        return (sizes != 0).to(sizes.dtype).sum(axes, keepdim)
    if math.isinf(ord):
        return sizes.amax(axes, keepdim) if ord > 0 else sizes.amin(axes, keepdim)
    return _power(_power(sizes, ord).sum(axes, keepdim), 1 / ord)


@decomposes("cdist")
def all_distances(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: object = None) -> Tensor:
    rows = x1.shape[-2], x2.shape[-2]
    is_large = any(isinstance(n, int) and n > MAX_ROWS_WITHOUT_PRODUCT for n in rows)
    if p == 2 and (compute_mode in ALWAYS or (compute_mode in BY_SIZE and is_large)):
        squares = x1.square().sum(-1).unsqueeze(-1) + x2.square().sum(-1).unsqueeze(-2)
        return _power((squares - 2 * (x1 @ x2.mT)).clamp(min=0), 0.5)
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


@decomposes("pdist")
def distances_within(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(fixed(x.shape[0]), x.shape[0], 1)
    return torch.linalg.vector_norm(x.index_select(0, first) - x.index_select(0, second), p, -1)
