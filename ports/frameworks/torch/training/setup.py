"""A PyTorch training setup as the user gives it, ready to take steps."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from ports.errors import ModelError, PortsError, explained, users_code
from ports.frameworks import user_code
from ports.frameworks.structures import mapped
from ports.frameworks.torch import load, state
from ports.frameworks.torch.training import losses
from ports.frameworks.torch.training import optimizer as optimizers
from ports.frameworks.torch.training.learner import Learner, as_array
from ports.graph.core import Weight
from ports.graph.optimizers import Clipping, ClippingKind, Optimizer
from ports.graph.training import Parts, UnportableError, rounded

MAX_HOOKED_STEPS = 300_000


def _found(given: Any) -> Any:
    """The object itself, where it is given as FILE.py:name."""
    return user_code.look_up(given)[1] if isinstance(given, str) else given


def _made(given: Any, expected: type, argument: object, what: str) -> Any:
    """An object of the expected class, given as it is or as a function of `argument`."""
    with explained(f"The {what} cannot be made"):
        found = _found(given)
        if found is None or isinstance(found, expected):
            return found
        made = found(argument)
    if not isinstance(made, expected):
        raise PortsError(f"Expected a PyTorch {what}, and got a {type(made).__name__}.")
    return made


def _loss(given: Any) -> losses.Loss:
    loss = _found(given)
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


class WithoutPaddingRows(torch.overrides.TorchFunctionMode):
    """The row of an embedding's `padding_idx` gets a gradient, as it does in Keras."""

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is F.embedding:
            kwargs["padding_idx"] = None
        return func(*args, **kwargs)


@contextmanager
def training(
    model: nn.Module, call: Callable[..., Any], parts: Parts, trust: bool
) -> Iterator["Training"]:
    """The model, and a live optimizer and scheduler, end as they began."""
    optimizer = _made(parts.optimizer, torch.optim.Optimizer, model, "optimizer")
    if kinds := {p.dtype for p in model.parameters() if p.is_floating_point()} - {torch.float32}:
        raise UnportableError(f"it trains in {kinds.pop()}, and only float32 is supported")
    with state.restoring_model(model), state.restoring_optimizer(optimizer):
        # Making a scheduler changes the optimizer's rates.
        scheduler = _made(parts.scheduler, LRScheduler, optimizer, "scheduler")
        with state.restoring_scheduler(scheduler):
            yield Training(model, call, optimizer, scheduler, parts, trust)


