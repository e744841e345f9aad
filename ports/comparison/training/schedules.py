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
from ports.comparison.models.sides import differ
from ports.comparison.training.explanation import USE_CONVERT, Explanation
from ports.frameworks.keras.training import optimizer as keras_optimizer
from ports.frameworks.keras.training import setup as keras_setup
from ports.frameworks.torch.training import setup as torch_setup
from ports.report.causes import Cause, Stage
from ports.report.result import Finding

MIN_STEPS = 50_000
MAX_STEPS = 10_000_000
MAX_SCHEDULER_STEPS = 3_000_000  # PyTorch's are taken one by one
MAX_DEPTH = 6  # of the search for numbers in a schedule
# A scheduler's position and its optimizer are no part of its plan.
UNPLANNED = ("optimizer", "last_epoch", "_step_count")
ROUNDING = float(np.finfo(np.float32).eps)
STRETCH = 16  # steps, over which a momentum gathers most of what it holds
SAME_RATE = (
    tolerances.UPDATES / 10
)  # rates this close leave an update's tolerance to the optimizers
NO_RATE = 1e-18  # a rate this small moves nothing
SPENT = 1e-3  # of the peak rate: below that, rounding hides more and more of an update
HOOKED = "the learning rate in later steps, which a hook may set"


@dataclass
class RateComparison:
    """Whether the rates differ, and at which later steps the updates are worth comparing."""

    finding: Finding | None = None
    not_compared: list[str] = field(default_factory=list)
    warm_up: int = 0  # the steps until a scheduler has raised the rate to its peak
    # For each stretch of steps in which a schedule changes most: its start, and the rates there.
    stretches: dict[int, np.ndarray] = field(default_factory=dict)
    alike_for: int = MAX_STEPS  # the steps until a scheduler ends, or rounding parts the rates


def compare_rates(
    keras: keras_setup.Training, torch: torch_setup.Training, doubled_biases: set[str]
) -> RateComparison:
    """`doubled_biases` are those that PyTorch holds in two parts, which need half the rate."""
    schedule = keras_optimizer.schedule_of(keras.optimizer)
    if not (schedule or keras_optimizer.decays(keras.optimizer) or torch.scheduler):
        return RateComparison(not_compared=[HOOKED] if torch.hooked else [])
    start = keras.step
    plan = torch.plan(_horizon(schedule, torch, start))
    if len(plan.rates) < 2:
        return RateComparison(not_compared=[HOOKED])

    keras_rates = keras_optimizer.rates(keras.optimizer, start + np.arange(len(plan.rates)))
    restarts = type(schedule).__name__ == "CosineDecayRestarts"
    rounded_apart = np.zeros(len(keras_rates), bool)
    for names, actual in zip(torch.groups(), plan.rates.T, strict=True):
        if not names:
            continue
        expected = keras_rates / 2 if names <= doubled_biases else keras_rates
        step = _first_difference(expected, actual, start, restarts)
        if step is not None:
            what = f"After {step:,} steps the learning rate"
            message = differ(what, f"{expected[step]:.4g}", f"{actual[step]:.4g}")
            finding = Explanation(Cause.SCHEDULE, message, USE_CONVERT).at(Stage.UPDATE)
            return RateComparison(finding, alike_for=0)
        rounded_apart |= ~np.isclose(expected, actual, SAME_RATE, NO_RATE)

    result = _choose_later_steps(keras, keras_rates, plan, rounded_apart)
    if schedule and torch.scheduler and keras_rates.max() > 2 * keras_rates[0]:
        result.warm_up = math.ceil(keras_rates.argmax() / torch.every) * torch.every
    return result


def _choose_later_steps(
    keras: keras_setup.Training,
    keras_rates: np.ndarray,
    plan: torch_setup.Plan,
    rounded_apart: np.ndarray,
) -> RateComparison:
    """For rates that agree. `rounded_apart` marks the steps where they do so only roughly."""
    result = RateComparison(not_compared=[f"the learning rate after {len(plan.rates):,} steps"])
    # A scheduler follows each update, so the last step before its end cannot be taken.
    usable = len(plan.rates) - 1
    rounded_apart = rounded_apart[:usable]
    result.alike_for = int(rounded_apart.argmax()) if rounded_apart.any() else usable
    if keras_optimizer.decays(keras.optimizer):  # it falls fastest at first, and cannot be moved on
        starts = [0]
    else:
        starts = _stretch_starts(keras_rates[:usable], plan.settings[:-1], rounded_apart)
    result.stretches = {start: plan.rates[:usable][start : start + STRETCH] for start in starts}
    if not starts and np.ptp(keras_rates):
        result.not_compared.append(
            "the updates as the rate changes, since rounding parts the rates"
        )
    return result


def _stretch_starts(
    rates: np.ndarray, settings: np.ndarray, rounded_apart: np.ndarray
) -> list[int]:
    """Of the stretches that end as the rate changes fastest, or as other settings are furthest.

    The rate's change counts by amount and by share. Where rounding parts the two rates, it would
    part the updates too, so no stretch holds such a step.
    """
    change = np.abs(np.diff(rates, prepend=rates[0]))
    relative_change = change / (
        np.maximum(rates, np.roll(rates, 1)) + SPENT * rates.max() + NO_RATE
    )
    settings_moved = np.abs(settings - settings[0])

    # For each step, the stretch that ends with it.
    starts = np.maximum(np.arange(len(rates)) + 1 - STRETCH, 0)
    stops = np.minimum(starts + STRETCH, len(rates))
    apart_before = np.append(0, np.cumsum(rounded_apart))
    is_usable = apart_before[stops] == apart_before[starts]

    chosen = set()
    for measure in (change, relative_change, settings_moved):
        where_usable = np.where(is_usable, measure, 0)
        if where_usable.any():
            chosen.add(int(starts[where_usable.argmax()]))
    return sorted(chosen)


def _horizon(schedule: object, torch: torch_setup.Training, start: int) -> int:
    """How many steps to compare from `start`: twice as far as any number in either schedule."""
    limit = MAX_STEPS
    if torch.scheduler:
        limit = min(limit, torch.every * MAX_SCHEDULER_STEPS)
    named_steps = list(_numbers_in(schedule))
    named_steps += [torch.every * number for number in _numbers_in(torch.scheduler)]
    furthest = max((step for step in named_steps if step < start + limit), default=0)
    wanted = 2 * math.ceil(furthest + torch.every) - start
    return min(max(MIN_STEPS, wanted), limit)


def _numbers_in(item: object, depth: int = MAX_DEPTH) -> Iterator[float]:
    """In a schedule's attributes, and in the constants and surroundings of its functions."""
    if isinstance(item, numbers.Real):
        yield float(item)
    elif depth:
        for part in _parts_of(item):
            yield from _numbers_in(part, depth - 1)


def _parts_of(item: Any) -> list[Any]:
    if hasattr(item, "numpy"):  # a tensor. A matrix would be a model's weight.
        return np.ravel(item.numpy()).tolist() if len(item.shape) < 2 else []
    if isinstance(item, np.ndarray):
        return np.ravel(item).tolist()
    if isinstance(item, dict):
        return [*item, *item.values()]
    if isinstance(item, list | tuple):
        return list(item)
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if inspect.isfunction(item):
        around = inspect.getclosurevars(item)
        return [item.__code__.co_consts, item.__defaults__, around.nonlocals, around.globals]
    is_torch_scheduler = hasattr(item, "get_lr")
    is_keras_schedule = callable(item) and hasattr(item, "get_config")
    if is_torch_scheduler or is_keras_schedule:
        attributes = [value for name, value in vars(item).items() if name not in UNPLANNED]
        formula = getattr(type(item), "get_lr", None) or type(item).__call__
        return [*attributes, formula]
    return []


def _first_difference(
    keras: np.ndarray, torch: np.ndarray, start: int, restarts: bool
) -> int | None:
    """The first index at which the rates differ by more than Keras's float32 explains."""
    steps_taken = start + np.arange(len(keras))
    larger = np.maximum(keras, torch)
    # Where it moves at every step, both its factor and its position are rounded. Not at a jump.
    slopes = np.abs(np.diff(keras, prepend=keras[0]))
    steady_slopes = np.minimum(slopes, np.append(slopes[1:], slopes[-1]))
    drift = ROUNDING * steps_taken * np.where(steady_slopes > 0, larger + 4 * steady_slopes, 0)
    floor = 2 * ROUNDING * np.nanmax(keras)  # what is left where a cosine cancels
    agrees = np.abs(keras - torch) <= tolerances.UPDATES * larger + drift + floor
    if restarts:  # Keras finds each by a rounded logarithm, and so may come one step off
        jumps = np.diff(torch, prepend=torch[0]) > 0
        agrees |= jumps | np.roll(jumps, -1)
    return None if agrees.all() else int(agrees.argmin())
