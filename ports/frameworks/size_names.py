"""What a transformer's sizes are, by their names, and which values they may take together."""

import itertools
import math
import operator
import re

from ports.frameworks.constructor import Trials

DEPTH = re.compile(r"(^|_)(layers?|depth|blocks)$")
HEADS = re.compile(r"heads?$")
TABLE = re.compile(r"vocab|position|sequence_length$|^n_ctx$")
WIDTH = re.compile(
    r"(hidden|intermediate|embed(ding)?|projection|ffn|ff|inner|mlp|head)_?(size|dim)$"
    r"|^(d_(model|ff|kv|inner)|dim|n_embd|n_inner)$"
)
INNER = re.compile(r"(intermediate|ffn|ff|inner|mlp)_?(size|dim)$|^(d_ff|n_inner)$")
COUNT = re.compile(r"^num_(labels|(local_)?experts)$")
FEW, SMALL_TABLE = 16, 211
# Four trials each. A head has room for rotary positions in a quarter of it.
TRIAL_DEPTHS, TRIAL_HEADS, TRIAL_GROUPS = (3, 2, 4, 5), (2, 4, 3, 6), (3, 2, 4, 2)
TRIAL_HEAD_SIZES, TRIAL_INCREASES = (16, 40, 24, 32), (5, 2, 9, 12)

Sizes = dict[str, int]


def is_size(key: str) -> bool:
    kinds = DEPTH, HEADS, TABLE, WIDTH, COUNT
    is_other = key.startswith("_") or "every" in key  # `every_n_layers` is a period
    return not is_other and any(kind.search(key) for kind in kinds)


def trials_of(sizes: Sizes) -> list[Trials]:
    """First the heads with the widths, then the depths, then each other size by itself."""
    depths = [name for name in sizes if DEPTH.search(name)]
    heads = _trial_heads({name: size for name, size in sizes.items() if HEADS.search(name)})
    widths = {name: size for name, size in sizes.items() if WIDTH.search(name)}
    others = [name for name in sizes if name not in (*depths, *heads, *widths) and sizes[name] > 1]
    groups = [
        heads | _trial_widths(widths, heads),
        {name: _turned(TRIAL_DEPTHS, place) for place, name in enumerate(depths)},
    ]
    for place, name in enumerate(others):
        least = SMALL_TABLE if TABLE.search(name) and sizes[name] > FEW else min(sizes[name], FEW)
        groups.append({name: [least + n for n in _turned(TRIAL_INCREASES, place)]})
    return [*filter(None, groups)]


def _turned(values: tuple[int, ...], turns: int) -> list[int]:
    """For each count of turns another series, so that no two sizes can be taken for each other."""
    return [*next(itertools.islice(itertools.permutations(values), 7 * turns % 24, None))]


def _trial_heads(heads: Sizes) -> Trials:
    """Key heads stay one, or as many as the query heads, or a divisor of those."""
    found: Trials = {}
    for place, (name, count) in enumerate(sorted(heads.items(), key=lambda pair: pair[1])):
        of_keys = re.sub("(attention|query)_heads", "key_value_heads", name)
        if count == 1 or name in found:
            continue
        if of_keys != name and heads.get(of_keys, 1) > 1:
            keys = found.setdefault(of_keys, _turned(TRIAL_HEADS, place))
            groups = TRIAL_GROUPS if count > heads[of_keys] else (1,) * len(keys)
            found[name] = [*map(operator.mul, keys, groups)]
        else:
            found[name] = _turned(TRIAL_HEADS, place)
    return found


def _trial_widths(widths: Sizes, heads: Trials) -> Trials:
    """Each is a whole number of heads. Equal ones on residual paths stay equal."""
    found: Trials = {}
    units = [math.lcm(*row) for row in zip(*heads.values(), (1, 1, 1, 1), strict=True)]
    series = {name: name if INNER.search(name) else size for name, size in widths.items()}
    for name in widths:
        parts = _turned(TRIAL_HEAD_SIZES, [*dict.fromkeys(series.values())].index(series[name]))
        is_of_one_head = "head" in name or name.endswith("d_kv")
        found[name] = parts if is_of_one_head else [*map(operator.mul, parts, units)]
    return found
