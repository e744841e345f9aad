"""Moving real schedulers: to their start, and on through their steps."""

import warnings
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.optim import lr_scheduler

from ports.errors import ModelError, users_code
from ports.frameworks.torch import state


def is_plateau(scheduler: Any) -> bool:
    """Such a one steps on a metric, and not with the optimizer."""
    return isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)


def position_of(scheduler: Any) -> int:
    """The steps that it has taken."""
    if isinstance(scheduler, lr_scheduler.ChainedScheduler):
        return position_of(scheduler._schedulers[0])
    return max(int(getattr(scheduler, "last_epoch", 0)), 0)


def leaves(schedulers: list[Any]) -> Iterator[Any]:
    """Those that are not made of others."""
    for scheduler in schedulers:
        inner = getattr(scheduler, "_schedulers", None)
        yield from leaves(inner) if inner else [scheduler]


def momentum_of(group: dict[str, Any]) -> Any:
    return group["betas"][0] if "betas" in group else group.get("momentum", 0.0)


@contextmanager
def trial(optimizer: torch.optim.Optimizer, schedulers: list[Any]) -> Iterator[None]:
    """The schedulers may step meanwhile. They and the optimizer's settings end as they began."""
    with ExitStack() as stack:
        for scheduler in schedulers:
            stack.enter_context(state.restoring_scheduler(scheduler))
        for group in optimizer.param_groups:
            stack.callback(group.update, dict(group))
            group["lr"] = float(group["lr"])  # a tensor would be changed in place
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield


def rewind(optimizer: torch.optim.Optimizer, schedulers: list[Any], rates: list[float]) -> None:
    """To where they were when they were made, for groups that began at these rates."""
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    for leaf in leaves(schedulers):
        leaf.last_epoch = -1
        if isinstance(leaf, lr_scheduler.CosineAnnealingWarmRestarts):
            leaf.T_cur, leaf.T_i = -1, leaf.T_0
    with users_code():
        for scheduler in schedulers:
            _begin(scheduler)


def _begin(scheduler: Any) -> None:
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        scheduler.last_epoch = 0
        _begin(scheduler._schedulers[bisect_right(scheduler._milestones, 0)])
    elif isinstance(scheduler, lr_scheduler.ChainedScheduler):
        for inner in scheduler._schedulers:
            _begin(inner)
    else:
        scheduler._initial_step()


def run(optimizer: torch.optim.Optimizer, schedulers: list[Any], count: int) -> np.ndarray:
    """For each step, from the present one, each group's rate and momentum, until one raises."""
    rows = []
    with suppress(ModelError), users_code():
        for _ in range(count):
            rows.append([(float(g["lr"]), float(momentum_of(g))) for g in optimizer.param_groups])
            for scheduler in schedulers:
                scheduler.step()
    return np.reshape(rows, (len(rows), len(optimizer.param_groups), 2))


def move_to(optimizer: torch.optim.Optimizer, schedulers: list[Any], position: int) -> None:
    """For those whose own state was not saved. The groups keep the rates that they have."""
    movable = [
        x for x in schedulers if isinstance(x, lr_scheduler.LRScheduler) and not is_plateau(x)
    ]
    groups = optimizer.param_groups
    rates = [float(group["lr"]) for group in groups]
    with warnings.catch_warnings(action="ignore"):
        rewind(optimizer, movable, [float(g.get("initial_lr", g["lr"])) for g in groups])
        run(optimizer, movable, position if movable else 0)
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate
