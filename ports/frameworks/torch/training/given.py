"""The optimizers and schedulers that the user gives, each live or as a function that makes it."""

import copy
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ports.errors import PortsError, explained
from ports.frameworks import user_code
from ports.frameworks.torch import load
from ports.frameworks.torch.training.schedulers import stepping

Optimizers = dict[str, Optimizer]  # by the user's names, or by their places in a list
Schedulers = dict[str, list[Any]]  # for each optimizer, in the order in which they step


def found(given: Any) -> Any:
    """The object itself, where it is given as FILE.py:name."""
    return user_code.look_up(given)[1] if isinstance(given, str) else given


def _steps(item: Any) -> bool:
    return hasattr(item, "step") and not inspect.isclass(item)


def _made(given: Any, argument: object, what: str) -> Any:
    with explained(f"The {what} cannot be made"):
        item = found(given)
        return item(argument) if callable(item) and not _steps(item) else item


def _by_key(made: Any) -> dict[Any, Any] | None:
    if isinstance(made, list | tuple):
        return dict(enumerate(made))
    return dict(made) if isinstance(made, Mapping) else None


def make_optimizers(given: Any, model: nn.Module) -> tuple[Optimizers, Any]:
    """By name, and as a function that makes their schedulers takes them."""
    if given is None:
        return {}, None
    made = _made(given, model, "optimizer")
    items = _by_key(made)
    several = {str(key): _made(item, model, "optimizer") for key, item in (items or {}).items()}
    optimizers = several or {"optimizer": made}
    for each in optimizers.values():
        if not isinstance(each, Optimizer):
            raise PortsError(f"Expected a PyTorch optimizer, and got a {type(each).__name__}.")
    if items:
        made = several if isinstance(made, Mapping) else list(several.values())
    return optimizers, made


def make_schedulers(given: Any, optimizers: Optimizers, as_given: Any) -> Schedulers:
    """A function in a list or a dict takes the optimizer of the same place or name."""
    schedulers: Schedulers = {name: [] for name in optimizers}
    if given is None:
        return schedulers
    made = _made(given, as_given, "scheduler")
    items, only = _by_key(made), next(iter(optimizers)) if len(optimizers) == 1 else ""
    for key, item in ({only: made} if items is None else items).items():
        name = only or str(key)
        scheduler = _made(item, optimizers.get(name), "scheduler")
        if scheduler is None and items:
            continue
        if not _steps(scheduler):
            raise PortsError(f"Expected a PyTorch scheduler, and got a {type(scheduler).__name__}.")
        own = getattr(scheduler, "optimizer", optimizers.get(name))
        owner = next((name for name, each in optimizers.items() if each is own), None)
        if owner is None:
            raise PortsError(f"The {type(scheduler).__name__} belongs to another optimizer.")
        schedulers[owner].append(scheduler)
    return schedulers


def steps_taken(optimizers: Optimizers) -> int | None:
    """None where they keep no count, as SGD does not."""
    states = (slots for each in optimizers.values() for slots in each.state.values())
    return max((int(slots["step"]) for slots in states if "step" in slots), default=None)


def load_state(
    path: Path, trust: bool, optimizers: Optimizers, schedulers: Schedulers, every: int
) -> None:
    """From a file of state dicts, alone or in a checkpoint."""
    content = load.read(path, trust)
    items = {"": content, **(_by_key(content) or {})}
    for key, item in list(items.items()):
        items |= {(key, place): x for place, x in (_by_key(item) or {}).items() if key != ""}
    states = {key: item for key, item in items.items() if isinstance(item, dict)}
    saved = {key: item for key, item in states.items() if "param_groups" in item}
    for name, state in zip(optimizers, _in_order(saved, list(optimizers), path), strict=True):
        with explained(f"The state in {path} does not fit the optimizer"):
            optimizers[name].load_state_dict(state)

    own = [scheduler for each in schedulers.values() for scheduler in each]
    whole = {key: item for key, item in states.items() if "_last_lr" in item}
    # Among several that are saved under names, none can be told from another.
    if len(whole) == len(own) and (len(own) == 1 or _is_list(whole)):
        for scheduler, state in zip(own, whole.values(), strict=True):
            with explained(f"The state in {path} does not fit the scheduler"):
                scheduler.load_state_dict(copy.deepcopy(state))
        return
    positions = {item["last_epoch"] for item in states.values() if "last_epoch" in item}
    if (own and len(positions) > 1) or (whole and any(map(stepping.is_plateau, own))):
        raise PortsError(f"{path} must hold its schedulers' states in a list, in their order.")
    position = positions.pop() if positions else (steps_taken(optimizers) or 0) // every
    for name, each in schedulers.items():
        stepping.move_to(optimizers[name], each, int(position))


def _is_list(states: dict[Any, Any]) -> bool:
    return all(isinstance(key[-1] if isinstance(key, tuple) else key, int) for key in states)


def _in_order(saved: dict[Any, Any], names: list[str], path: Path) -> list[Any]:
    """The optimizers' states. Several are matched by their names, or by their places in a list."""
    by_name = {str(key[-1] if isinstance(key, tuple) else key): x for key, x in saved.items()}
    if len(names) > 1 and by_name.keys() >= set(names):
        return [by_name[name] for name in names]
    if len(saved) == len(names) and (len(names) == 1 or _is_list(saved)):
        return list(saved.values())
    if len(names) == 1:
        raise PortsError(f"{path} does not hold exactly one optimizer's state dict.")
    raise PortsError(
        f"{path} holds optimizers under {list(by_name)}. Give the optimizers as a dict with the "
        "same keys."
    )
