"""PyTorch does not say which of equal values `topk` and `kthvalue` pick, and its devices differ.

A model is therefore run with the one choice that a port can share: the earliest.
"""

from collections.abc import Callable
from typing import Any

import torch

from ports.ops.registry import SYNONYMS

CAVEAT = (
    "which of equal values {} picks: PyTorch leaves that open, and was run with the earliest first"
)


def _in_order(
    x: torch.Tensor, dim: int, descending: bool, start: int, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    values, indices = x.sort(dim=dim, descending=descending, stable=True)
    places = torch.arange(start, start + count)  # for new tensors, which a model may change
    return values.index_select(dim, places), indices.index_select(dim, places)


def _topk(
    x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> object:
    return torch.return_types.topk(_in_order(x, dim, largest, 0, k))


def _kthvalue(x: torch.Tensor, k: int, dim: int = -1, keepdim: bool = False) -> object:
    values, indices = _in_order(x, dim, False, k - 1, 1)
    if not keepdim:
        values, indices = values.squeeze(dim), indices.squeeze(dim)
    return torch.return_types.kthvalue((values, indices))


SETTLED: dict[str, Callable[..., object]] = {"topk": _topk, "kthvalue": _kthvalue}


def call_settled(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The real function runs in any case, so that it raises where it would."""
    returned = function(*args, **kwargs)
    settled = SETTLED.get(function.__name__)
    if not settled or "out" in kwargs or not (args[0] if args else kwargs["input"]).dim():
        return returned
    return settled(*args, **{SYNONYMS.get(k, k): v for k, v in kwargs.items() if v is not None})
