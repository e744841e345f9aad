"""An architecture of `transformers`, made small from its default config by one rule."""

import copy
import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig

from benchmarks.transformers_sizes import smaller_sizes
from ports.errors import PortsError, reason
from ports.frameworks.torch.huggingface.configuration import with_sizes
from ports.frameworks.torch.huggingface.examples import Example, example_for

MAX_PARAMETERS = 10_000_000
# What is no hyper-parameter of a port, and the most that it may be. Windows must be shorter than
# the texts, and a router must have a choice.
CAPS = {
    r"^(sliding_window(_size)?|local_attention|attention_window_size|attention_chunk_size)$": 6,
    r"^(n|num)_(local_|routed_)?experts$": 8,
    r"^(num_experts_per_tok|moe_topk|top_k_experts|n_group|topk_group)$": 2,
    r"^(max_position_embeddings|n_positions|keep_window_size|index_topk)$": 128,
    r"lora_rank$|^(mamba_d_state|state_size|mamba_chunk_size|chunk_size)$": 16,
}
STAGE_DEPTHS = re.compile(r"^(depths|block_sizes|num_block_repeats)$")
STAGE_WIDTHS = re.compile(r"^(hidden_sizes|conv_dim)$")
PATCHES_A_SIDE, LEAST_SIDE, NARROWING = 4, 64, 8


class PassedOverError(Exception):
    """The rule gives no model that runs. Its arguments are the kind of reason, and the details."""


def shrunk(model_type: str) -> tuple[Any, Example]:
    """The smallest that runs on its example, with weights behind which no mistake can hide."""
    try:
        default = transformers.AutoConfig.for_model(model_type)
    except Exception as error:
        raise PassedOverError("has no default config", reason(error)) from error
    failures = []
    for config in _configs(default):
        try:
            model = _made(config)
            return model, example_for(model)
        except PortsError as error:
            failures.append(PassedOverError("does not run on the example", error.args[0]))
        except PassedOverError as error:
            failures.append(error)
    raise failures[0]


def _configs(default: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """From the smallest, since sizes may depend on each other in ways that a config hides."""
    for sizes in (*smaller_sizes(default), {}):
        for edits in ((_cap, _shorten, _narrow, _crop), (_cap, _shorten), ()):
            config = with_sizes(default, sizes)
            for part in _parts(config):
                for edit in edits:
                    for key, value in [*vars(part).items()]:
                        vars(part)[key] = edit(part, key, value)
            yield config


def _parts(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for item in vars(config).values():
        if isinstance(item, PreTrainedConfig):
            yield from _parts(item)


def _cap(config: PreTrainedConfig, key: str, value: Any) -> Any:
    caps = [cap for pattern, cap in CAPS.items() if re.search(pattern, key)]
    return min([value, *caps]) if type(value) is int else value


def _shorten(config: PreTrainedConfig, key: str, value: Any) -> Any:
    return [min(n, 2) for n in value] if STAGE_DEPTHS.search(key) and value else value


def _narrow(config: PreTrainedConfig, key: str, value: Any) -> Any:
    return [n // NARROWING for n in value] if STAGE_WIDTHS.search(key) and value else value


def _crop(config: PreTrainedConfig, key: str, value: Any) -> Any:
    if key != "image_size" or type(value) is not int:
        return value
    patch = vars(config).get("patch_size")
    patch = patch if type(patch) is int else 1
    return min(value, patch * max(PATCHES_A_SIDE, LEAST_SIDE // patch // 2 * 2))


def _made(config: PreTrainedConfig) -> Any:
    make = functools.partial(transformers.AutoModel.from_config, dtype=torch.float32)
    try:
        with torch.device("meta"):
            size = sum(parameter.numel() for parameter in make(copy.deepcopy(config)).parameters())
        torch.manual_seed(0)
        model = make(config).eval() if size <= MAX_PARAMETERS else None
    except Exception as error:
        raise PassedOverError("cannot be made", reason(error)) from error
    if model is None:
        raise PassedOverError("stays too large", f"{size:,} parameters")
    _randomize(model)
    return model


@torch.no_grad()
def _randomize(model: torch.nn.Module) -> None:
    """The library starts weights so small that attention is uniform, and biases at zero."""
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel():
            fan_in = weight[0].numel() if weight.dim() > 1 else 1
            weight.add_(torch.randn_like(weight), alpha=min(0.2, 0.7 / math.sqrt(fan_in)))
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            buffer += 0.3 * torch.rand_like(buffer)
