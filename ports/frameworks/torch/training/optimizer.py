"""A PyTorch optimizer and its scheduler, as records."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from ports.frameworks.torch.training.learner import as_array
from ports.graph import mapping
from ports.graph.core import Weight
from ports.graph.optimizers import (
    BY_TORCH_CLASS,
    SPECS,
    Dialect,
    Optimizer,
    OptimizerKind,
    Schedule,
    ScheduleKind,
)
from ports.graph.training import UnportableError

# The arguments of each, which it keeps as attributes.
SCHEDULES = {
    ScheduleKind.STEP_LR: ("step_size", "gamma"),
    ScheduleKind.MULTI_STEP_LR: ("milestones", "gamma"),
    ScheduleKind.EXPONENTIAL_LR: ("gamma",),
    ScheduleKind.COSINE_ANNEALING_LR: ("T_max", "eta_min"),
    ScheduleKind.COSINE_ANNEALING_WARM_RESTARTS: ("T_0", "T_mult", "eta_min"),
    ScheduleKind.LINEAR_LR: ("start_factor", "end_factor", "total_iters"),
    ScheduleKind.POLYNOMIAL_LR: ("total_iters", "power"),
}
# These multiply the optimizer's rate, whatever it is. The cosines return to their own.
MULTIPLYING = (
    ScheduleKind.STEP_LR,
    ScheduleKind.MULTI_STEP_LR,
    ScheduleKind.EXPONENTIAL_LR,
    ScheduleKind.LINEAR_LR,
    ScheduleKind.POLYNOMIAL_LR,
)


def describe(
    optimizer: torch.optim.Optimizer, names: dict[int, str], weights: list[Weight], lenient: bool
) -> Optimizer:
    """Its settings and moments. `names` has each parameter's, by its id.

    With `lenient`, a subclass is taken for its stock base.
    """
    kind, groups = _kind(optimizer, lenient), optimizer.param_groups
    shared = _shared_settings(groups)
    settings = {name: _plain(value) for name, value in SPECS[kind].from_torch(shared).items()}
    record = Optimizer(kind, Dialect.TORCH, float(shared["lr"]), settings)
    record.weight_decay = _plain(max(group["weight_decay"] for group in groups))
    record.coupled = not shared.get("decoupled_weight_decay")

    decays = {names[id(p)]: group["weight_decay"] for group in groups for p in group["params"]}
    trained = [weight for weight in weights if weight.trainable]
    for weight in trained:
        name = weight.locations[0].name
        if name not in decays:
            raise UnportableError(f"the optimizer leaves out {name}; freeze it with requires_grad_")
        if record.weight_decay and not decays[name]:
            record.undecayed.append(weight)
    parameters = {names[id(p)]: p for group in groups for p in group["params"]}
    for slot in record.spec.slots:
        if arrays := _slot(optimizer, parameters, slot.name):
            record.slots[slot.name] = {w: mapping.gather_one(w.locations, arrays) for w in trained}
    return record


def is_stock(class_or_function: Any) -> bool:
    return class_or_function.__module__.startswith("torch.")


def _kind(optimizer: torch.optim.Optimizer, lenient: bool) -> OptimizerKind:
    own: type = type(optimizer)
    base = next(filter(is_stock, own.__mro__)) if lenient else own
    if base.__name__ not in BY_TORCH_CLASS or not is_stock(base):
        raise UnportableError(f"the optimizer {base.__name__} has no port")
    return BY_TORCH_CLASS[base.__name__]


def _plain(setting: Any) -> Any:
    """PyTorch takes some settings as tensors too."""
    return setting.item() if isinstance(setting, torch.Tensor) else setting


def _shared_settings(groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Groups may differ only in whether they decay."""
    first, varying = groups[0], ("params", "param_names", "weight_decay")
    unlike = [key for g in groups for key in g.keys() - varying if g[key] != first.get(key)]
    if len({group["weight_decay"] for group in groups} - {0}) > 1:
        unlike.append("weight_decay")
    if unlike:
        raise UnportableError(f"its parameter groups differ in {unlike[0]}, and Keras has one")
    for key in ("maximize", "dampening"):
        if first.get(key):
            raise UnportableError(f"the optimizer's {key} has no port")
    return first


def _slot(
    optimizer: torch.optim.Optimizer, parameters: dict[str, torch.Tensor], slot: str
) -> dict[str, np.ndarray]:
    """For every parameter, or for none if none has it."""
    states = {name: optimizer.state.get(p, {}).get(slot) for name, p in parameters.items()}
    if all(state is None for state in states.values()):
        return {}
    return {
        name: np.zeros(parameters[name].shape, np.float32) if state is None else as_array(state)
        for name, state in states.items()
    }


def schedule(scheduler: LRScheduler, step: int, every: int, lenient: bool) -> Schedule:
    """Of a scheduler that moves on after `every` steps, when the optimizer is at `step`."""
    name = type(scheduler).__name__
    if name not in SCHEDULES or not is_stock(type(scheduler)):
        if lenient:
            return Schedule(ScheduleKind.OTHER, {}, other_name=name)
        raise UnportableError(f"the scheduler {name} has no port")
    kind = ScheduleKind(name)
    settings = {key: _plain(getattr(scheduler, key)) for key in SCHEDULES[kind]}
    # The scheduler may have started later than the optimizer.
    start = (step // every - scheduler.last_epoch) * every
    settings["rate"] = float(scheduler.base_lrs[0]) if lenient else _base_rate(scheduler)
    return Schedule(kind, settings, every, start)


def _base_rate(scheduler: LRScheduler) -> float:
    """The one from which the schedule leads to the present rate, which may be set by hand."""
    name, base = type(scheduler).__name__, float(scheduler.base_lrs[0])
    present = float(scheduler.optimizer.param_groups[0]["lr"])
    with warnings.catch_warnings(action="ignore"):
        scheduled = float(getattr(scheduler, "_get_closed_form_lr", scheduler.get_lr)()[0])
    if math.isclose(present, scheduled, rel_tol=1e-6, abs_tol=1e-12 * base):
        return base
    if name in MULTIPLYING and scheduled:
        return base * present / scheduled
    raise UnportableError(
        f"the learning rate is {present:.6g} where its {name} gives {scheduled:.6g}, so it was "
        "set outside the scheduler"
    )
