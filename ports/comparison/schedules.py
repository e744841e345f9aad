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
from ports.comparison.layer_causes import differ
from ports.comparison.optimizer_causes import ASK
from ports.frameworks.keras import optimizer as keras_optimizer
from ports.frameworks.keras import setup as keras_setup
from ports.frameworks.torch import setup as torch_setup
from ports.report.result import Finding

MIN_STEPS = 50_000
MAX_STEPS = 10_000_000
MAX_SCHEDULER_STEPS = 3_000_000  # PyTorch's are taken one by one
# A scheduler's position and its optimizer are no part of its plan.
UNPLANNED = ("optimizer", "last_epoch", "_step_count")
ROUNDING = float(np.finfo(np.float32).eps)
HOOKED = "the learning rate in later steps, which a hook may set"


@dataclass
class Outcome:
    finding: Finding | None = None
    not_compared: list[str] = field(default_factory=list)
    warm_up: int = 0  # the steps until a scheduler has raised the rate to its peak


def compare(keras: keras_setup.Training, torch: torch_setup.Training, doubled: set[str]) -> Outcome:
    """`doubled` are the biases that PyTorch holds in two parts, which need half the rate."""
    schedule, start = keras_optimizer.schedule_of(keras.optimizer), keras.step
    if not (schedule or keras_optimizer.decays(keras.optimizer) or torch.scheduler):
        return Outcome(not_compared=[HOOKED] if torch.hooked else [])
    in_torch = torch.rates(_horizon(schedule, torch.scheduler, torch.every, start))
    if len(in_torch) < 2:
        return Outcome(not_compared=[HOOKED])
    in_keras = keras_optimizer.rates(keras.optimizer, start + np.arange(len(in_torch)))
    restarts = type(schedule).__name__ == "CosineDecayRestarts"
    for names, rates in zip(torch.groups(), in_torch.T, strict=True):
        expected = in_keras / 2 if names <= doubled else in_keras
        later = _first_difference(expected, rates, start, restarts) if names else None
        if later is not None:
            both = f"{expected[later]:.4g}", f"{rates[later]:.4g}"
            message = differ(f"After {later:,} steps the learning rate", *both)
            return Outcome(
                Finding("training", "schedule", None, None, message, ASK, stage="update")
            )
    outcome = Outcome(not_compared=[f"the learning rate after {len(in_torch):,} steps"])
    if schedule and torch.scheduler and in_keras.max() > 2 * in_keras[0]:
        outcome.warm_up = math.ceil(in_keras.argmax() / torch.every) * torch.every
    return outcome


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
