"""What a trace of a `transformers` model calls in place of some of the library's functions.

The library takes shortcuts by the values of a mask, builds masks by indexing, and loops over the
experts that were chosen. Each stand-in gives the same results by plain steps that suit any input.
The outputs that a port is judged against come from the library's own code.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils
from transformers.integrations import moe, sdpa_attention
from transformers.utils import import_utils

from ports.frameworks.interception import intercepted
from ports.frameworks.torch.huggingface.recurrences import step_by_step


@contextmanager
def standing_in(model: nn.Module) -> Iterator[None]:
    replacements: dict[Any, Callable[..., Any]] = {
        # The library has its own paths without shortcuts, for `torch.export`.
        import_utils.is_torchdynamo_compiling: lambda original: True,
        import_utils.is_torchdynamo_exporting: lambda original: True,
        import_utils.torch_compilable_check: lambda original, *args, **kwargs: None,
        masking_utils.sdpa_mask: _mask,
        masking_utils.create_recurrent_attention_mask: _recurrent_mask,
        sdpa_attention.use_gqa_in_sdpa: lambda original, *args: False,  # it repeats keys instead
        sdpa_attention.sdpa_attention_forward: _attention,
        moe.ExpertsInterface.get_interface: lambda original, *args: _experts,
    }
    with step_by_step(model), ExitStack() as stack:
        for function, replacement in replacements.items():
            stack.enter_context(intercepted(function, replacement))
        yield


def _mask(
    original: Callable[..., Any],
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Tensor] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> Tensor | None:
    """Where queries may attend. Its axes of length one are left to broadcasting."""
    padding = None if attention_mask is None else attention_mask[:, None, None]
    is_plain = mask_function is masking_utils.bidirectional_mask_function
    if is_plain and (padding is not None or options.get("allow_is_bidirectional_skip")):
        return padding
    queries, keys = torch.arange(q_length) + q_offset, torch.arange(kv_length) + kv_offset
    rows, head = torch.arange(batch_size)[:, None, None, None], torch.zeros((), dtype=torch.long)
    allowed = mask_function(rows, head, queries[:, None], keys)
    if allowed.dim() < 4:
        allowed = allowed if padding is not None else allowed[None, None]
    return allowed if padding is None else allowed & padding


def _recurrent_mask(
    original: Callable[..., Any],
    config: Any,
    inputs_embeds: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    **options: Any,
) -> Tensor | None:
    """The library takes a single step for no padding, whatever its mask says."""
    if attention_mask is None or attention_mask.dim() != 2:
        return None
    is_alone = torch.ones_like(attention_mask).sum(1, keepdim=True) == 1
    return attention_mask.masked_fill(is_alone, 1)


def _attention(
    original: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Without the library's packing of grouped queries, and its special case of one query."""
    if attention_mask is None or options.get("position_bias") is not None:
        return original(module, query, key, value, attention_mask, dropout, scaling, **options)
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    attend = nn.functional.scaled_dot_product_attention
    mixed = attend(query, key, value, attention_mask, dropout, scale=scaling)
    return mixed.transpose(1, 2).contiguous(), None


def _experts(experts: Any, hidden_states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Every expert works on every token, so that no shape depends on the router's choice."""
    if experts.has_post_expert_norm:
        return moe.batched_mm_experts_forward(experts, hidden_states, chosen, weights)
    project = functools.partial(_projected, experts)
    if experts.has_gate:
        inner = experts._apply_gate(project("gate_up_proj", "td", hidden_states))
    else:
        inner = experts.act_fn(project("up_proj", "td", hidden_states))
    is_chosen = nn.functional.one_hot(chosen, experts.num_experts).to(weights.dtype)
    shares = torch.einsum("tke,tk->te", is_chosen, weights)
    return torch.einsum("ted,te->td", project("down_proj", "ted", inner), shares)


def _projected(experts: Any, name: str, axes: str, x: Tensor) -> Tensor:
    kernel = "edf" if experts.is_transposed else "efd"
    y = torch.einsum(f"{axes},{kernel}->tef", x, getattr(experts, name))
    return y + getattr(experts, f"{name}_bias") if experts.has_bias else y
