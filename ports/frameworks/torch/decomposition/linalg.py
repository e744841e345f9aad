"""Linear algebra, in terms of the few routines that `ops/counterparts.py` reads."""

import math

import torch
from torch import Tensor

from ports.frameworks.torch.decomposition.table import decomposes


def _with_one_batch(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.expand(*batch, *a.shape[-2:]), b.expand(*batch, *b.shape[-2:])


@decomposes("linalg_solve")
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    if B.dim() == 1 or (B.dim() == A.dim() - 1 and B.shape == A.shape[:-1]):
        return solve(A, B.unsqueeze(-1), left=left).squeeze(-1)
    if not left:
        return solve(A.mT, B.mT).mT
    return torch.linalg.solve(*_with_one_batch(A, B))


@decomposes("linalg_solve_triangular")
def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return solve_triangular(A.mT, B.mT, upper=not upper, unitriangular=unitriangular).mT
    if unitriangular:
        A = torch.where(torch.eye(A.shape[-1], dtype=torch.bool), 1.0, A)
    return torch.linalg.solve_triangular(*_with_one_batch(A, B), upper=upper)


@decomposes("triangular_solve")
def triangular_solve(
    x: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    A, x = _with_one_batch(A, x)
    matrix = A.mT if transpose else A
    return solve_triangular(matrix, x, upper=upper != transpose, unitriangular=unitriangular), A


@decomposes("cholesky_solve")
def cholesky_solve(x: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """PyTorch reads one triangle of the factor, and gives a gradient to both."""
    factor = input2.mT if upper else input2
    lower = factor - factor.triu(1).detach()
    return torch.linalg.solve(*_with_one_batch(lower @ lower.mT, x))


@decomposes("cholesky_inverse")
def cholesky_inverse(x: Tensor, upper: bool = False) -> Tensor:
    return cholesky_solve(torch.eye(x.shape[-1], dtype=x.dtype), x, upper)


@decomposes("addbmm")
def add_products(
    x: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    products = alpha * torch.einsum("bij,bjk->ik", batch1, batch2)
    return products + beta * x if beta else products


@decomposes("tensordot")
def tensordot(x: Tensor, other: Tensor, dims_self: list[int], dims_other: list[int]) -> Tensor:
    first, second = list(range(x.dim())), list(range(x.dim(), x.dim() + other.dim()))
    for mine, theirs in zip(dims_self, dims_other, strict=True):
        lengths = x.shape[mine], other.shape[theirs]
        if any(type(n) is int and n == 1 for n in lengths):  # PyTorch broadcasts these too
            x, other = x.sum(mine, keepdim=True), other.sum(theirs, keepdim=True)
        second[theirs] = first[mine]
    kept = [axis for axis in first + second if (axis in first) != (axis in second)]
    return torch.einsum(x, first, other, second, kept)


@decomposes("kron")
def kronecker_product(x: Tensor, other: Tensor) -> Tensor:
    rank = max(x.dim(), other.dim())
    x, other = (tensor[(None,) * (rank - tensor.dim())] for tensor in (x, other))
    blocks = x[(slice(None), None) * rank] * other[(None, slice(None)) * rank]
    return blocks.reshape([a * b for a, b in zip(x.shape, other.shape, strict=True)])


@decomposes("logdet")
def log_determinant(x: Tensor) -> Tensor:
    sign, size = torch.linalg.slogdet(x)
    return size.masked_fill(sign < 0, math.nan)
