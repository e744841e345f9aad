"""Comparing two learning rates at every step, until past all that either schedule names."""

import functools
import inspect
import math
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from ports import tolerances

MIN_STEPS = 50_000
MAX_STEPS = 10_000_000
MAX_SCHEDULER_STEPS = 3_000_000  # PyTorch's are taken one by one
# A scheduler's position and its optimizer are no part of its plan.
UNPLANNED = ("optimizer", "last_epoch", "_step_count")
ROUNDING = float(np.finfo(np.float32).eps)


def horizon(schedule: Any, scheduler: Any, every: int, start: int) -> int:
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


def first_difference(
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
