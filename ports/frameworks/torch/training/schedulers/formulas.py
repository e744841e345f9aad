"""What a scheduler sets each group to, as formulas of its step.

They come from the scheduler's own code, which runs on a symbol. Only those schedulers whose code
goes from one step to the next are restated here.
"""

import math
import types
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.optim import lr_scheduler

from ports.frameworks.torch.training.schedulers.rebinding import Rebound, rebound
from ports.frameworks.torch.training.schedulers.stepping import momentum_of
from ports.frameworks.torch.training.schedulers.symbols import Path, Symbol, computed, traced
from ports.graph.step_formulas import Number, StepFormula, apply, parts
from ports.graph.training import UnportableError

# These multiply the optimizer's rate, whatever it is. The others return to their own.
MULTIPLYING = (
    lr_scheduler.StepLR, lr_scheduler.MultiStepLR, lr_scheduler.ExponentialLR,
    lr_scheduler.LinearLR, lr_scheduler.PolynomialLR, lr_scheduler.ConstantLR,
    lr_scheduler.MultiplicativeLR,
)  # fmt: skip
CLOSED_FORMS = {kind.get_lr for kind in (*MULTIPLYING, lr_scheduler.CosineAnnealingLR)}
# What may differ among the groups: a scheduler's lists, and the groups' own entries.
LISTS = "base_lrs", "max_lrs", "base_momentums", "max_momentums"
ENTRIES = "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"
LAST_RATE = StepFormula("argument", name="the last rate")


class Formulas(NamedTuple):
    rate: Number
    momentum: Number | None
    arguments: dict[str, float]


def formulas_of(
    optimizer: torch.optim.Optimizer, schedulers: list[Any], rates: list[float]
) -> list[Formulas]:
    """For each group, which began at its one of `rates`. The schedulers step one after another."""
    reader = Reader(optimizer.param_groups, rates)
    found, formulas = [], traced(lambda step: reader.values(schedulers, step))
    for place, (rate, momentum) in enumerate(zip(formulas[::2], formulas[1::2], strict=True)):
        used = [*parts(rate), *parts(momentum)]
        if LAST_RATE in used:
            raise UnportableError("it computes each rate from the last")
        names = {each.name for each in used if isinstance(each, StepFormula)}
        arguments = {name: row[place] for row, name in reader.arguments.items() if name in names}
        is_steady = momentum == momentum_of(optimizer.param_groups[place])
        found.append(Formulas(rate, None if is_steady else momentum, arguments))
    return found


