"""Attention as PyTorch's function has it."""

from typing import Any

import keras
from keras import layers, ops


def causal_attention(
    query: Any, key: Any, value: Any, mask: Any = None, scale: float | None = None
) -> Any:
    """On TensorFlow, `is_causal` takes a step for which LiteRT has no built-in op."""
    if keras.backend.backend() != "tensorflow" or isinstance(query, keras.KerasTensor):
        return ops.dot_product_attention(query, key, value, None, mask, scale, True)
    earlier = ops.tril(ops.ones((ops.shape(query)[1], ops.shape(key)[1]), "bool"))
    mask = earlier if mask is None else earlier & mask
    return ops.dot_product_attention(query, key, value, mask=mask, scale=scale)


class DotProductAttention(layers.Layer):
    """`ops.dot_product_attention`, with dropout on the attention weights in training."""

    def __init__(
        self, dropout: float, scale: float | None = None, is_causal: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.dropout = layers.Dropout(dropout)
        self.scale, self.is_causal = scale, is_causal

    def call(
        self,
        query: Any,
        key: Any,
        value: Any,
        bias: Any = None,
        attention_mask: Any = None,
        training: bool = False,
    ) -> Any:
        if self.is_causal:  # as a mask, since LiteRT has no built-in op for Keras's own way
            earlier = ops.tril(ops.ones((ops.shape(query)[1], ops.shape(key)[1]), "bool"))
            attention_mask = earlier if attention_mask is None else earlier & attention_mask
        if not training:
            return ops.dot_product_attention(query, key, value, bias, attention_mask, self.scale)
        scores = ops.cast(ops.einsum("bqhd,bkhd->bhqk", query, key), "float32")
        scores *= self.scale or key.shape[-1] ** -0.5
        if bias is not None:
            scores = ops.add(scores, bias)
        if attention_mask is not None:
            scores = ops.where(attention_mask, scores, -1e38)
        weights = self.dropout(ops.softmax(scores), training=True)
        return ops.einsum("bhqk,bkhd->bqhd", weights, value)

    def compute_output_shape(self, query_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return query_shape
