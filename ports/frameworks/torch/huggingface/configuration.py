"""The sizes in a `transformers` config, which are the model's hyper-parameters."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig

from ports.errors import ModelError, users_code
from ports.frameworks.constructor import Constructor
from ports.frameworks.size_names import DEPTH, Sizes, is_size, trials_of
from ports.frameworks.torch import construction

DEEP = 256  # layers, past the start of any pattern among them


def sizes_of(config: PreTrainedConfig) -> Sizes:
    """Those of a part have its name before theirs, as `vision_hidden_size` does."""
    return {name: getattr(owner, key) for name, owner, key in size_entries(config)}


def size_entries(config: PreTrainedConfig, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    for key in (*vars(config), *["num_labels"] * (not prefix)):
        if key in (getattr(config, "per_layer_attributes", None) or ()):
            continue  # it has no one value
        item = getattr(config, key, None)
        if isinstance(item, PreTrainedConfig):
            yield from size_entries(item, f"{prefix}{key.removesuffix('_config')}_")
        elif type(item) is int and item > 0 and is_size(key):
            yield prefix + key, config, key


def with_sizes(config: PreTrainedConfig, sizes: Sizes) -> PreTrainedConfig:
    """A copy. Lists with an entry for each layer, and special tokens, are made to fit."""
    config = copy.deepcopy(config)
    for name, owner, key in [*size_entries(config)]:
        old, new = getattr(owner, key), sizes.get(name, getattr(owner, key))
        if new == old:
            continue
        setattr(owner, key, new)
        for other, item in vars(owner).items():
            if DEPTH.search(key) and is_by_layer(other, item, old):
                vars(owner)[other] = [item[place % old] for place in range(new)]
            elif key == "vocab_size" and other.endswith("_token_id") and type(item) is int:
                vars(owner)[other] = item if item < new else new - 1 - (old - 1 - item) % new
    return config


def constructor_of(model: Any) -> Constructor:
    """It takes the config's sizes as keywords."""

    def make(**sizes: int) -> Any:
        made = type(model)(with_sizes(model.config, sizes))
        if torch.get_default_device().type == "meta":  # where the library skips its own starts
            made.initialize_weights()
        return made.float()

    sizes = dict[str, object](sizes_of(model.config))
    constructor = Constructor(sizes, construction, make, sizes)
    constructor.watched = constructor.sketch()
    entries = size_entries(model.config)
    varying = {name: getattr(owner, key) for name, owner, key in entries if _may_vary(owner, key)}
    constructor.trials = trials_of(varying)
    for name, owner, key in size_entries(model.config):
        # The code may have the padding token's id, which another vocabulary leaves as it is.
        pad = getattr(owner, "pad_token_id", None) if key == "vocab_size" else None
        for group in constructor.trials:
            if isinstance(pad, int) and name in group and pad >= min(group[name]):
                group[name] = [pad + size for size in group[name]]
    return constructor


def _may_vary(config: PreTrainedConfig, key: str) -> bool:
    """A depth may only if all layers are alike, in the lists that the library would make too."""
    depth = getattr(config, key)
    lists = [name for name, item in vars(config).items() if is_by_layer(name, item, depth)]
    if not (DEPTH.search(key) and lists):
        return True
    settings = {name: item for name, item in config.to_dict().items() if name not in lists}
    try:
        with users_code():
            deep = type(config)(**settings | {key: DEEP})
    except ModelError:
        return False
    together = ([*getattr(config, name), *(getattr(deep, name, None) or ())] for name in lists)
    return all(item == items[0] for items in together for item in items)


def is_by_layer(key: str, item: object, depth: int) -> bool:
    return "layer" in key and isinstance(item, list) and len(item) == depth
