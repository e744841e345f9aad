"""What a Keras source and its port do around their steps, in a form that can be compared."""

from typing import Any, NamedTuple, Protocol

import numpy as np

Logs = dict[str, np.ndarray]
BATCHES_PER_EPOCH = 3  # in a rehearsal of a callback


class Batch(NamedTuple):
    inputs: list[np.ndarray]
    targets: list[np.ndarray]
    weights: np.ndarray | None = None


class Scored(NamedTuple):
    """What a metric gets of a batch, in Keras's layout."""

    targets: np.ndarray
    outputs: np.ndarray
    weights: np.ndarray | None = None


class Epoch(NamedTuple):
    """What a callback has done by the end of one."""

    rate: float
    stops: bool
    saves: int  # how many checkpoints
    restores: int  # the epoch whose weights the model has


class Evaluator(Protocol):
    def evaluate(self, batches: list[Any]) -> Logs:
        """The source takes a `Batch`, and the port the same, nested as its user would."""

    def measure(self, name: str, batches: list[Scored]) -> Logs:
        """One metric alone."""

    def rehearse(self, place: int, rate: float, history: list[dict[str, float]]) -> list[Epoch]:
        """One callback, which writes nothing, on a stand-in for the model. An error ends it."""
