"""The positions that a mask marks as padding, at which two right models may give anything."""

from dataclasses import dataclass

import numpy as np

from ports.checking.inputs import padded_steps
from ports.graph.core import Value


@dataclass(frozen=True)
class Padding:
    mask: Value  # an input of the leader, which is zero at padded positions
    place: int  # among its inputs

    def within(self, value: Value, array: np.ndarray, inputs: list[np.ndarray]) -> np.ndarray:
        """Where a tensor of the leader is padding: nowhere, unless it is a sequence."""
        mask, length = inputs[self.place], self.mask.shape[1]
        # A fixed length does not tell a number for each position from features.
        is_sequence = value.shape[1:2] == (length,) and (length is None or value.rank > 2)
        if not (is_sequence and array.shape[:2] == mask.shape):
            return np.zeros(array.shape, bool)
        padded = np.expand_dims(mask == 0, tuple(range(2, array.ndim)))
        return np.broadcast_to(padded, array.shape)

    def hidden(
        self, value: Value, expected: np.ndarray, actual: np.ndarray, inputs: list[np.ndarray]
    ) -> np.ndarray:
        """`actual`, with the leader's values at padded positions."""
        if actual.shape != expected.shape:
            return actual
        return np.where(self.within(value, expected, inputs), expected, actual)

    def scattered(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """With padding before real tokens, since only that shows a causal model's mask."""
        arrays, mask = list(inputs), inputs[self.place]
        arrays[self.place] = (~padded_steps(mask.shape, np.random.default_rng(0))).astype(
            mask.dtype
        )
        return arrays
