"""Keras's hashing layers."""

import torch

from torch_impl.compat.features import IdEncoder, Strings, feature_array
from torch_impl.compat.fingerprints import farm_hash, join_hashes, sip_hash


class Hashing(IdEncoder):
    """Keras's `Hashing`. A number is hashed as the digits of its whole part."""

    def __init__(self, num_bins: int, mask_value: str | float | None = None) -> None:
        super().__init__()
        self.num_bins, self.mask_value = num_bins, mask_value

    def hash_of(self, data: bytes) -> int:
        return farm_hash(data)

    def id_of(self, value: str | float) -> int:
        if value == self.mask_value:
            return 0
        first = 0 if self.mask_value is None else 1
        text = value if isinstance(value, str) else str(int(value))
        return first + self.hash_of(text.encode()) % (self.num_bins - first)


class SaltedHashing(Hashing):
    """Keras's `Hashing` with a salt."""

    def __init__(
        self, num_bins: int, salt: tuple[int, int], mask_value: str | float | None = None
    ) -> None:
        super().__init__(num_bins, mask_value)
        self.salt = salt

    def hash_of(self, data: bytes) -> int:
        return sip_hash(data, self.salt)


class HashedCrossing(IdEncoder):
    """Keras's `HashedCrossing`: one id for each row of several columns of text or integers."""

    def __init__(self, num_bins: int) -> None:
        super().__init__()
        self.num_bins = num_bins

    def id_of(self, row: tuple[str | int, ...]) -> int:
        joined = 0xDECAFCAFFE  # TensorFlow's key
        for value in row:
            part = farm_hash(value.encode()) if isinstance(value, str) else value
            joined = join_hashes(joined, part)
        return joined % self.num_bins

    def forward(self, *columns: Strings | torch.Tensor) -> torch.Tensor:
        arrays = [feature_array(column) for column in columns]
        rows = zip(*(array.ravel().tolist() for array in arrays), strict=True)
        return self.as_tensor([self.id_of(row) for row in rows], arrays[0].shape)
