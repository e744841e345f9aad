"""Keras's `StringLookup` and `IntegerLookup`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from torch_impl.compat.features import IdEncoder

NO_ID = (1 << 63) - 1  # past the end of every encoding, which so leaves it out


class Lookup(IdEncoder):
    """Keras's `StringLookup` and `IntegerLookup`.

    The first id is the mask's, if it has one. Those for unknown values follow, and then the
    vocabulary's. Where several ids are for unknown values, the module `oov_hashing` picks one, or
    else the remainder of the value does.
    """

    def __init__(
        self,
        vocabulary: Sequence[Any],
        num_oov_indices: int = 1,
        mask_token: str | int | None = None,
        mask_has_id: bool = True,
        oov_hashing: IdEncoder | None = None,
    ) -> None:
        super().__init__()
        self.num_oov_indices, self.oov_hashing = num_oov_indices, oov_hashing
        self.token_type = type(vocabulary[0])
        self.first_oov = 1 if mask_token is not None and mask_has_id else 0
        first = self.first_oov + num_oov_indices
        self.ids = {token: index for index, token in enumerate(vocabulary, first)}
        if mask_token is not None:
            self.ids[mask_token] = 0 if mask_has_id else NO_ID

    def id_of(self, value: Any) -> int:
        if value in self.ids:
            return self.ids[value]
        if not isinstance(value, self.token_type):
            raise TypeError(f"Expected {self.token_type.__name__}, and got {value!r:.60}.")
        if self.num_oov_indices == 0:
            raise ValueError(f"{value!r:.60} is not in the vocabulary.")
        if self.num_oov_indices == 1:
            return self.first_oov
        if self.oov_hashing:
            return self.first_oov + self.oov_hashing.id_of(value)
        return self.first_oov + value % self.num_oov_indices


class InverseLookup(nn.Module):
    """A Keras lookup with `invert=True`. It gives an array of `str`, or a tensor of integers."""

    def __init__(
        self,
        vocabulary: Sequence[Any],
        oov_token: str | int,
        num_oov_indices: int = 1,
        mask_token: str | int | None = None,
    ) -> None:
        super().__init__()
        masks = [] if mask_token is None else [mask_token]
        self.oov_token = oov_token
        self.tokens = dict(enumerate([*masks, *[oov_token] * num_oov_indices, *vocabulary]))

    def forward(self, ids: torch.Tensor) -> Any:
        tokens = [self.tokens.get(index, self.oov_token) for index in ids.flatten().tolist()]
        if isinstance(self.oov_token, str):
            return np.array(tokens, dtype=object).reshape(ids.shape)
        return torch.tensor(tokens, dtype=torch.long, device=ids.device).view(ids.shape)
