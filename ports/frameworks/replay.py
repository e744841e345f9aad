"""The numbers that stand in for random ones, so that a source and its port get the same.

They depend on nothing but the distribution and the shape that is asked for. So a port that draws
from another distribution, or shares a draw along other axes, gets other numbers and fails its
check. The order of the draws does not matter, since Keras chooses that of its layers. Two alike
draws do get the same numbers, and so each draw is also counted.
"""

import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

Tally = Counter[tuple[str, tuple[int, ...]]]  # of draws, by their distribution and shape
MARGIN = 2**-24  # from 0 and 1, which float32 could round to


@dataclass
class Replay:
    # The classes whose draws are ported one by one. Other noise is turned off, as without a replay.
    classes: Collection[str] = ()
    made: Tally = field(default_factory=Counter)

    def _generator(self, distribution: str, shape: Sequence[int]) -> np.random.Generator:
        self.made[distribution, tuple(map(int, shape))] += 1
        return np.random.default_rng([zlib.crc32(distribution.encode()), *map(int, shape)])

    def normal(self, shape: Sequence[int]) -> np.ndarray:
        return self._generator("normal", shape).normal(size=tuple(shape))

    def uniform(self, shape: Sequence[int]) -> np.ndarray:
        return self._generator("uniform", shape).uniform(MARGIN, 1 - MARGIN, tuple(shape))

    def integers(self, low: int, high: int, shape: Sequence[int]) -> np.ndarray:
        generator = self._generator(f"integer from {low} to {high - 1}", shape)
        return generator.integers(low, high, tuple(shape))

    def gamma(self, concentration: np.ndarray) -> np.ndarray:
        generator = self._generator("gamma", concentration.shape)
        return np.maximum(generator.gamma(concentration), np.finfo(np.float32).tiny)

    def permutation(self, length: int) -> np.ndarray:
        return self.uniform([length]).astype(np.float32).argsort(kind="stable")

    def classes_of(self, logits: np.ndarray, count: int) -> np.ndarray:
        """For each row, with replacement."""
        points = self._generator("categorical", [len(logits), count]).random((len(logits), count))
        with np.errstate(all="ignore"):
            weights = np.exp(logits - logits.max(1, keepdims=True), dtype=np.float64)
            ends = weights.cumsum(1) / weights.sum(1, keepdims=True)
        return (points[:, :, None] >= ends[:, None, :-1]).sum(2)


ACTIVE: ContextVar[Replay | None] = ContextVar("replay", default=None)  # in this thread


@contextmanager
def activated(replay: Replay | None) -> Iterator[None]:
    """With None, what is drawn meanwhile is really random."""
    token = ACTIVE.set(replay)
    try:
        yield
    finally:
        ACTIVE.reset(token)
