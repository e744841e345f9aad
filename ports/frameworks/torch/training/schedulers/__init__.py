"""A PyTorch optimizer's schedulers as records, with their real rates to check a port against."""

import inspect
import math
from typing import Any

import numpy as np
import torch
from torch.optim import lr_scheduler

from ports.errors import ModelError
from ports.frameworks.torch.training.schedulers import stepping
from ports.frameworks.torch.training.schedulers.formulas import MULTIPLYING, Formulas, formulas_of
from ports.graph.groups import Course, Plateau, Scheduler
from ports.graph.optimizers import ScheduleKind
from ports.graph.step_formulas import StepFormula, at, parts
from ports.graph.training import UnportableError

# How many steps of a scheduler are checked: from the present one on, and before it.
MIN_STEPS, MAX_STEPS, PAST_STEPS = 5_000, 2_000_000, 50_000
PLATEAU_SETTINGS = "mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "eps"


def name_of(schedulers: list[Any]) -> str:
    return " and ".join(type(scheduler).__name__ for scheduler in schedulers)


def into_epoch(scheduler: Any, step: int, every: int) -> int:
    """The optimizer's steps since the scheduler's last. Where the counts do not tell, none."""
    since = step - stepping.position_of(scheduler) * every
    return since if 0 <= since < every else 0


def start_of(schedulers: list[Any], step: int, every: int) -> int:
    """The optimizer's step at which they began, which need not be its first."""
    first = schedulers[0]
    return step - stepping.position_of(first) * every - into_epoch(first, step, every)


def read_schedulers(
    optimizer: torch.optim.Optimizer, schedulers: list[Any], step: int, every: int
) -> list[Scheduler]:
    """For each group. They move on after `every` steps, and the optimizer is at `step`."""
    name, position = name_of(schedulers), stepping.position_of(schedulers[0])
    try:
        first, formulas = _fitted(optimizer, schedulers, position)
        count = _horizon(formulas, position)
        with stepping.trial(optimizer, schedulers):
            later = stepping.run(optimizer, schedulers, count)
            stepping.rewind(optimizer, schedulers, first)
            past = stepping.run(optimizer, schedulers, min(position, PAST_STEPS))
    except (UnportableError, ModelError, ArithmeticError, ValueError) as error:
        raise UnportableError(f"the scheduler {name} has no port: {error}") from error
    positions = np.concatenate([np.arange(len(past)), position + np.arange(len(later))])
    values = np.concatenate([past, later])
    return [
        Scheduler(
            ScheduleKind.FORMULA,
            each.arguments,
            every,
            start_of(schedulers, step, every),
            name,
            rate=each.rate,
            momentum=each.momentum,
            positions=positions,
            course=Course(values[:, place, 0], values[:, place, 1]),
            ends=len(later) < count,
        )
        for place, each in enumerate(formulas)
    ]


def _fitted(
    optimizer: torch.optim.Optimizer, schedulers: list[Any], position: int
) -> tuple[list[float], list[Formulas]]:
    """The first rates that lead to the present ones, which may be set by hand; the formulas."""
    groups = optimizer.param_groups
    first = [float(group.get("initial_lr", group["lr"])) for group in groups]
    formulas = formulas_of(optimizer, schedulers, first)
    fitted, multiply = list(first), all(type(each) in MULTIPLYING for each in schedulers)
    for place, (group, each) in enumerate(zip(groups, formulas, strict=True)):
        present, scheduled = float(group["lr"]), at(each.rate, position, each.arguments)
        assert not isinstance(scheduled, StepFormula)
        if math.isclose(present, scheduled, rel_tol=1e-6, abs_tol=1e-12 * first[place]):
            continue
        if not (multiply and scheduled):
            raise UnportableError(
                f"the learning rate is {present:.6g} where its formula gives {scheduled:.6g}, as "
                "when a rate is set outside the scheduler"
            )
        fitted[place] *= present / scheduled
    return fitted, formulas if fitted == first else formulas_of(optimizer, schedulers, fitted)


def _horizon(formulas: list[Formulas], position: int) -> int:
    """Twice as far as any number in the formulas."""
    found = (x for each in formulas for formula in each[:2] for x in parts(formula or 0))
    sizes = (abs(x) for x in found if not isinstance(x, StepFormula) and math.isfinite(x))
    return min(max(2 * math.ceil(max(sizes, default=0)) - position, MIN_STEPS), MAX_STEPS)


def read_plateau(
    optimizer: torch.optim.Optimizer, schedulers: list[Any], monitor: str | None
) -> list[Plateau]:
    """For each group."""
    scheduler, *others = schedulers
    if others or type(scheduler) is not lr_scheduler.ReduceLROnPlateau:
        raise UnportableError(
            f"the scheduler {name_of(schedulers)} has no port: only PyTorch's own "
            "ReduceLROnPlateau has one, with no other scheduler beside it"
        )
    defaults = inspect.signature(type(scheduler)).parameters
    settings = {name: getattr(scheduler, name) for name in PLATEAU_SETTINGS}
    settings = {name: value for name, value in settings.items() if value != defaults[name].default}
    monitor = monitor or ("val_loss" if scheduler.mode == "min" else "val_accuracy")
    progress = float(scheduler.best), scheduler.num_bad_epochs, scheduler.cooldown_counter
    metrics, rates = _revealing_metrics(scheduler), []
    with stepping.trial(optimizer, schedulers):
        for metric in metrics:
            scheduler.step(metric)
            rates.append([group["lr"] for group in optimizer.param_groups])
    saved = progress if scheduler.last_epoch else None
    return [
        Plateau(settings, float(lowest), monitor, saved, metrics, Course(course))
        for lowest, course in zip(scheduler.min_lrs, np.transpose(rates), strict=True)
    ]


def _revealing_metrics(scheduler: Any) -> list[float]:
    """Stalls of every length, each after a gain that is just above or just below the threshold."""
    value = float(scheduler.best) if math.isfinite(scheduler.best) else 3.0
    sign, metrics = -1 if scheduler.mode == "min" else 1, []
    wait = min(math.ceil(scheduler.patience + scheduler.cooldown) + 2, 1000)
    for turn in range(24):
        metrics += [value] * (wait if turn % 3 == 0 else 1 + turn % wait)
        margin = scheduler.threshold * (abs(value) if scheduler.threshold_mode == "rel" else 1)
        value += sign * (margin or 1e-3) * (0.7, 1.4)[turn % 2]
    return [*metrics, math.nan]
