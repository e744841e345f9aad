"""For the comparer: the user's `step(model, optimizer, inputs, targets)`."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ports.errors import PortsError
from ports.frameworks.learner import Trial
from ports.frameworks.torch.training import given
from ports.frameworks.torch.training.setup import Training
from ports.frameworks.torch.training.steps import Tensors
from ports.frameworks.torch.training.trial_step import Outcome, trial_step

Pack = Callable[[Tensors, Tensors], tuple[Any, Any]]  # nests inputs and targets


class WholeStep:
    def __init__(self, training: Training, step: Any, pack: Pack) -> None:
        self.training, self.step, self.pack = training, given.found(step), pack
        self.trial, self.outcome = Trial(), Outcome()
        self.focus: Collection[str] = training.optimizers  # those whose gradients count
        self.sample_weight: Tensors = []
        # Each parameter's gradient and `requires_grad`, as the last step left them for the next.
        self.left: list[tuple[torch.Tensor | None, bool]] = []
        self.modes: list[bool] = []  # each module's `training`, likewise

    def reached(self) -> dict[str, set[str]]:
        """For each optimizer, the names of the parameters that it updated in the last step."""
        names, received = self.training.names, self.outcome.received
        optimizers = self.training.optimizers.items()
        return {key: {names[id(p)] for p in received.get(each, ())} for key, each in optimizers}

    def scheduler_turns(self) -> Iterator[tuple[str, list[bool]]]:
        """Each scheduler's name, and whether each step of it or its optimizer was its own."""
        training = self.training
        for name, schedulers in training.schedulers.items():
            for each in (each for each in schedulers if each in training.stepped):
                both = (x for x in self.outcome.stepped if x in (each, training.optimizers[name]))
                yield type(each).__name__, [x is each for x in both]

    def backward(self, inputs: Tensors, targets: Tensors) -> torch.Tensor:
        """As a `Learner` takes it. The gradients decide, so the loss is not asked for."""
        training, model = self.training, self.training.model
        batch = *self.pack(inputs, targets), *self.sample_weight
        step = functools.partial(self.step, model, training.as_given, *batch)
        optimizers = training.optimizers.values()
        schedulers = itertools.chain(*training.schedulers.values())
        with self._as_in_a_loop(), self._guarded():
            self.outcome = trial_step(step, model, optimizers, self.trial, schedulers)
        self.outcome.leave_gradients(model, [training.optimizers[name] for name in self.focus])
        return torch.zeros(())

    def _as_in_a_loop(self) -> ExitStack:
        """A step that does not clear its gradients then finds those of the last, and so on."""
        parameters = list(self.training.model.parameters())
        trained = [p.requires_grad for p in parameters]
        for p, (gradient, requires_grad) in zip(parameters, self.left, strict=False):
            p.grad, p.requires_grad = gradient, requires_grad
        modules = list(self.training.model.modules())
        for module, mode in zip(modules, self.modes, strict=False):
            module.training = mode

        def leave(failure: type | None, *_: object) -> None:
            self.left = [] if failure else [(p.grad, p.requires_grad) for p in parameters]
            self.modes = [] if failure else [module.training for module in modules]
            for p, requires_grad in zip(parameters, trained, strict=True):
                p.requires_grad = requires_grad

        stack = ExitStack()
        stack.push(leave)
        return stack

    def _guarded(self) -> ExitStack:
        """Only the optimizers and schedulers that were given may update or set a rate."""
        training, stack = self.training, ExitStack()
        rates = [float(group["lr"]) for group in training.param_groups]

        def refuse_optimizer(*_: object) -> None:
            raise PortsError("The step uses an optimizer that was not given. Pass all, in a dict.")

        def refuse_new_rates() -> None:
            if rates != [float(group["lr"]) for group in training.param_groups]:
                raise PortsError("The step sets a learning rate. Pass its `scheduler`.")

        stack.callback(refuse_new_rates)
        stack.enter_context(register_optimizer_step_pre_hook(refuse_optimizer))
        return stack