@dataclass
class Reader:
    groups: list[dict[str, Any]]
    rates: list[float]
    arguments: dict[tuple[float, ...], str] = field(default_factory=dict)  # by the groups' values
    lambdas: dict[int, Number] = field(default_factory=dict)  # by id, so that each is read once

    def values(self, schedulers: list[Any], step: Symbol) -> list[Any]:
        """Each group's rate and momentum in turn."""
        groups: list[Any] = [group | {"lr": Symbol(LAST_RATE, step.path)} for group in self.groups]
        for key in ENTRIES:
            if all(key in group for group in groups):
                row = self._each(key, [group[key] for group in groups], step.path)
                for group, value in zip(groups, row, strict=True):
                    group[key] = value
        before = [dict(group) for group in groups]
        rates = self._each("initial_lr", self.rates, step.path)
        for scheduler in schedulers:
            rates = self._rates(scheduler, step, rates, groups)
        for group, old in zip(groups, before, strict=True):
            changed = {key for key in group if group[key] is not old.get(key)}
            if others := changed - {"momentum", "betas"}:
                raise UnportableError(f"it sets the optimizer's {others.pop()}")
            if "betas" in changed and group["betas"][1] is not old["betas"][1]:
                raise UnportableError("it sets the optimizer's second beta")
        return [x for rate, g in zip(rates, groups, strict=True) for x in (rate, momentum_of(g))]

    def _each(self, name: str, values: list[Any], path: Path) -> list[Any]:
        """An argument where the groups differ, so that they can share their formulas."""
        row = tuple(map(float, values))
        if len(set(row)) == 1:
            return list(row)
        if name in self.arguments.values():
            name = f"{name}_{len(self.arguments) + 1}"
        name = self.arguments.setdefault(row, name)
        return [Symbol(StepFormula("argument", name=name), path)] * len(row)

    def _rates(self, scheduler: Any, step: Any, rates: list[Any], groups: list[Any]) -> list[Any]:
        """`rates` are those that it multiplies, if it is of that kind."""
        kind = type(scheduler)
        own_step, own_get_lr = getattr(kind, "step", None), getattr(kind, "get_lr", None)
        if own_step is lr_scheduler.ChainedScheduler.step:
            for inner in scheduler._schedulers:
                rates = self._rates(inner, step, rates, groups)
            return rates
        if own_step is lr_scheduler.SequentialLR.step:
            place = bisect_right(scheduler._milestones, step)
            begun = [0, *scheduler._milestones][place]
            return self._rates(scheduler._schedulers[place], step - begun, rates, groups)

        replaced = {"last_epoch": step, "_step_count": step + 1, "_get_lr_called_within_step": True}
        if own_step is lr_scheduler.CosineAnnealingWarmRestarts.step:
            replaced |= _period(step, scheduler.T_0, scheduler.T_mult)
        elif own_step is not lr_scheduler.LRScheduler.step:
            raise UnportableError("it has its own `step`")
        if own_get_lr is lr_scheduler.MultiplicativeLR.get_lr:
            factors = (_product(self._formula(each), step) for each in scheduler.lr_lambdas)
            return [rate * factor for rate, factor in zip(rates, factors, strict=True)]
        if own_get_lr in CLOSED_FORMS:
            stock = next(base for base in kind.__mro__ if "get_lr" in vars(base))
            view = Rebound(scheduler, **replaced, base_lrs=rates)
            return rebound(vars(stock)["_get_closed_form_lr"])(view)
        for function in getattr(scheduler, "lr_lambdas", ()):
            self._refuse_other_clock(function)
        for name in LISTS:
            if hasattr(scheduler, name):
                replaced[name] = self._each(name[:-1], getattr(scheduler, name), step.path)
        optimizer = types.SimpleNamespace(
            param_groups=groups, defaults=scheduler.optimizer.defaults
        )
        return list(Rebound(scheduler, **replaced, optimizer=optimizer).get_lr())

    def _formula(self, function: Any) -> Number:
        if id(function) not in self.lambdas:
            [self.lambdas[id(function)]] = traced(lambda step: [rebound(function)(step)])
        return self.lambdas[id(function)]

    def _refuse_other_clock(self, function: Any) -> None:
        code = getattr(function, "__code__", None)
        reads_more = code is None or code.co_names or code.co_freevars
        if reads_more and not isinstance(self._formula(function), StepFormula):
            raise UnportableError("its function ignores the step, and reads values that may change")


def _period(step: Any, first: int, growth: int) -> dict[str, Any]:
    """Of warm restarts: how long this one is, and how far the step is into it."""
    if growth == 1:
        return {"T_i": first, "T_cur": step % first}
    # Half a step keeps rounding from moving a restart.
    passed = computed("log", (step + 0.5) * (growth - 1) / first + 1) / math.log(growth)
    length = first * growth ** math.floor(passed)
    return {"T_i": length, "T_cur": step - (length - first) / (growth - 1)}


def _product(factor: Number, step: Symbol) -> Any:
    """factor(1) * ... * factor(step)"""
    if not isinstance(factor, StepFormula):
        return factor**step
    total = StepFormula("sum", (step.formula,), term=_log(factor))
    return computed("exp", Symbol(total, step.path))


def _log(factor: Number) -> Number:
    """Of each constant by itself, since float32 would lose most of how far it is from one."""
    match factor:
        case StepFormula("where", (condition, a, b)):
            return apply("where", condition, _log(a), _log(b))
    return -math.inf if factor == 0 else apply("log", factor)
