"""A PyTorch optimizer's parameter groups, as records."""

import dataclasses
from typing import Any

import numpy as np
import torch

from ports.frameworks.torch.training import schedulers as scheduling
from ports.frameworks.torch.training.learner import as_array
from ports.frameworks.torch.training.schedulers.stepping import is_plateau
from ports.graph import mapping
from ports.graph.core import Weight
from ports.graph.groups import Group
from ports.graph.optimizers import (
    BY_TORCH_CLASS,
    SPECS,
    Dialect,
    OptimizerKind,
    Schedule,
    ScheduleKind,
)
from ports.graph.training import Parts, UnportableError


def read_groups(
    optimizer: torch.optim.Optimizer, names: dict[int, str], weights: list[Weight], lenient: bool
) -> list[Group]:
    """The settings and moments of each. `names` has each parameter's, by its id.

    With `lenient`, a subclass is taken for its stock base.
    """
    kind = _kind(optimizer, lenient)
    records = [_group(kind, each, optimizer, names, weights) for each in optimizer.param_groups]
    first = [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]
    largest = max((rate for rate, r in zip(first, records, strict=True) if r.weights), default=0)
    for place, (record, rate) in enumerate(zip(records, first, strict=True)):
        record.places = [place]
        record.share = float(f"{rate / largest:.12g}") if largest else 1.0
    return records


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


def _group(
    kind: OptimizerKind,
    group: dict[str, Any],
    optimizer: torch.optim.Optimizer,
    names: dict[int, str],
    weights: list[Weight],
) -> Group:
    for key in ("maximize", "dampening"):
        if group.get(key):
            raise UnportableError(f"the optimizer's {key} has no port")
    settings = {name: _plain(value) for name, value in SPECS[kind].from_torch(group).items()}
    record = Group(kind, Dialect.TORCH, float(group["lr"]), settings)
    record.weight_decay = _plain(group["weight_decay"])
    record.coupled = not group.get("decoupled_weight_decay")

    parameters = {names[id(p)]: p for p in group["params"]}
    states = {name: optimizer.state.get(p, {}) for name, p in parameters.items()}
    for weight in weights:
        held = [location.name for location in weight.locations if location.name in parameters]
        if not (weight.trainable and held):
            continue
        if len(held) < len(weight.locations):
            raise UnportableError(
                f"the port holds {held[0]} in one weight with a parameter of another group"
            )
        record.weights.append(weight)
        record.counts[weight] = int(states[held[0]].get("step", 0))
    for slot in record.spec.slots:
        if slot.needs and not settings[slot.needs.name]:
            continue
        if any(state.get(slot.name) is not None for state in states.values()):
            arrays = {name: _slot(p, states[name].get(slot.name)) for name, p in parameters.items()}
            record.slots[slot.name] = {
                weight: mapping.gather_one(weight.locations, arrays) for weight in record.weights
            }
    return record


def _slot(parameter: torch.Tensor, state: torch.Tensor | None) -> np.ndarray:
    return np.zeros(parameter.shape, np.float32) if state is None else as_array(state)


def name_schedulers(records: list[Group], schedulers: list[Any], every: int) -> None:
    """Each group gets a schedule that has only a name and a position."""
    name, counts_steps = scheduling.name_of(schedulers), not is_plateau(schedulers[0])
    for record in records:
        start = scheduling.start_of(schedulers, record.step, every) if counts_steps else 0
        record.schedule = Schedule(ScheduleKind.OTHER, {}, start=start, other_name=name)


def add_schedulers(
    records: list[Group],
    optimizer: torch.optim.Optimizer,
    schedulers: list[Any],
    parts: Parts,
) -> None:
    """If they have no port, the records stay as they are."""
    if any(map(is_plateau, schedulers)):
        plateaus = scheduling.read_plateau(optimizer, schedulers, parts.monitor)
        largest = max((record.rate for record in records if record.weights), default=0)
        for record, plateau in zip(records, plateaus, strict=True):
            record.schedule, record.plateau, record.rate_may_change = None, plateau, True
            record.share = float(f"{record.rate / largest:.12g}") if largest else 1.0
        return
    read = scheduling.read_schedulers(optimizer, schedulers, records[0].step, parts.steps_per_epoch)
    if parts.by_epochs and any(each.momentum is not None for each in read):
        raise UnportableError(
            f"the scheduler {read[0].name} moves the momentum after each epoch; pass "
            "`steps_per_epoch=`"
        )
    for record, each in zip(records, read, strict=True):
        # Its update keeps a product of past momenta; SGD's leaves its buffer alone at zero.
        is_inexact = record.kind is OptimizerKind.NADAM or not np.all(each.course.momenta)
        if each.momentum is not None and is_inexact:
            raise UnportableError(
                f"the scheduler {each.name} has no port: it moves the momentum of NAdam, or to zero"
            )
    for record, each in zip(records, read, strict=True):
        if parts.by_epochs:
            record.schedule, record.by_epochs, record.rate_may_change = None, each, True
        else:
            record.schedule = each


def merged(records: list[Group]) -> list[Group]:
    """Groups that take the same steps become one, even if some of them do not decay."""
    found: list[Group] = []
    for record in filter(lambda record: record.weights, records):
        if (kept := next((each for each in found if _are_alike(each, record)), None)) is None:
            found.append(record)
            continue
        for each in (kept, record):
            if (kept.weight_decay or record.weight_decay) and not each.weight_decay:
                kept.undecayed += each.weights
        if record.weight_decay:
            kept.weight_decay, kept.coupled = record.weight_decay, record.coupled
        kept.weights, kept.counts = kept.weights + record.weights, kept.counts | record.counts
        kept.places += record.places
        kept.slots = {
            name: {w: np.zeros_like(w.array) for w in kept.weights}
            | kept.slots.get(name, {})
            | record.slots.get(name, {})
            for name in kept.slots | record.slots
        }
    return found


def _are_alike(a: Group, b: Group) -> bool:
    decays = {(each.weight_decay, each.coupled) for each in (a, b) if each.weight_decay}
    apart: dict[str, Any] = dict.fromkeys(
        ("places", "weights", "counts", "slots", "undecayed", "weight_decay", "coupled")
    )
    return len(decays) < 2 and dataclasses.replace(a, **apart) == dataclasses.replace(b, **apart)
