"""A PyTorch training setup as the user gives it, ready to take steps."""

import copy
import inspect
import itertools
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ports.errors import ModelError, PortsError, explained, users_code
from ports.frameworks.structures import as_one, mapped
from ports.frameworks.torch import state
from ports.frameworks.torch.calls import tensors_in
from ports.frameworks.torch.training import given, losses
from ports.frameworks.torch.training import optimizer as optimizers
from ports.frameworks.torch.training.clipping import clipping_of
from ports.frameworks.torch.training.learner import Learner
from ports.frameworks.torch.training.schedulers import into_epoch, stepping
from ports.frameworks.torch.training.steps import Step, Tensors
from ports.graph.core import Weight
from ports.graph.groups import HELD_RATE, Group
from ports.graph.optimizers import Optimizer
from ports.graph.training import Parts, Setup, SetupPart, UnportableError

MAX_HOOKED_STEPS = 300_000
STALE_GRADIENTS = (
    "Clipping counts the gradients of parameters that no optimizer holds. In the port those begin "
    "at zero in each step, as after `model.zero_grad()`; `optimizer.zero_grad()` lets them pile up."
)


def _loss(part: Any) -> Any:
    loss = given.found(part)
    with explained("The loss cannot be made"):
        is_factory = inspect.isfunction(loss) and not inspect.signature(loss).parameters
        return loss() if is_factory or inspect.isclass(loss) else loss


@dataclass
class Plan:
    """What the optimizer will be set to in each of its next steps."""

    rates: np.ndarray  # for each step and group
    settings: np.ndarray  # the sum of its momenta and decays, which moves if one of those does


def _other_settings(groups: list[dict[str, Any]]) -> float:
    return sum(
        float(group.get("momentum", 0) + group.get("weight_decay", 0) + sum(group.get("betas", ())))
        for group in groups
    )


@contextmanager
def training(
    model: nn.Module, call: Callable[..., Any], parts: Parts, trust: bool
) -> Iterator["Training"]:
    """The model, and live optimizers and schedulers, end as they began."""
    made, as_given = given.make_optimizers(parts.optimizer, model)
    if kinds := {p.dtype for p in model.parameters() if p.is_floating_point()} - {torch.float32}:
        raise UnportableError(f"it trains in {kinds.pop()}, and only float32 is supported")
    with state.restoring_model(model), _restoring(state.restoring_optimizer, made.values()):
        # Making a scheduler changes the optimizer's rates.
        schedulers = given.make_schedulers(parts.scheduler, made, as_given)
        with _restoring(state.restoring_scheduler, itertools.chain(*schedulers.values())):
            yield Training(model, call, made, as_given, schedulers, parts, trust)


def _restoring(
    restoring: Callable[[Any], AbstractContextManager[None]], items: Iterable[Any]
) -> ExitStack:
    stack = ExitStack()
    for item in items:
        stack.enter_context(restoring(item))
    return stack


