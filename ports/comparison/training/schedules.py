"""Comparing two learning rates at every step, until past all that either schedule names."""

import functools
import inspect
import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ports import tolerances
from ports.comparison.models.layer_causes import differ
from ports.comparison.training.optimizer_causes import ASK
from ports.frameworks.keras import optimizer as keras_optimizer
from ports.frameworks.keras import setup as keras_setup
from ports.frameworks.torch import setup as torch_setup
from ports.report.causes import Cause, Scope, Stage
from ports.report.result import Finding

MIN_STEPS = 50_000
MAX_STEPS = 10_000_000
MAX_SCHEDULER_STEPS = 3_000_000  # PyTorch's are taken one by one
# A scheduler's position and its optimizer are no part of its plan.
UNPLANNED = ("optimizer", "last_epoch", "_step_count")
ROUNDING = float(np.finfo(np.float32).eps)
STRETCH = 16  # steps, over which a momentum gathers most of what it holds
# Rates this close leave an update's tolerance to the optimizers, and one this small moves nothing.
SAME_RATE, NO_RATE = tolerances.UPDATES / 10, 1e-18
SPENT = 1e-3  # of the peak rate: below that, rounding hides more and more of an update
HOOKED = "the learning rate in later steps, which a hook may set"


@dataclass
class Outcome:
    finding: Finding | None = None
    not_compared: list[str] = field(default_factory=list)
    warm_up: int = 0  # the steps until a scheduler has raised the rate to its peak
    # For each stretch of steps in which a schedule changes most: its start, and the rates there.
    stretches: dict[int, np.ndarray] = field(default_factory=dict)
    alike_for: int = MAX_STEPS  # the steps until a scheduler ends, or rounding parts the rates


def compare(keras: keras_setup.Training, torch: torch_setup.Training, doubled: set[str]) -> Outcome:
    """`doubled` are the biases that PyTorch holds in two parts, which need half the rate."""
    schedule, start = keras_optimizer.schedule_of(keras.optimizer), keras.step
    if not (schedule or keras_optimizer.decays(keras.optimizer) or torch.scheduler):
        return Outcome(not_compared=[HOOKED] if torch.hooked else [])
    plan = torch.plan(_horizon(schedule, torch.scheduler, torch.every, start))
    in_torch = plan.rates
    if len(in_torch) < 2:
        return Outcome(not_compared=[HOOKED])
    in_keras = keras_optimizer.rates(keras.optimizer, start + np.arange(len(in_torch)))
    restarts = type(schedule).__name__ == "CosineDecayRestarts"
    rounded_apart = np.zeros(len(in_keras), bool)
    for names, rates in zip(torch.groups(), in_torch.T, strict=True):
        expected = in_keras / 2 if names <= doubled else in_keras
        later = _first_difference(expected, rates, start, restarts) if names else None
        if later is not None:
            both = f"{expected[later]:.4g}", f"{rates[later]:.4g}"
            message = differ(f"After {later:,} steps the learning rate", *both)
            finding = Finding(
                Scope.TRAINING, Cause.SCHEDULE, None, None, message, ASK, stage=Stage.UPDATE
            )
            return Outcome(finding, alike_for=0)
        if names:
            rounded_apart |= ~np.isclose(expected, rates, SAME_RATE, NO_RATE)
    outcome = Outcome(not_compared=[f"the learning rate after {len(in_torch):,} steps"])
    # A scheduler follows each update, so the last step before its end cannot be taken.
    starts = _stretches(in_keras[:-1], plan.settings[:-1], rounded_apart[:-1])
    if keras_optimizer.decays(keras.optimizer):  # it falls fastest at first, and cannot be moved on
        starts = [0]
    if not starts and np.ptp(in_keras):
        outcome.not_compared.append(
            "the updates as the rate changes, since rounding parts the rates"
        )
    outcome.alike_for = int(np.append(rounded_apart[:-1], True).argmax())
    outcome.stretches = {first: in_torch[:-1][first : first + STRETCH] for first in starts}
    if schedule and torch.scheduler and in_keras.max() > 2 * in_keras[0]:
        outcome.warm_up = math.ceil(in_keras.argmax() / torch.every) * torch.every
    return outcome


