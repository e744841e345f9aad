"""Tracing a language model with a cache, so that its one port serves `generate` too.

The cache here keeps nothing. It passes each tensor through a function that `ops/decoding.py` reads,
and that the port has at the same place.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, GenerationConfig, GenerationMixin

from ports.errors import PortsError, users_code
from ports.graph.decoding import Decoding

# These say how much to generate, or choose nothing in greedy decoding.
IDLE_SETTINGS = (
    "_token_id",
    "max_length",
    "use_cache",
    "_version",
    "_config",
    "output_",
    "return_",
)


def _one_step(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The tracer hears of it by its name."""

    @functools.wraps(function)
    def step(x: Tensor, *more: object) -> Tensor:
        if torch.overrides.has_torch_function_unary(x):
            return torch.overrides.handle_torch_function(step, (x,), x, *more)
        return function(x, *more)

    return step


@_one_step
def cached(x: Tensor, along: int | None) -> Tensor:
    return x.clone()


@_one_step
def past_length(ids: Tensor) -> Tensor:
    return ids.new_zeros(())


@_one_step
def token_positions(ids: Tensor) -> Tensor:
    return torch.arange(ids.shape[1])[None]


class MarkingCache(DynamicCache):
    def __init__(self, config: Any, ids: Tensor, steps: Tensor, along: int | None) -> None:
        """`steps` has a column for each token so far, those in `ids` included."""
        super().__init__(config=config)
        self.ids, self.steps, self.along = ids, steps, along

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        return cached(keys, self.along), cached(values, self.along)

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return past_length(self.ids)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.steps.shape[1], 0


def with_cache(model: Any, inputs: dict[str, Tensor]) -> dict[str, Any]:
    """The keywords of a call as `generate` makes it."""
    config, prefix = model.config, _prefix(model)
    ids, mask = inputs[f"{prefix}input_ids"], inputs.get(f"{prefix}attention_mask")
    keywords: dict[str, Any] = {"use_cache": True}
    steps = cached(ids if mask is None else mask, 1)
    if mask is not None:
        keywords[f"{prefix}attention_mask"] = steps
    keywords["cache"] = MarkingCache(config, ids, steps, along=2)
    if prefix:
        of_the_encoder = MarkingCache(config, ids, steps, along=None)
        # The constructor asks each layer for its length, which would be a step of the trace.
        both = EncoderDecoderCache(DynamicCache(), DynamicCache())
        both.self_attention_cache, both.cross_attention_cache = keywords["cache"], of_the_encoder
        keywords["cache"] = both
    elif "position_ids" in inspect.signature(model.forward).parameters:
        keywords["position_ids"] = token_positions(ids)
    return inputs | keywords


def _prefix(model: Any) -> str:
    return "decoder_" if model.config.is_encoder_decoder else ""


def decoding_of(model: Any, names: list[str]) -> Decoding | None:
    """None unless it is a language model, and these inputs hold its prompt."""
    if not (model.can_generate() and f"{_prefix(model)}input_ids" in names):
        return None
    if own := [name for name in names if name.endswith(("labels", "position_ids"))]:
        raise PortsError(f"it cannot step on {own[0]}. Leave that out of the example to have one")
    settings = model.generation_config
    ends = np.ravel([] if settings.eos_token_id is None else settings.eos_token_id).tolist()
    start = _first_given(settings.decoder_start_token_id, settings.bos_token_id, 0)
    changed = settings.to_diff_dict()
    left_out = [name for name in changed if not any(part in name for part in IDLE_SETTINGS)]
    left_out += (name for name in changed if name.startswith("forced_") and name not in left_out)
    pad = _first_given(settings.pad_token_id, *ends, -1)
    return Decoding(start, pad, tuple(ends), tuple(left_out))


def _first_given(*tokens: int | None) -> int:
    return next(token for token in tokens if token is not None)


def generated(
    model: Any, inputs: dict[str, Tensor], decoding: Decoding, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The new tokens of the library's own greedy decoding, and the logits of each step."""
    model.generation_config = GenerationConfig(
        max_new_tokens=count,
        decoder_start_token_id=decoding.start,
        pad_token_id=decoding.pad,
        eos_token_id=[*decoding.ends] or None,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    # A class may have a `generate` of its own around this one, as Whisper has for long sound.
    with torch.no_grad(), users_code():
        result = GenerationMixin.generate(model, **inputs)
    logits = torch.stack(result.logits, 1).numpy()
    return result.sequences[:, -logits.shape[1] :].numpy(), logits
