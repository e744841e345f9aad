"""Keras's attention layers. A mask is true where attention is allowed, unlike PyTorch's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


def attention_weights(
    scores: torch.Tensor, mask: torch.Tensor | None, causal: bool, zero_masked: bool, add_mask: bool
) -> torch.Tensor:
    """A query that may attend to nothing gets equal weights, or with `zero_masked` none.

    With `add_mask`, as in Keras 2, its scores still get a gradient.
    """
    if causal:
        earlier = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
        mask = earlier if mask is None else mask & earlier
    if mask is None:
        return scores.softmax(-1)
    if add_mask:
        return (scores - 1e9 * ~mask).softmax(-1)
    weights = scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1)
    return weights * mask if zero_masked else weights


def fused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    zero_masked: bool,
    dropout: float,
    scale: float | None = None,
) -> torch.Tensor:
    """A query that may attend to nothing gets the mean value, or with `zero_masked` zeros."""
    if mask is None:
        return F.scaled_dot_product_attention(query, key, value, None, dropout, causal, scale=scale)
    allowed = mask.new_ones(query.shape[-2], key.shape[-2])
    mask = mask & (allowed.tril() if causal else allowed)
    attends = mask.any(-1, keepdim=True)
    # A query of zeros that may attend to every key gives them equal weights.
    query, mask = query * attends, mask | ~attends
    result = F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)
    return result * attends if zero_masked else result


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


class MultiHeadAttention(nn.Module):
    """Keras's layer: a head may have any size, and a mask is true where it allows."""

    def __init__(
        self, embed_dim: int, heads: int, key_dim: int, dropout: float = 0.0, bias: bool = True
    ) -> None:
        super().__init__()
        self.query = nn.Linear(embed_dim, heads * key_dim, bias)
        self.key = nn.Linear(embed_dim, heads * key_dim, bias)
        self.value = nn.Linear(embed_dim, heads * key_dim, bias)
        self.output = nn.Linear(heads * key_dim, embed_dim, bias)
        self.dropout = nn.Dropout(dropout)
        self.heads = heads
        # With dropout, Keras gives zeros to a query that may attend to nothing.
        self.zero_masked = dropout > 0

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None = None,
        causal: bool = False,
    ) -> torch.Tensor:
        q, k, v = map(self.split_heads, (self.query(query), self.key(key), self.value(value)))
        if mask is not None and mask.ndim == 3:
            mask = mask[:, None]
        rate = self.dropout.p if self.dropout.training else 0.0
        x = fused_attention(q, k, v, mask, causal, self.zero_masked, rate)
        return self.output(x.transpose(1, 2).flatten(2))

    def split_heads(self, x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)


class GroupedQueryAttention(MultiHeadAttention):
    """Each head of the keys and the values serves a group of the query's heads."""

    def __init__(
        self,
        embed_dim: int,
        heads: int,
        key_value_heads: int,
        head_dim: int,
        dropout: float = 0.0,
        bias: bool = True,
    ) -> None:
        super().__init__(embed_dim, heads, head_dim, dropout, bias)
        self.key = nn.Linear(embed_dim, key_value_heads * head_dim, bias)
        self.value = nn.Linear(embed_dim, key_value_heads * head_dim, bias)
        self.head_dim = head_dim

    def split_heads(self, x: torch.Tensor) -> torch.Tensor:
        x = x.unflatten(2, (-1, self.head_dim)).transpose(1, 2)
        group = self.heads // x.shape[1]
        return x.repeat_interleave(group, dim=1) if group > 1 else x


class GeneralMultiHeadAttention(MultiHeadAttention):
    """Each projection may have its own size, and it can give the attention weights."""

    def __init__(
        self,
        embed_dim: int,
        heads: int,
        key_dim: int,
        value_dim: int | None = None,
        key_size: int | None = None,
        value_size: int | None = None,
        output_size: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        zero_masked: bool = False,
        add_mask: bool = False,
    ) -> None:
        super().__init__(embed_dim, heads, key_dim, dropout, bias)
        values = heads * (value_dim or key_dim)
        self.key = nn.Linear(key_size or embed_dim, heads * key_dim, bias)
        self.value = nn.Linear(value_size or embed_dim, values, bias)
        self.output = nn.Linear(values, output_size or embed_dim, bias)
        self.zero_masked, self.add_mask = zero_masked, add_mask

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None = None,
        causal: bool = False,
        return_weights: bool = False,
    ) -> Any:
        if not (return_weights or self.add_mask):
            return super().forward(query, key, value, mask, causal)
        q, k, v = map(self.split_heads, (self.query(query), self.key(key), self.value(value)))
        if mask is not None and mask.ndim == 3:
            mask = mask[:, None]
        scores = q * q.shape[-1] ** -0.5 @ k.mT
        weights = attention_weights(scores, mask, causal, self.zero_masked, self.add_mask)
        result = self.output((self.dropout(weights) @ v).transpose(1, 2).flatten(2))
        return (result, weights) if return_weights else result


class Attention(nn.Module):
    """Luong's dot-product attention or Bahdanau's additive one, with no projections."""

    def __init__(
        self,
        additive: bool = False,
        scale_shape: tuple[int, ...] | None = None,
        gain: bool = False,
        dropout: float = 0.0,
        zero_masked: bool = False,
        add_mask: bool = False,
    ) -> None:
        super().__init__()
        self.scale = 1 if scale_shape is None else nn.Parameter(torch.ones(scale_shape))
        self.gain = nn.Parameter(torch.ones(())) if gain else None
        self.dropout = nn.Dropout(dropout)
        self.additive, self.zero_masked, self.add_mask = additive, zero_masked, add_mask

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None = None,
        query_mask: torch.Tensor | None = None,
        causal: bool = False,
        return_weights: bool = False,
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        if return_weights or self.add_mask or self.additive:
            scores = self.scores(query, key)
            weights = attention_weights(scores, mask, causal, self.zero_masked, self.add_mask)
            weights = self.dropout(weights)
            result = weights @ value
        else:
            # The fused kernel wants an axis for the heads.
            query, key, value = (x.unsqueeze(-3) for x in (query * self.scale, key, value))
            mask = None if mask is None else mask.unsqueeze(-3)
            rate = self.dropout.p if self.dropout.training else 0.0
            result = fused_attention(query, key, value, mask, causal, self.zero_masked, rate, 1.0)
            result = result.squeeze(-3)
        if query_mask is not None:
            result = result * query_mask[..., None]
        return (result, weights) if return_weights else result

    def scores(self, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        if not self.additive:
            return query @ key.mT * self.scale
        sums = query.unsqueeze(-2) + key.unsqueeze(-3)
        if self.gain is None:
            return (self.scale * torch.tanh(sums)).sum(-1)
        return self.gain * torch.tanh(self.scale * sums).sum(-1)