def _stretches(rates: np.ndarray, settings: np.ndarray, rounded_apart: np.ndarray) -> list[int]:
    """The starts of those that end as the rate changes fastest, or as other settings are furthest.

    The rate's change counts by amount and by share. Where rounding parts the two rates, it would
    part the updates too, so no stretch holds such a step.
    """
    change = np.abs(np.diff(rates, prepend=rates[0]))
    share = change / (np.maximum(rates, np.roll(rates, 1)) + SPENT * rates.max() + NO_RATE)
    starts = np.maximum(np.arange(len(rates)) + 1 - STRETCH, 0)
    so_far = np.append(0, np.cumsum(rounded_apart))
    is_clear = so_far[np.minimum(starts + STRETCH, len(rates))] == so_far[starts]
    measures = (measure * is_clear for measure in (change, share, np.abs(settings - settings[0])))
    return sorted({int(starts[measure.argmax()]) for measure in measures if measure.any()})


def _horizon(schedule: Any, scheduler: Any, every: int, start: int) -> int:
    """How many steps to compare from `start`: twice as far as any number in either schedule."""
    most = min(MAX_STEPS, every * MAX_SCHEDULER_STEPS) if scheduler else MAX_STEPS
    named = [*_numbers(schedule), *(every * number for number in _numbers(scheduler))]
    furthest = max((number for number in named if number < start + most), default=0)
    return min(max(MIN_STEPS, 2 * math.ceil(furthest + every) - start), most)


def _numbers(item: Any, depth: int = 6) -> Iterator[float]:
    """In a schedule's attributes, and in the constants and surroundings of its functions."""
    parts: list[Any] = []
    if isinstance(item, numbers.Real):
        yield float(item)
    elif hasattr(item, "numpy"):
        parts = np.ravel(item.numpy()).tolist() if len(item.shape) < 2 else []
    elif isinstance(item, dict):
        parts = [*item, *item.values()]
    elif isinstance(item, list | tuple | np.ndarray):
        parts = np.ravel(item).tolist() if isinstance(item, np.ndarray) else list(item)
    elif isinstance(item, functools.partial):
        parts = [item.func, item.args, item.keywords]
    elif inspect.isfunction(item):
        named = inspect.getclosurevars(item)
        parts = [item.__code__.co_consts, item.__defaults__, named.nonlocals, named.globals]
    elif hasattr(item, "get_lr") or (callable(item) and hasattr(item, "get_config")):
        parts = [value for name, value in vars(item).items() if name not in UNPLANNED]
        parts.append(getattr(type(item), "get_lr", None) or type(item).__call__)
    for part in parts if depth else ():
        yield from _numbers(part, depth - 1)


def _first_difference(
    keras: np.ndarray, torch: np.ndarray, start: int, restarts: bool
) -> int | None:
    """The first place at which the rates differ by more than Keras's float32 explains."""
    taken, slopes = start + np.arange(len(keras)), np.abs(np.diff(keras, prepend=keras[0]))
    larger = np.maximum(keras, torch)
    # Where it moves at every step, both its factor and its position are rounded. Not at a jump.
    smooth = np.minimum(slopes, np.append(slopes[1:], slopes[-1]))
    drift = ROUNDING * taken * np.where(smooth > 0, larger + 4 * smooth, 0)
    floor = 2 * ROUNDING * np.nanmax(keras)  # what is left where a cosine cancels
    differs = ~(np.abs(keras - torch) <= tolerances.UPDATES * larger + drift + floor)
    if restarts:  # Keras finds each by a rounded logarithm, and so may come one step off
        jumps = np.diff(torch, prepend=torch[0]) > 0
        differs &= ~(jumps | np.roll(jumps, -1))
    return int(differs.argmax()) if differs.any() else None
