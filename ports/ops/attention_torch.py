"""The readers of PyTorch's attention functions."""

import math
from typing import Any

import numpy as np

from ports.graph import mapping
from ports.graph.core import Value, Weight
from ports.graph.mapping import Location
from ports.ops.activation import Activation
from ports.ops.attention import LOWEST, MultiHeadAttention
from ports.ops.dense import MatMul
from ports.ops.elementwise import Elementwise, Triangle, compute
from ports.ops.indexing import with_new_axis
from ports.ops.noise import dropped
from ports.ops.reduce import reduced
from ports.ops.registry import RefusedError, reads_torch
from ports.ops.shape import swapped
from ports.ops.sizes import is_zeros
from ports.ops.torch_call import TorchCall


def _allowed(call: TorchCall, mask: Value) -> Value:
    """Where `nn.MultiheadAttention` may attend: its masks block with true or minus infinity."""
    node = mask.node
    if (
        mask.constant is not None
        and np.isin(mask.constant, (0, 1 if mask.dtype == "bool" else -np.inf)).all()
    ):
        return Value.of(mask.constant == 0)
    if node and node.op == Elementwise("SelectV2"):
        condition, blocked, rest = node.inputs
        mask = (
            condition
            if blocked.rank == 0 and blocked.constant == -np.inf and is_zeros(rest)
            else mask
        )
    if mask.dtype != "bool":
        raise RefusedError("Keras's attention layer adds no mask of numbers")
    return compute(call, "LogicalNot", mask, dtype="bool")


def _may_block_a_row(masks: list[Value], is_causal: bool) -> bool:
    fixed = masks[0].constant
    return is_causal or len(masks) > 1 or fixed is None or not fixed.any(-1).all()


def _projections(
    call: TorchCall, tensors: list[Value], last: Value, heads: int
) -> tuple[Weight, ...]:
    """The four kernels, or the four biases. PyTorch may stack the first three."""
    size, found = last.shape[0] or 0, []
    split = heads, size // heads
    for place in range(3):
        tensor = tensors[place % len(tensors)]
        way = (
            mapping.matrix((tensor.shape[1] or 0, *split), 1)
            if last.rank == 2
            else mapping.vector(split)
        )
        rows = (place * size, (place + 1) * size) if len(tensors) == 1 else None
        found.append(call.held((tensor, Location(tensor.name, way, rows))))
    way = mapping.matrix((*split, size), 2) if last.rank == 2 else mapping.UNCHANGED
    return *found, call.take(last, way)


@reads_torch("multi_head_attention_forward")
def torch_multi_head(
    call: TorchCall,
    query: Value,
    key: Value,
    value: Value,
    size: int,
    heads: int,
    stacked: Value | None,
    stacked_bias: Value | None,
    bias_k: Value | None,
    bias_v: Value | None,
    add_zero_attn: bool,
    dropout: float,
    output: Value,
    output_bias: Any,
    *,
    training: bool,
    key_padding_mask: Value | None,
    need_weights: bool,
    attn_mask: Value | None,
    use_separate_proj_weight: bool,
    q_proj_weight: Value | None,
    k_proj_weight: Value | None,
    v_proj_weight: Value | None,
    static_k: Value | None,
    static_v: Value | None,
    average_attn_weights: bool,
    is_causal: bool,
) -> list[Value]:
    """What this refuses is read through its arithmetic."""
    given = [q_proj_weight, k_proj_weight, v_proj_weight] if use_separate_proj_weight else [stacked]
    kernels = [kernel for kernel in given if kernel]
    unusual = bias_k or bias_v or add_zero_attn or static_k or static_v or query.rank != 3
    if (
        unusual
        or not call.owns(*kernels, stacked_bias, output, output_bias)
        or getattr(attn_mask, "rank", 2) != 2
    ):
        raise RefusedError("its attention has options that Keras's lacks")
    masks = [with_new_axis(call, _allowed(call, key_padding_mask), 1)] if key_padding_mask else []
    if attn_mask and not is_causal:
        allowed = _allowed(call, attn_mask)
        fixed = allowed.constant
        is_causal = fixed is not None and np.array_equal(fixed, np.tril(np.ones_like(fixed)))
        masks += [] if is_causal else [with_new_axis(call, allowed, 0)]
    op = MultiHeadAttention(
        dropout=float(dropout) if training else 0.0,
        mask=compute(call, "LogicalAnd", *masks, dtype="bool")
        if masks[1:]
        else next(iter(masks), None),
        causal=is_causal,
        zero_masked=bool(masks) and _may_block_a_row(masks, is_causal),
        add_mask=False,
        kernels=_projections(call, kernels, output, heads),
        biases=_projections(call, [stacked_bias], output_bias, heads) if stacked_bias else (),
    )
    inputs = [swapped(call, x, 0, 1) for x in (query, key, value)]
    scores = Value((query.shape[1], heads, query.shape[0], key.shape[0]))
    result, scores = call.add_many(op, inputs, [inputs[0], scores])
    scores = reduced(call, "mean", scores, 1, False) if average_attn_weights else scores
    return [swapped(call, result, 0, 1), scores][: len(call.results)]


@reads_torch("scaled_dot_product_attention")
def dot_product_attention(
    call: TorchCall,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    args, kwargs = call.inference
    if kwargs.get("dropout_p") or any(args[4:5]):
        raise RefusedError("it drops attention weights under .eval() too")
    if enable_gqa and key.shape[-3] != query.shape[-3]:
        raise RefusedError("its attention has enable_gqa; repeat the keys and values instead")
    shape = (*call.result.shape[:-1], key.shape[-2])
    query = compute(
        call, "Mul", query, 1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale
    )
    scores = call.add(MatMul(), query, swapped(call, key, -1, -2), shape=shape)
    if is_causal:
        every = call.add(Elementwise("OnesLike"), scores, shape=shape)
        attn_mask = compute(call, "Greater", call.add(Triangle(None, 0), every, shape=shape), 0)
    reached = None  # a query that may attend to nothing gets zeros
    if attn_mask and attn_mask.dtype == "bool":
        scores = compute(call, "SelectV2", attn_mask, scores, LOWEST)
        reached = None if is_causal else reduced(call, "any", attn_mask, -1, True)
    elif attn_mask:
        if attn_mask.constant is None or np.isneginf(attn_mask.constant).all(-1).any():
            finite = call.add(
                Elementwise("IsFinite"), attn_mask, shape=attn_mask.shape, dtype="bool"
            )
            reached = reduced(call, "any", finite, -1, True)
            attn_mask = compute(call, "SelectV2", reached, attn_mask, 0)
        scores = compute(call, "AddV2", scores, attn_mask)
    weights = dropped(
        call, call.add(Activation("softmax", axis=len(shape) - 1), scores, shape=shape), dropout_p
    )
    result = call.add(MatMul(), weights, value)
    return compute(call, "Mul", result, reached) if reached else result