class Training:
    def __init__(
        self,
        model: nn.Module,
        call: Callable[..., Any],
        made: given.Optimizers,
        as_given: Any,
        schedulers: given.Schedulers,
        parts: Parts,
        trust: bool,
    ) -> None:
        self.model, self.call, self.optimizers, self.schedulers = model, call, made, schedulers
        self.every = parts.steps_per_epoch  # of the optimizer, for each of the scheduler
        self.parts, self.as_given = parts, as_given  # the latter is one optimizer, a list or a dict
        self.names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.parameters = [p for group in self.param_groups for p in group["params"]]
        if not all(id(parameter) in self.names for parameter in self.parameters):
            raise PortsError("The optimizer has parameters that are not this model's.")
        if parts.optimizer_state:
            given.load_state(Path(parts.optimizer_state), trust, made, schedulers, self.every)
        self.loss, self.clip = _loss(parts.loss), given.found(parts.clip)
        self.own_step: Step | None = None  # a LightningModule's, in place of the loss
        self.sample_weight: np.ndarray | None = None  # of the batch, for the loss
        self.taken = self._into_epoch()  # our own count, since SGD keeps none
        self.records: list[Group] = []  # once they are entered in a setup
        self.learner = Learner(model, self._backward, self._update)

    def narrowed(self, optimizers: Collection[str], names: set[str]) -> "Training":
        """The setup of these optimizers, as far as it concerns the parameters of these names."""
        own = copy.copy(self)
        own.optimizers = {name: self.optimizers[name] for name in optimizers}
        own.schedulers = {name: self.schedulers[name] for name in optimizers}
        own.parameters = [p for p in self.parameters if self.names[id(p)] in names]
        own.taken = own._into_epoch()
        own.learner = Learner(self.model, self.learner.backward, own._update)
        return own

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for each in self.optimizers.values() for group in each.param_groups]

    @property
    def stepped(self) -> list[Any]:
        """The schedulers that step with the optimizers. A ReduceLROnPlateau waits for a metric."""
        every = itertools.chain(*self.schedulers.values())
        return [scheduler for scheduler in every if not stepping.is_plateau(scheduler)]

    @property
    def scheduler(self) -> Any:
        """The first of those, or None."""
        return next(iter(self.stepped), None)

    @property
    def step(self) -> int:
        if (count := given.steps_taken(self.optimizers)) is not None:
            return count
        return stepping.position_of(self.scheduler) * self.every if self.scheduler else 0

    def _into_epoch(self) -> int:
        return into_epoch(self.scheduler, self.step, self.every) if self.scheduler else 0

    @property
    def hooked(self) -> bool:
        """Whether code of the user's runs around each update, and may set rates or decay."""
        return any(map(state.step_hooks, self.optimizers.values()))

    @property
    def is_stock(self) -> bool:
        kinds = map(type, self.optimizers.values())
        return all(map(optimizers.is_stock, kinds)) and not self.hooked

    @property
    def may_average(self) -> bool:
        """Whether code of the user's sees the weights after an update, as an average must."""
        return any(
            each._optimizer_step_post_hooks or not optimizers.is_stock(type(each).step)
            for each in self.optimizers.values()
        )

    @property
    def has_momentum(self) -> bool:
        """SGD counts no steps, but this shows that it has taken some."""
        states = (slots for each in self.optimizers.values() for slots in each.state.values())
        return any("momentum_buffer" in slots for slots in states)

    def _backward(self, inputs: Tensors, targets: Tensors) -> torch.Tensor:
        if self.own_step:
            total = self.own_step.on_model(self.model, inputs, as_one(targets))
        else:
            total = self._loss_of(self.call(self.model, inputs), inputs, targets)
        total.backward()
        return total

    def _loss_of(self, outputs: Any, inputs: Tensors, targets: Tensors) -> torch.Tensor:
        """A batch without targets has its inputs in their place."""
        if self.own_step:
            return self.own_step.on_outputs(self.model, inputs, outputs, as_one(targets))
        weights = [] if self.sample_weight is None else [torch.tensor(self.sample_weight)]
        given = losses.shaped_as(outputs, targets) if targets else as_one(inputs)
        return self.loss(outputs, given, *weights)

    def _update(self) -> None:
        if self.clip:
            self.clip(self.model)
        # Where the schedule is left to the user, the rest is checked at a steady rate.
        held = [record for record in self.records if record.lacks_schedule]
        for record in held:
            for place in record.places:
                group = self.optimizers[record.owner].param_groups[place]
                group["lr"] = HELD_RATE * record.share
        self._step_optimizers()
        self.taken += 1
        if self.taken % self.every == 0 and not self.parts.by_epochs:
            self._step_schedulers(but={record.owner for record in held})

    def _step_optimizers(self) -> None:
        for optimizer in self.optimizers.values():
            optimizer.step()

    def _step_schedulers(self, but: Collection[str] = ()) -> None:
        for name, schedulers in self.schedulers.items():
            for scheduler in () if name in but else schedulers:
                if not stepping.is_plateau(scheduler):
                    scheduler.step()

    def penalty(
        self, inputs: list[np.ndarray], targets: list[np.ndarray]
    ) -> dict[str, np.ndarray] | None:
        """The gradients that reach weights from the loss, other than through the outputs.

        None where a step of the user's own does not go through the outputs, once.
        """

        def backward(inputs: Tensors, targets: Tensors) -> torch.Tensor:
            outputs = mapped(losses.detached, self.call(self.model, inputs))
            total = self._loss_of(outputs, inputs, targets)
            total.backward()
            if self.own_step and all(y.grad is None for y in tensors_in(outputs)):
                raise ModelError("it does not call the model")
            return total

        learner = Learner(self.model, backward, self._update)
        with suppress(ModelError) if self.own_step else nullcontext():
            found = learner.gradients(inputs, targets).gradients
            return {name: array for name, array in found.items() if name not in learner.unreached}
        return None

    def coupled_decays(self) -> dict[str, float]:
        """For each parameter, the share of it that the optimizer adds to its gradient."""
        return {
            name: group["weight_decay"]
            for group, names in zip(self.param_groups, self.groups(), strict=True)
            if group.get("weight_decay") and not group.get("decoupled_weight_decay")
            for name in names
        }

    def groups(self) -> list[set[str]]:
        """The names of the parameters that train, in each group."""
        trained = {id(p) for p in self.parameters if p.requires_grad}
        return [
            {self.names[id(p)] for p in group["params"] if id(p) in trained}
            for group in self.param_groups
        ]

    def restoring(self) -> AbstractContextManager[object]:
        stack = ExitStack()
        stack.callback(setattr, self, "taken", self.taken)
        stack.enter_context(state.restoring_model(self.model))
        stack.enter_context(_restoring(state.restoring_optimizer, self.optimizers.values()))
        stack.enter_context(_restoring(state.restoring_scheduler, self.stepped))
        return stack

    def plan(self, steps: int) -> Plan:
        """For this many steps, or until the scheduler ends."""
        groups, begun = self.param_groups, self.taken % self.every
        epochs = [[float(group["lr"]) for group in groups]]
        if not self.scheduler:
            rates = self._rates_in_steps(steps) if self.hooked else np.repeat(epochs, steps, axis=0)
            return Plan(rates, np.zeros(len(rates)))
        settings = [_other_settings(groups)]
        # OneCycleLR raises at its end.
        with (
            self.restoring(),
            warnings.catch_warnings(action="ignore"),
            suppress(ModelError),
            users_code(),
        ):
            while len(epochs) * self.every < begun + steps:
                self._step_schedulers()
                epochs.append([float(group["lr"]) for group in groups])
                settings.append(_other_settings(groups))
        wanted = slice(begun, begun + steps)
        return Plan(
            np.repeat(epochs, self.every, axis=0)[wanted], np.repeat(settings, self.every)[wanted]
        )

    def _rates_in_steps(self, steps: int) -> np.ndarray:
        """A hook may set them, so the steps are taken, on the smallest parameter alone."""
        found: list[list[float]] = []

        def note_rates(*_: object) -> None:
            found.append([float(group["lr"]) for group in self.param_groups])

        *_, last = self.optimizers.values()
        with self.restoring(), last.register_step_pre_hook(note_rates):
            self.model.zero_grad()
            smallest = min(self.parameters, key=torch.numel)
            smallest.grad = torch.zeros_like(smallest)
            rates = []
            with suppress(ModelError), users_code():  # a hook may need every gradient
                for _ in range(min(steps, MAX_HOOKED_STEPS)):
                    self._step_optimizers()
                    rates.append(found[-1])  # a subclass's step calls the hooks again
        return np.reshape(rates, (len(rates), len(self.param_groups)))

    def move_on(self, steps: int) -> None:
        """Advance the schedule alone. For a hook's, that takes steps with no gradients."""
        epochs = (self.taken % self.every + steps) // self.every
        self.taken += steps
        self.model.zero_grad()
        with warnings.catch_warnings(action="ignore"), users_code():
            if self.scheduler:
                for _ in range(epochs):
                    self._step_schedulers()
            else:
                for _ in range(steps):
                    self._step_optimizers()

    def reset(self) -> None:
        for optimizer in self.optimizers.values():
            optimizer.state.clear()
        self.taken = 0

    def _read_groups(self, weights: list[Weight], lenient: bool) -> dict[str, list[Group]]:
        """For each optimizer. A schedule has only its name so far."""
        if len({*map(id, self.parameters)}) < len(self.parameters):
            raise UnportableError("several of its optimizers update one parameter")
        found = {}
        for name, optimizer in self.optimizers.items():
            found[name] = optimizers.read_groups(optimizer, self.names, weights, lenient)
        with self.restoring():
            clipping, clips_all = clipping_of(self.learner, self.parameters)
        for name, records in found.items():
            for record in records:
                record.owner, record.step = name, self.step
                record.clipping, record.clips_all = clipping, clips_all
                record.caveat = STALE_GRADIENTS if clips_all else ""
            if self.schedulers[name]:
                optimizers.name_schedulers(records, self.schedulers[name], self.every)
        return found

    def describe(self, weights: list[Weight], lenient: bool = True) -> Optimizer:
        """One record for the whole model, which is enough to name a cause of a difference."""
        groups = self._read_groups(weights, lenient).values()
        records = optimizers.merged([record for each in groups for record in each])
        if len(records) != 1:
            raise UnportableError("its parameter groups differ, and Keras has one")
        if left := next((w for w in weights if w.trainable and w not in records[0].weights), None):
            raise UnportableError(f"the optimizer leaves out {left.locations[0].name}")
        return records[0]

    def enter_optimizers(self, setup: Setup, weights: list[Weight]) -> None:
        """A record for each group that differs from the others, or why there is none."""
        with setup.trying(SetupPart.OPTIMIZER):
            if not self.optimizers:
                raise UnportableError("none was given")
            if self.hooked:
                raise UnportableError("its optimizer has a hook, which may act in any later step")
            for name, records in self._read_groups(weights, lenient=False).items():
                if schedulers := self.schedulers[name]:
                    with setup.trying(SetupPart.SCHEDULE):
                        optimizer = self.optimizers[name]
                        optimizers.add_schedulers(records, optimizer, schedulers, self.parts)
                for place, record in enumerate(optimizers.merged(records)):
                    setup.optimizers[f"{name}/{place}" if place else name] = record
                    self.records.append(record)
            if not self.records:
                raise UnportableError("the optimizer holds no parameter that trains")
        if self.scheduler and self.step % self.every:
            setup.assumed.append(
                f"where in an epoch the run stands: after {self.step:,} updates, the port takes "
                f"that to be {self._into_epoch():,} steps into one"
            )
        if SetupPart.OPTIMIZER in setup.missing and any(self.schedulers.values()):
            setup.missing[SetupPart.OPTIMIZER] += ", so its scheduler is left out too"