class Training:
    def __init__(
        self,
        model: nn.Module,
        call: Callable[..., Any],
        optimizer: torch.optim.Optimizer,
        scheduler: LRScheduler | None,
        parts: Parts,
        trust: bool,
    ) -> None:
        self.model, self.call, self.optimizer, self.scheduler = model, call, optimizer, scheduler
        self.every = parts.steps_per_epoch  # of the optimizer, for each of the scheduler
        self.trains_padding_rows = False
        self.names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if not all(id(parameter) in self.names for parameter in self.parameters):
            raise PortsError("The optimizer has parameters that are not this model's.")
        if parts.optimizer_state:
            self._load(Path(parts.optimizer_state), trust)
        self.loss, self.clip = _loss(parts.loss), _found(parts.clip)
        self.taken = self.step  # our own count, since SGD keeps none
        self.learner = Learner(model, self._backward, self._update)

    @property
    def step(self) -> int:
        counts = [int(slots["step"]) for slots in self.optimizer.state.values() if "step" in slots]
        if counts:
            return max(counts)
        return self.scheduler.last_epoch * self.every if self.scheduler else 0

    @property
    def hooked(self) -> bool:
        """Whether code of the user's runs around each update, and may set rates or decay."""
        return bool(state.step_hooks(self.optimizer))

    @property
    def is_stock(self) -> bool:
        return optimizers.is_stock(type(self.optimizer)) and not self.hooked

    @property
    def may_average(self) -> bool:
        """Whether code of the user's sees the weights after an update, as an average must."""
        is_stock_step = optimizers.is_stock(type(self.optimizer).step)
        return bool(self.optimizer._optimizer_step_post_hooks) or not is_stock_step

    @property
    def has_momentum(self) -> bool:
        """SGD counts no steps, but this shows that it has taken some."""
        return any("momentum_buffer" in slots for slots in self.optimizer.state.values())

    def _backward(
        self, inputs: list[torch.Tensor], targets: list[torch.Tensor], detach: bool = False
    ) -> torch.Tensor:
        with WithoutPaddingRows() if self.trains_padding_rows else nullcontext():
            outputs = self.call(self.model, inputs)
        if detach:
            outputs = mapped(losses.detached, outputs)
        total = self.loss(outputs, losses.shaped_as(outputs, targets))
        total.backward()
        return total

    def _update(self) -> None:
        if self.clip:
            self.clip(self.model)
        self.optimizer.step()
        self.taken += 1
        if self.scheduler and self.taken % self.every == 0:
            self.scheduler.step()

    def penalty(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> dict[str, np.ndarray]:
        """The gradients that reach weights from the loss, other than through the outputs."""
        learner = Learner(self.model, functools.partial(self._backward, detach=True), self._update)
        found = learner.gradients(inputs, targets).gradients
        return {name: array for name, array in found.items() if name not in learner.unreached}

    def coupled_decays(self) -> dict[str, float]:
        """For each parameter, the share of it that the optimizer adds to its gradient."""
        return {
            self.names[id(parameter)]: group["weight_decay"]
            for group in self.optimizer.param_groups
            if group.get("weight_decay") and not group.get("decoupled_weight_decay")
            for parameter in group["params"]
        }

    def groups(self) -> list[set[str]]:
        """The names of the parameters that train, in each group."""
        return [
            {self.names[id(p)] for p in group["params"] if p.requires_grad}
            for group in self.optimizer.param_groups
        ]

    def restoring(self) -> AbstractContextManager[object]:
        stack = ExitStack()
        stack.callback(setattr, self, "taken", self.taken)
        stack.enter_context(state.restoring_model(self.model))
        stack.enter_context(state.restoring_optimizer(self.optimizer))
        stack.enter_context(state.restoring_scheduler(self.scheduler))
        return stack

    def plan(self, steps: int) -> Plan:
        """For this many steps, or until the scheduler ends."""
        groups, begun = self.optimizer.param_groups, self.taken % self.every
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
                self.scheduler.step()
                epochs.append([float(group["lr"]) for group in groups])
                settings.append(_other_settings(groups))
        wanted = slice(begun, begun + steps)
        return Plan(
            np.repeat(epochs, self.every, axis=0)[wanted], np.repeat(settings, self.every)[wanted]
        )

    def _rates_in_steps(self, steps: int) -> np.ndarray:
        """A hook may set them, so the steps are taken, on the smallest parameter alone."""
        found: list[list[float]] = []

        def note_rates(optimizer: torch.optim.Optimizer, *_: object) -> None:
            found.append([float(group["lr"]) for group in optimizer.param_groups])

        with self.restoring(), self.optimizer.register_step_pre_hook(note_rates):
            self.model.zero_grad()
            smallest = min(self.parameters, key=torch.numel)
            smallest.grad = torch.zeros_like(smallest)
            rates = []
            with suppress(ModelError), users_code():  # a hook may need every gradient
                for _ in range(min(steps, MAX_HOOKED_STEPS)):
                    self.optimizer.step()
                    rates.append(found[-1])  # a subclass's step calls the hooks again
        return np.reshape(rates, (len(rates), len(self.optimizer.param_groups)))

    def move_on(self, steps: int) -> None:
        """Advance the schedule alone. For a hook's, that takes steps with no gradients."""
        epochs = (self.taken % self.every + steps) // self.every
        self.taken += steps
        self.model.zero_grad()
        with warnings.catch_warnings(action="ignore"), users_code():
            if self.scheduler:
                for _ in range(epochs):
                    self.scheduler.step()
            else:
                for _ in range(steps):
                    self.optimizer.step()

    def reset(self) -> None:
        self.optimizer.state.clear()
        self.taken = 0

    def _load(self, path: Path, trust: bool) -> None:
        content = load.read(path, trust)
        items = [content, *content.values()] if isinstance(content, dict) else []
        states = [item for item in items if isinstance(item, dict)]
        saved = [item for item in states if "param_groups" in item]
        if len(saved) != 1:
            raise PortsError(f"{path} does not hold exactly one optimizer's state dict.")
        with explained(f"The state in {path} does not fit the optimizer"):
            self.optimizer.load_state_dict(saved[0])
        if self.scheduler:
            position = next((s["last_epoch"] for s in states if "last_epoch" in s), None)
            self.scheduler.last_epoch = self.step // self.every if position is None else position
            if hasattr(self.scheduler, "T_cur"):
                with warnings.catch_warnings(action="ignore"):
                    self.scheduler.step(self.scheduler.last_epoch)

    def clipping(self) -> Clipping | None:
        """How `clip` or a hook clips gradients, seen in what a step does to huge ones."""
        random, huge = np.random.default_rng(0), {}
        for place, parameter in enumerate(self.parameters):
            signs = random.choice(np.array([-1, 0.5, 1], np.float32), parameter.shape)
            huge[self.names[id(parameter)]] = 1e6 * (2 + place) * signs
        with self.restoring():
            self.learner.apply(huge)
            after = [np.abs(as_array(p.grad)) for p in self.parameters if p.grad is not None]
        norms = [float(np.linalg.norm(gradient)) for gradient in after]
        if min(norms, default=np.inf) > 1e5:
            return None
        if all((gradient == after[0].max()).all() for gradient in after):
            return Clipping(ClippingKind.VALUE, rounded(float(after[0].max())))
        if len(norms) > 1 and np.allclose(norms, norms[0], 1e-4):
            return Clipping(ClippingKind.NORM, float(f"{norms[0]:.5g}"))
        return Clipping(ClippingKind.GLOBAL_NORM, float(f"{np.linalg.norm(norms):.5g}"))

    def describe(self, weights: list[Weight], lenient: bool = False) -> Optimizer:
        """A `lenient` record is enough to name a cause, and not to write a port."""
        record = optimizers.describe(self.optimizer, self.names, weights, lenient)
        record.step, record.clipping = self.step, self.clipping()
        if self.scheduler:
            record.schedule = optimizers.schedule(self.scheduler, self.step, self.every, lenient)
        return record
