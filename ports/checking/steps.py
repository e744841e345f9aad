"""Judging the parts of a training step, and the gradients and weights that reveal an update."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from ports import tolerances
from ports.checking.gradients import Gap, Key, Nudge, judge
from ports.graph.text import is_text
from ports.graph.training import Gradients

Arrays = dict[Key, np.ndarray]
Rerun = Callable[[Nudge], Gradients]

# The sizes of the gradients in the updates: real, where epsilon decides, and where clipping does.
GRADIENT_SIZES = (None, 1e-6, 1e-6, 100.0, None)
SPARSE_SIZE = 1000.0  # which outweighs what those have left in the moments
# The sizes of weights at which any lower bound acts, and any upper one.
SMALL_WEIGHTS, LARGE_WEIGHTS = 1e-2, 1e6
# How far those may differ after a step. Dividing by a small norm magnifies the update's rounding.
CONSTRAINED_WEIGHTS = 10 * tolerances.UPDATES


class Learner(Protocol[Key]):
    """A model of either framework, with its loss and its optimizer."""

    def gradients(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> Gradients: ...

    def weights(self) -> Arrays[Key]: ...

    def assign(self, arrays: Arrays[Key]) -> None: ...


def rerunning(learner: Learner[Key], inputs: list[np.ndarray], targets: list[np.ndarray]) -> Rerun:
    """The same batch again, with the inputs and the weights nudged."""

    def rerun(nudge: Nudge) -> Gradients:
        weights = learner.weights()
        learner.assign({key: nudge(array) for key, array in weights.items()})
        found = learner.gradients([x if is_text(x) else nudge(x) for x in inputs], targets)
        learner.assign(weights)
        return found

    return rerun


def loss_gap(actual: float, expected: float, rerun: Callable[[Nudge], float]) -> Gap:
    def as_arrays(loss: float) -> Arrays[str]:
        return {"loss": np.array([loss])}

    return judge(as_arrays(actual), as_arrays(expected), lambda n: as_arrays(rerun(n)))["loss"]


def made_up(like: Arrays[Key], size: float, random: np.random.Generator) -> Arrays[Key]:
    return {
        key: np.asarray(size * random.standard_normal(array.shape, np.float32))
        for key, array in like.items()
    }


def repeating(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Three rows, of which two are the same."""
    return [array.take([0, 0, 1], axis=0, mode="wrap") for array in arrays]


def made_up_sparse(real: Arrays[Key], random: np.random.Generator) -> Arrays[Key]:
    """Large gradients, which are zero wherever the real ones are."""
    large = made_up(real, SPARSE_SIZE, random)
    return {key: np.where(real[key] != 0, array, np.float32(0)) for key, array in large.items()}


def update_errors(
    actual: Arrays[Key], expected: Arrays[Key], before: Arrays[Key], steps: int
) -> dict[Key, float]:
    """For each weight, against how far it moved. Where its moves cancelled, against the usual."""
    moves = {key: float(np.linalg.norm(array - before[key])) for key, array in expected.items()}
    usual = math.hypot(*moves.values()) / math.sqrt(sum(a.size for a in expected.values()) or 1)
    errors = {}
    for key, array in expected.items():
        own = max(moves[key], tolerances.NO_MOVE)
        error = tolerances.update_error(actual, {key: array}, before, steps)
        errors[key] = error * own / max(own, usual * math.sqrt(array.size))
    return errors


def own_scale_errors(actual: Arrays[Key], expected: Arrays[Key]) -> dict[Key, float]:
    """For each tensor of either, against its own size. One that is missing is zero."""
    errors = {}
    for key, array in (actual | expected).items():
        ours, theirs = (side.get(key, np.zeros_like(array)) for side in (actual, expected))
        scale = float(np.abs(array).max()) or float(np.abs(ours).max())
        errors[key] = tolerances.relative_error(ours, theirs, scale)
    return errors


def worst(errors: dict[Any, float]) -> tuple[Any, float]:
    """The key with the largest error, and that error."""
    return max(errors.items(), key=lambda item: item[1], default=(None, 0.0))


def too_noisy(gaps: dict[Key, Gap]) -> list[str]:
    """A line for the report, if rounding alone moves some gradient too far to judge it."""
    excused = (gap for gap in gaps.values() if gap.error > tolerances.GRADIENTS)
    if all(gap.limit <= tolerances.UNSTEADY_GRADIENTS for gap in excused):
        return []
    return ["some gradients of the loss, which rounding alone moves too far in the source itself"]
