"""A model that takes training steps, in two halves: the gradients, and the update from them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar, runtime_checkable

import numpy as np

from ports.frameworks.evaluator import Evaluator
from ports.graph.core import Weight
from ports.graph.training import Gradients, Setup

Key = TypeVar("Key")  # what it knows a weight by
TRIAL_MOVE = 0.05  # the most that a trial update moves a weight


def against_gradient(weight: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    return weight - TRIAL_MOVE * gradient.clip(-1, 1)


@dataclass(frozen=True)
class Trial:
    """How a whole step is taken alike in both frameworks, with their optimizers left idle."""

    # It stands for each update, so that later gradients show where in the step that comes.
    move: Callable[[np.ndarray, np.ndarray], np.ndarray] = against_gradient
    gain: float = 1.0  # on the weights' gradients, before any clipping


def shares_of(ids: np.ndarray) -> np.ndarray:
    """Of its row's gradient, for each lookup. Where an id repeats they have both signs."""
    counts, order = np.bincount(ids)[ids], np.argsort(ids, kind="stable")
    turns = np.empty_like(order)
    turns[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    uneven = np.select([counts == 1, turns == 0, turns == 1], [0, 1, -1])
    return (1 / counts + uneven).astype(np.float32)


class Learner(Protocol[Key]):
    def gradients(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> Gradients:
        """In training mode, with nothing random. The weights stay as they are."""

    def penalty(self) -> Gradients:
        """The share of the loss that the weights alone decide, and the gradients that it has."""

    def apply(self, gradients: dict[Key, np.ndarray]) -> dict[Key, np.ndarray]:
        """Update the weights that the last batch reached, and give all weights."""

    def apply_sparse(self, gradients: dict[Key, np.ndarray]) -> dict[Key, np.ndarray]:
        """The same, with an embedding's gradient in the form that the last batch gave it."""

    def weights(self) -> dict[Key, np.ndarray]: ...

    def assign(self, arrays: dict[Key, np.ndarray]) -> None: ...


@runtime_checkable
class Weighing(Protocol):
    """A Keras source and its port, whose losses take sample weights."""

    def weigh(self, sample_weight: np.ndarray | None) -> None:
        """For the batches that follow."""


class Optimizers(Protocol):
    """Those of a PyTorch port, for what a check needs besides their steps."""

    def rates(self, function: str, steps: list[int]) -> list[float]: ...

    def skip_ahead(self, place: int, updates: int, calls: int) -> None: ...

    def use_averages(self) -> None: ...


@dataclass
class Teacher:
    """The source's side of the check of a `training.py`: its setup, and its own steps."""

    setup: Setup
    learner: Learner[Weight]  # its arrays are in the layout of the graph's weights
    constrains: bool  # whether more than the gradients may decide the weights after a step
    lost: str = ""  # why the optimizer's saved state is
    # Takes the losses on the outputs out of the learner's steps, where more is added to them.
    drop_terms: Callable[[], None] | None = None
    evaluator: Evaluator | None = None  # of a Keras source
