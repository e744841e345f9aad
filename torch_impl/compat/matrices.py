"""Where TensorFlow's linear algebra differs from PyTorch's."""

import torch


def cholesky(x: torch.Tensor) -> torch.Tensor:
    """A matrix that is not positive definite gives NaN, where PyTorch's own would raise."""
    factor, failure = torch.linalg.cholesky_ex(x)
    return torch.where(failure[..., None, None] > 0, torch.nan, factor).tril()


def mirror_lower_triangle(x: torch.Tensor) -> torch.Tensor:
    """The symmetric matrix that TensorFlow takes `x` for. The upper triangle gets no gradient."""
    return x.tril() + x.tril(-1).mT


def lu_and_permutation(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both factors in one matrix, and the order of the rows of `x` in their product."""
    permutation, lower, upper = torch.linalg.lu(x)
    return lower.tril(-1) + upper, permutation.argmax(-2).int()
