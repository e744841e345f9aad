"""PyTorch's fused attention, for masks that may leave a query with no key to attend to."""

import torch
import torch.nn.functional as F


def masked_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> torch.Tensor:
    """A query that may attend to nothing gets the mean value, where PyTorch would give zeros."""
    if is_causal:
        mask = mask & mask.new_ones(query.shape[-2], key.shape[-2]).tril()
    blocked = ~mask.any(-1, keepdim=True)
    query = query.masked_fill(blocked, 0)  # so that all its scores are equal
    return F.scaled_dot_product_attention(query, key, value, mask | blocked, dropout_p, scale=scale)


def biased_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bias: torch.Tensor,
    dropout_p: float = 0.0,
    scale: float | None = None,
) -> torch.Tensor:
    """The fused kernel gives wrong gradients where a bias such as -1e9 covers all keys."""
    if not torch.compiler.is_compiling() and (bias.amax(-1) > -100).all():
        return F.scaled_dot_product_attention(query, key, value, bias, dropout_p, scale=scale)
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    return F.dropout((scores + bias).softmax(-1), dropout_p) @ value
