"""Watching a PyTorch model's calls for the numbers that it compares with, clips at and cuts at."""

import math
from typing import Any

import torch

from ports.errors import our_code
from ports.frameworks.structures import flatten
from ports.frameworks.thresholds import MAX_EDGES, Thresholds
from ports.frameworks.torch.calls import call_name

EQUALITIES = ("eq", "ne", "not_equal", "isin", "isclose")
ORDERINGS = ("lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal")
CLIPS = ("clamp", "clamp_min", "clamp_max", "clip", "hardtanh", "maximum", "minimum", "max", "min")
CUTS = ("threshold", "_threshold", "hardshrink", "softshrink", "remainder", "mod", "fmod")
WINDOWS = ("split", "triu", "tril")
SEARCHES = {"isnan": [math.nan], "nan_to_num": [math.nan], "isfinite": [math.nan, math.inf]}
MAX_NUMBERS = 8  # a tensor with more is data


class Watcher(torch.overrides.TorchFunctionMode):
    def __init__(self, found: Thresholds) -> None:
        super().__init__()
        self.found = found

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        returned = func(*args, **kwargs)
        if args and isinstance(args[0], torch.Tensor):
            with our_code():
                self._note(call_name(func), args[0], args[1:], kwargs, returned)
        return returned

    def _note(self, name: str, x: torch.Tensor, args: Any, kwargs: Any, returned: Any) -> None:
        others = flatten((args, kwargs))
        if name in EQUALITIES:
            self.found.add_markers(_numbers(others))
        elif name in ORDERINGS + CLIPS + CUTS:
            self.found.add_limits(_numbers(others), not x.is_floating_point())
        elif name in ("bucketize", "searchsorted"):
            edges = others[0] if name == "bucketize" else x
            self.found.add_limits(edges.flatten()[:MAX_EDGES].tolist(), of_integers=False)
        elif name in SEARCHES:
            self.found.add_search(x.detach().float().numpy(), SEARCHES[name])
        elif name == "interpolate":
            self.found.add_resize(x.shape[2:], returned.shape[2:])
        elif name in WINDOWS:
            self.found.add_limits(_numbers(others), of_integers=True)
        elif name == "embedding":
            self.found.table_sizes.add(len(others[0]))
            self.found.add_markers(_numbers([kwargs.get("padding_idx")]))
        elif name in ("getitem", "setitem"):
            after = tuple(x.shape if returned is None else returned.shape)
            for item in others:
                if isinstance(item, slice):
                    start, stop = int(item.start or 0), int(item.stop or 0)
                    self.found.add_slice(start, stop, tuple(x.shape), after)


def _numbers(items: list[object]) -> list[float]:
    found: list[float] = []
    for item in items:
        if isinstance(item, torch.Tensor) and item.numel() <= MAX_NUMBERS:
            found += item.flatten().tolist()
        elif isinstance(item, int | float):
            found.append(item)
    return [number for number in found if not isinstance(number, bool | complex)]
