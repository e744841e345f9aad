"""A PyTorch optimizer and its scheduler, as records."""

import math
import warnings
from typing import Any

import numpy as np
import torch

from ports.frameworks.torch.learner import as_array
from ports.graph import mapping
from ports.graph.core import Weight
from ports.graph.training import Optimizer, Schedule, UnportableError

KINDS = {name: name for name in ("SGD", "Adam", "RMSprop", "Adagrad", "Adadelta", "Adamax")}
KINDS |= {"AdamW": "Adam", "NAdam": "Nadam"}
SLOTS = (
    "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "square_avg", "acc_delta", "sum",
    "momentum_buffer", "grad_avg",
)  # fmt: skip
RENAMED = {"eps": "epsilon", "alpha": "rho"}
SAME_NAME = (
    "amsgrad", "rho", "momentum", "nesterov", "centered", "momentum_decay", "lr_decay",
    "initial_accumulator_value",
)  # fmt: skip
SCHEDULES = {
    "StepLR": ("step_size", "gamma"),
    "MultiStepLR": ("milestones", "gamma"),
    "ExponentialLR": ("gamma",),
    "CosineAnnealingLR": ("T_max", "eta_min"),
    "CosineAnnealingWarmRestarts": ("T_0", "T_mult", "eta_min"),
    "LinearLR": ("start_factor", "end_factor", "total_iters"),
    "PolynomialLR": ("total_iters", "power"),
}
# These multiply the optimizer's rate, whatever it is. The cosines return to their own.
MULTIPLYING = ("StepLR", "MultiStepLR", "ExponentialLR", "LinearLR", "PolynomialLR")


def describe(
    optimizer: torch.optim.Optimizer, names: dict[int, str], weights: list[Weight], lenient: bool
) -> Optimizer:
    """Its settings and moments. `names` has each parameter's, by its id.

    With `lenient`, a subclass is taken for its stock base.
    """
    classes = type(optimizer).__mro__ if lenient else [type(optimizer)]
    kind = next((c for c in classes if c.__module__.startswith("torch.")), classes[0])
    if kind.__name__ not in KINDS or not kind.__module__.startswith("torch."):
        raise UnportableError(f"the optimizer {kind.__name__} has no port")
    groups = optimizer.param_groups
    first = _shared_settings(groups)
    settings = {RENAMED.get(key, key): first[key] for key in (*RENAMED, *SAME_NAME) if key in first}
    settings |= dict(zip(("beta_1", "beta_2"), first.get("betas", ()), strict=False))
    record = Optimizer(KINDS[kind.__name__], "torch", float(first["lr"]), settings)
    record.weight_decay = max(group["weight_decay"] for group in groups)
    record.coupled = not first.get("decoupled_weight_decay")

    decays = {names[id(p)]: group["weight_decay"] for group in groups for p in group["params"]}
    trained = [weight for weight in weights if weight.trainable]
    if missing := [w.locations[0].name for w in trained if w.locations[0].name not in decays]:
        raise UnportableError(
            f"the optimizer leaves out {missing[0]}; freeze it with requires_grad_"
        )
    if record.weight_decay:
        record.undecayed = [weight for weight in trained if not decays[weight.locations[0].name]]
    parameters = {names[id(p)]: p for group in groups for p in group["params"]}
    for slot in SLOTS:
        if arrays := _slot(optimizer, parameters, slot):
            record.slots[slot] = {w: mapping.gather_one(w.locations, arrays) for w in trained}
    return record


def _shared_settings(groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Groups may differ only in whether they decay."""
    first, varying = groups[0], ("params", "param_names", "weight_decay")
    unlike = [key for g in groups for key in g.keys() - varying if g[key] != first.get(key)]
    if len({group["weight_decay"] for group in groups} - {0}) > 1:
        unlike.append("weight_decay")
    if unlike:
        raise UnportableError(f"its parameter groups differ in {unlike[0]}, and Keras has one")
    if unported := [key for key in ("maximize", "dampening") if first.get(key)]:
        raise UnportableError(f"the optimizer's {unported[0]} has no port")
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


def schedule(scheduler: Any, step: int, every: int, lenient: bool) -> Schedule:
    """Of a scheduler that moves on after `every` steps, when the optimizer is at `step`."""
    name = type(scheduler).__name__
    if name not in SCHEDULES or not type(scheduler).__module__.startswith("torch."):
        if lenient:
            return Schedule(name, {})
        raise UnportableError(f"the scheduler {name} has no port")
    settings = {key: getattr(scheduler, key) for key in SCHEDULES[name]}
    # The scheduler may have started later than the optimizer.
    start = (step // every - scheduler.last_epoch) * every
    rate = scheduler.base_lrs[0] if lenient else _base_rate(scheduler)
    return Schedule(name, {**settings, "rate": rate, "every": every, "start": start})


def _base_rate(scheduler: Any) -> float:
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
