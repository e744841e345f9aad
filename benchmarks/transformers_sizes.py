"""Smaller sizes for a config of `transformers`, in the ratios of its own."""

import functools
import math

from transformers import PreTrainedConfig

from ports.frameworks.size_names import DEPTH, HEADS, INNER, SMALL_TABLE, WIDTH, Sizes
from ports.frameworks.torch.huggingface.configuration import is_by_layer, size_entries

SMALL_DEPTH, SMALL_HEAD, MAX_INNER = 2, 8, 136


def smaller_sizes(config: PreTrainedConfig) -> list[Sizes]:
    """From the smallest. Other settings may depend on a head's width or on the depth."""
    return [
        small_sizes(config, keeps_depth, keeps_heads)
        for keeps_depth in (False, True)
        for keeps_heads in (False, True)
    ]


def small_sizes(config: PreTrainedConfig, keeps_depth: bool, keeps_heads: bool) -> Sizes:
    """Of a model of the same kind that is quick to make. Its sizes keep their ratios."""
    found: Sizes = {}
    every = [*size_entries(config)]
    owners = {id(owner): owner for _, owner, _ in every}
    for owner in owners.values():
        entries = [(name, key, getattr(o, key)) for name, o, key in every if o is owner]
        heads = [size for _, key, size in entries if HEADS.search(key)]
        fewer = _common_factor([n for n in heads if n > 1], keeping=2)
        widths = [size for _, key, size in entries if WIDTH.search(key)]
        narrower = 1 if keeps_heads else _narrowing(widths, heads)
        for name, key, size in entries:
            if DEPTH.search(key):
                found[name] = size if keeps_depth else min(size, _least_depth(owner, size))
            elif HEADS.search(key):
                found[name] = max(size // fewer, 1)
            elif INNER.search(key):  # which nothing else depends on
                found[name] = min(size, _round_up(size // (narrower * fewer)), MAX_INNER)
            elif WIDTH.search(key):
                is_of_one_head = "head" in key or key == "d_kv"
                found[name] = max(size // (narrower * (1 if is_of_one_head else fewer)), 2)
            elif "vocab" in key:
                found[name] = min(size, SMALL_TABLE)
    return found


def _least_depth(config: PreTrainedConfig, depth: int) -> int:
    """That has a layer of each kind, as where only every fourth attends to the whole text."""
    lists = [item for key, item in vars(config).items() if is_by_layer(key, item, depth)]
    firsts = [item.index(kind) for item in lists for kind in item if isinstance(kind, str)]
    dense = vars(config).get("first_k_dense_replace") or 0  # the layers before the first experts
    return max(SMALL_DEPTH, max([dense, *firsts]) + 1)


def _round_up(width: int) -> int:
    """PyTorch's grouped product, which experts use, takes only rows of whole 16 bytes."""
    return max(math.ceil(width / SMALL_HEAD), 1) * SMALL_HEAD


def _common_factor(sizes: list[int], keeping: int) -> int:
    """The largest that divides them all, and leaves at least that much of each."""
    whole = functools.reduce(math.gcd, sizes, 0)
    factors = (n for n in range(1, whole + 1) if whole % n == 0 and min(sizes) // n >= keeping)
    return max(factors, default=1)


def _narrowing(widths: list[int], heads: list[int]) -> int:
    """By how much each head gets narrower. It stays even, as rotary positions need."""
    count = max(heads, default=1)
    wide = (size for size in widths if size % (2 * count) == 0 and size > count * SMALL_HEAD)
    of_a_head = [size // count // 2 for size in wide]
    return _common_factor(of_a_head, keeping=SMALL_HEAD // 2)
