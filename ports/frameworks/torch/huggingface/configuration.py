"""The sizes in a `transformers` config, which are the model's hyper-parameters."""

import copy
import functools
import math
import re
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig

from ports.frameworks.constructor import Constructor
from ports.frameworks.torch import construction

DEPTH = re.compile(r"(^|_)(layers?|depth|blocks)$")
HEADS = re.compile(r"heads?$")
TABLE = re.compile(r"vocab|position|^n_ctx$")
WIDTH = re.compile(
    r"(hidden|intermediate|embed(ding)?|projection|ffn|ff|inner|head)_?(size|dim)$"
    r"|^(d_(model|ff|kv|inner)|dim|n_embd|n_inner)$"
)
COUNT = re.compile(r"^num_(labels|(local_)?experts)$")
SMALL_DEPTH, SMALL_TABLE, SMALL_HEAD = 2, 211, 8

Sizes = dict[str, int]


def sizes_of(config: PreTrainedConfig) -> Sizes:
    """Those of a part have its name before theirs, as `vision_hidden_size` does."""
    return {name: getattr(owner, key) for name, owner, key in _entries(config)}


def _entries(config: PreTrainedConfig, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    for key in (*vars(config), *["num_labels"] * (not prefix)):
        item = getattr(config, key, None)
        if isinstance(item, PreTrainedConfig):
            yield from _entries(item, f"{prefix}{key.removesuffix('_config')}_")
        elif type(item) is int and item > 0 and _is_size(key):
            yield prefix + key, config, key


def _is_size(key: str) -> bool:
    kinds = DEPTH, HEADS, TABLE, WIDTH, COUNT
    return not key.startswith("_") and any(kind.search(key) for kind in kinds)


def with_sizes(config: PreTrainedConfig, sizes: Sizes) -> PreTrainedConfig:
    """A copy. Lists with an entry for each layer, and special tokens, are made to fit."""
    config = copy.deepcopy(config)
    for name, owner, key in [*_entries(config)]:
        old, new = getattr(owner, key), sizes.get(name, getattr(owner, key))
        if new == old:
            continue
        setattr(owner, key, new)
        for other, item in vars(owner).items():
            if DEPTH.search(key) and "layer" in other and isinstance(item, list):
                if len(item) == old:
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
    constructor.small = [small_sizes(model.config, keeps_depth) for keeps_depth in (False, True)]
    return constructor


def small_sizes(config: PreTrainedConfig, keeps_depth: bool = False) -> Sizes:
    """Of a model of the same kind that is quick to make. Its sizes keep their ratios."""
    found: Sizes = {}
    owners: dict[int, list[tuple[str, str, int]]] = {}
    for name, owner, key in _entries(config):
        owners.setdefault(id(owner), []).append((name, key, getattr(owner, key)))
    for entries in owners.values():
        heads = [size for _, key, size in entries if HEADS.search(key)]
        fewer = _common_factor([n for n in heads if n > 1], keeping=2)
        narrower = _narrowing([size for _, key, size in entries if WIDTH.search(key)], heads)
        for name, key, size in entries:
            if DEPTH.search(key):
                found[name] = size if keeps_depth else min(size, SMALL_DEPTH)
            elif HEADS.search(key):
                found[name] = max(size // fewer, 1)
            elif WIDTH.search(key):
                is_of_one_head = "head" in key or key == "d_kv"
                found[name] = max(size // (narrower * (1 if is_of_one_head else fewer)), 2)
            elif "vocab" in key:
                found[name] = min(size, SMALL_TABLE)
    return found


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
