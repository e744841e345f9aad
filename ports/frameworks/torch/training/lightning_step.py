"""The `training_step` of a LightningModule, run without a trainer."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ports.frameworks.structures import flatten
from ports.frameworks.torch.copies import copy_sharing_parameters
from ports.frameworks.torch.run import Source
from ports.frameworks.torch.training.quiet import Questions, Unknown, quiet
from ports.frameworks.torch.training.steps import Tensors, numbers_held
from ports.graph.training import UnportableError

Layout = Callable[[dict[str, torch.Tensor], Any], Any]  # a batch, of named inputs and targets
TARGET_KEY = re.compile(r"y$|y_|.*(label|target|mask|class|truth)", re.IGNORECASE)
MAX_PATHS = 32


class KeyedBatch(dict[str, Any]):
    """A dict that has each key that is asked for: an input's or a target's, by its name."""

    def __init__(self, inputs: dict[str, torch.Tensor], targets: Any) -> None:
        super().__init__(inputs | (targets if isinstance(targets, dict) else {}))
        self.inputs, self.targets = (
            [*inputs.values()],
            [] if isinstance(targets, dict) else [targets],
        )

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            is_target = self.targets and (TARGET_KEY.match(key) or not self.inputs)
            if not (spare := self.targets if is_target else self.inputs):
                raise KeyError(key)
            self[key] = spare.pop(0)
        item = super().__getitem__(key)
        self.inputs = [x for x in self.inputs if x is not item]
        return item

    def pop(self, key: str, *default: Any) -> Any:
        if not default:
            self[key]
        return super().pop(key, *default)


def _as_one(inputs: dict[str, torch.Tensor]) -> Any:
    return tuple(inputs.values()) if len(inputs) > 1 else next(iter(inputs.values()))


def _spread(targets: Any) -> tuple[Any, ...]:
    return targets if isinstance(targets, tuple) else (targets,)


# The most usual first, each with whether it holds targets.
LAYOUTS: tuple[tuple[Layout, bool], ...] = (
    (lambda inputs, targets: (*inputs.values(), *_spread(targets)), True),
    (lambda inputs, targets: (_as_one(inputs), targets), True),
    (KeyedBatch, True),
    (lambda inputs, targets: (inputs, targets), True),
    (lambda inputs, _: _as_one(inputs), False),
    (lambda inputs, _: (*inputs.values(),), False),
)


def steps_of(source: Source, inputs: Tensors) -> list["LightningStep"]:
    """One for each way to lay out a batch."""
    names, cores = [value.name for value in source.inputs], _cores(source, inputs)
    written = type(source.model).training_step  # type: ignore[attr-defined]
    return [LightningStep(written, names, cores, *layout) for layout in LAYOUTS]


def _cores(source: Source, inputs: Tensors) -> list[str]:
    """The model, and each module to which its `forward` only passes the inputs on."""
    model, calls = copy_sharing_parameters(source.model).train(), []

    def note(name: str, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if _are_same([args, kwargs], inputs):
            calls.append(
                (name, result, [y._version for y in flatten(result) if torch.is_tensor(y)])
            )

    hooked = {n for n, m in model.named_modules() if m._forward_hooks or m._forward_pre_hooks}
    for name, module in model.named_modules():
        module.register_forward_hook(functools.partial(note, name), with_kwargs=True)
    with torch.no_grad(), torch.random.fork_rng(devices=[]), quiet(model, Questions()):
        outputs = source.call(model, inputs)
    versions = [y._version for y in flatten(outputs) if torch.is_tensor(y)]
    found = [name for name, result, then in calls if result is outputs and then == versions]
    return [] if hooked.intersection(found) else found


def _are_same(given: Any, inputs: Tensors) -> bool:
    items = flatten(given)
    is_alike = len(items) == len(inputs) and all(map(lambda a, b: a is b, items, inputs))
    return is_alike and not any(x._version for x in inputs)


@dataclass
class LightningStep:
    written: Callable[..., Any]
    names: list[str]  # of the inputs
    cores: list[str]  # the modules whose call on the inputs is the model's
    layout: Layout
    takes_targets: bool
    questions: Questions = field(default_factory=Questions)

    def on_model(self, model: nn.Module, inputs: Tensors, targets: Any) -> Any:
        batch = self.layout(dict(zip(self.names, inputs, strict=True)), targets)
        takes_index = len(inspect.signature(self.written).parameters) > 2
        with quiet(model, self.questions):
            result = self.written(
                model, batch, *[Unknown("batch_idx", self.questions)] * takes_index
            )
            loss = result["loss"] if isinstance(result, dict) else result
            if isinstance(loss, Unknown):
                raise loss.refusal()
        return loss

    def on_outputs(self, model: nn.Module, inputs: Tensors, outputs: Any, targets: Any) -> Any:
        with self._giving(model, inputs, outputs):
            return self.on_model(model, inputs, targets)

    @contextmanager
    def _giving(self, model: nn.Module, inputs: Tensors, outputs: Any) -> Iterator[None]:
        remaining = [outputs]

        def forward(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(real).bind(*args, **kwargs).arguments
            if not (remaining and _are_same(given, inputs)):
                raise ValueError("it calls the model twice, or on other inputs than the batch's")
            return remaining.pop()

        with ExitStack() as stack:
            for module in map(model.get_submodule, self.cores):
                if "forward" not in vars(module):
                    vars(module)["forward"] = functools.partial(forward, module.forward)
                    stack.callback(vars(module).pop, "forward")
            yield

    def check(self, model: nn.Module, inputs: Tensors, targets: Any) -> None:
        """Each answer to what it asks about the time must lead to the same gradients."""
        pending, first, before = [list[bool]()], None, _state(model)
        for _ in range(MAX_PATHS):
            self.questions = asked = Questions(pending.pop())
            try:
                with torch.random.fork_rng(devices=[]):
                    loss = self.on_model(model, [x.clone() for x in inputs], targets)
            finally:
                self.questions = Questions()
            if _state(model) != before:
                raise UnportableError(
                    "its training_step changes the model from one call to the next"
                )
            pending += asked.other_answers()
            found = _with_gradients(loss, model) if asked.names else []
            first = found if first is None else first
            if len(found) != len(first) or not all(map(torch.equal, found, first)):
                break
            if not pending:
                return
        raise UnportableError(f"its loss depends on {asked.names[-1]}")


def _state(model: nn.Module) -> object:
    return numbers_held(model), [parameter.requires_grad for parameter in model.parameters()]


def _with_gradients(loss: Any, model: nn.Module) -> Tensors:
    if not (torch.is_tensor(loss) and loss.requires_grad):
        return []
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
    return [x.nan_to_num() for x in (loss, *gradients)]
