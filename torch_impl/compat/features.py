"""Text and table columns on their way to ids, and from ids to vectors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

Strings = Sequence[Any] | np.ndarray  # of `str`, in any number of axes


def feature_array(values: Strings | torch.Tensor) -> np.ndarray:
    """Numbers as they are, and text as an array of `str` objects. Bytes are read as UTF-8."""
    if isinstance(values, torch.Tensor):
        return values.numpy(force=True)
    array = np.array(values, dtype=object)
    for place, item in enumerate(array.flat):
        if isinstance(item, bytes):
            array.flat[place] = item.decode()
        elif not isinstance(item, str):
            raise TypeError(f"Expected text or a tensor, and got {item!r:.60}.")
    return array


class IdEncoder(nn.Module):
    """Gives each value an id. The ids are made on the CPU, and go to the module's device."""

    anchor: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("anchor", torch.empty(0), persistent=False)  # follows `to`

    def id_of(self, value: Any) -> int:
        raise NotImplementedError

    def as_tensor(self, ids: list[Any], shape: tuple[int, ...]) -> torch.Tensor:
        return torch.tensor(ids, dtype=torch.long, device=self.anchor.device).view(shape)

    def forward(self, values: Strings | torch.Tensor) -> torch.Tensor:
        array = feature_array(values)
        return self.as_tensor([self.id_of(value) for value in array.ravel().tolist()], array.shape)


def count_ids(ids: torch.Tensor, depth: int, weights: torch.Tensor | None = None) -> torch.Tensor:
    """How often each id below `depth` is in each row, or the sum of its weights there."""
    ids = ids.clamp(max=depth)  # into a spare column
    weights = torch.ones_like(ids) if weights is None else weights
    if ids.ndim == 1:
        ids, weights = ids[:, None], weights[:, None]
    return weights.new_zeros(ids.shape[0], depth + 1).scatter_add(1, ids, weights)[:, :depth]


def multi_hot(ids: torch.Tensor, depth: int) -> torch.Tensor:
    """1 for each id below `depth` that is in a row, and 0 for the others."""
    return count_ids(ids, depth).clamp(max=1)
