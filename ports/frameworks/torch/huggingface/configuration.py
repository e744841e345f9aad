"""The sizes in a `transformers` config, which are the model's hyper-parameters."""

import copy
import functools
import math
import re
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig

from ports.frameworks.constructor import Constructor
from ports.frameworks.size_names import DEPTH, HEADS, SMALL_TABLE, WIDTH, Sizes, is_size, trials_of
from ports.frameworks.torch import construction

INNER = re.compile(r"(intermediate|ffn|ff|inner)_?(size|dim)$|^(d_ff|n_inner)$")
SMALL_DEPTH, SMALL_HEAD, MAX_INNER = 2, 8, 136


def sizes_of(config: PreTrainedConfig) -> Sizes:
    """Those of a part have its name before theirs, as `vision_hidden_size` does."""
    return {name: getattr(owner, key) for name, owner, key in _entries(config)}


def _entries(config: PreTrainedConfig, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    for key in (*vars(config), *["num_labels"] * (not prefix)):
        if key in (getattr(config, "per_layer_attributes", None) or ()):
            continue  # it has no one value
        item = getattr(config, key, None)
        if isinstance(item, PreTrainedConfig):
            yield from _entries(item, f"{prefix}{key.removesuffix('_config')}_")
        elif type(item) is int and item > 0 and is_size(key):
            yield prefix + key, config, key


def with_sizes(config: PreTrainedConfig, sizes: Sizes) -> PreTrainedConfig:
    """A copy. Lists with an entry for each layer, and special tokens, are made to fit."""
    config = copy.deepcopy(config)
    for name, owner, key in [*_entries(config)]:
        old, new = getattr(owner, key), sizes.get(name, getattr(owner, key))
        if new == old:
            continue
        setattr(owner, key, new)
        for other, item in vars(owner).items():
            if DEPTH.search(key) and _is_by_layer(other, item, old):
                vars(owner)[other] = [item[place % old] for place in range(new)]
            elif key == "vocab_size" and other.endswith("_token_id") and type(item) is int:
                vars(owner)[other] = item if item < new else new - 1 - (old - 1 - item) % new
    return config


def constructor_of(model: Any) -> Constructor:
    """It takes the config's sizes as keywords."""

    def make(**sizes: int) -> Any:
        return type(model)(with_sizes(model.config, sizes)).float()

    sizes = dict[str, object](sizes_of(model.config))
    constructor = Constructor(sizes, construction, make, sizes)
    constructor.watched = constructor.sketch()
    constructor.trials = trials_of(sizes_of(model.config))
    return constructor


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
    owners = {id(owner): owner for _, owner, _ in _entries(config)}
    for owner in owners.values():
        entries = [(n, key, getattr(owner, key)) for n, o, key in _entries(config) if o is owner]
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
    lists = [item for key, item in vars(config).items() if _is_by_layer(key, item, depth)]
    firsts = [item.index(kind) for item in lists for kind in item if isinstance(kind, str)]
    dense = vars(config).get("first_k_dense_replace") or 0  # the layers before the first experts
    return max(SMALL_DEPTH, max([dense, *firsts]) + 1)


def _is_by_layer(key: str, item: object, depth: int) -> bool:
    return "layer" in key and isinstance(item, list) and len(item) == depth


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
