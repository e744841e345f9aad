"""Keeping the journal of a PyTorch model's call."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ports.errors import our_code
from ports.frameworks.rehearsal import Journal, Step
from ports.frameworks.torch.calls import tensors_in
from ports.frameworks.torch.slots import as_array


@contextmanager
def journalled(model: nn.Module, journal: Journal) -> Iterator[None]:
    keeper = Keeper(model, journal)
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if name and type(module) is not nn.Sequential:
                enter = functools.partial(keeper.enter, name)
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(module.register_forward_hook(keeper.leave))
        with keeper:
            yield
    journal.notice_draws()


class Keeper(torch.overrides.TorchFunctionMode):
    def __init__(self, model: nn.Module, journal: Journal) -> None:
        super().__init__()
        self.journal, self.counts = journal, Counter[tuple[str, str]]()
        self.tensors = {_storage(t): t for t in (*model.parameters(), *model.buffers())}
        # For each open layer, the outermost one around it that was called under `no_grad`.
        self.frozen_by: list[str | None] = [None]
        self.hooked: str | None = None  # the layer just left, if PyTorch now sets up its hooks

    def enter(self, name: str, module: nn.Module, args: tuple[object, ...]) -> None:
        with our_code():
            self.journal.enter(name)
            self.frozen_by.append(None if torch.is_grad_enabled() else self.frozen_by[-1] or name)
            self.hooked = None

    def leave(self, module: nn.Module, args: tuple[object, ...], output: object) -> None:
        with our_code():
            self.hooked = None
            if module._backward_hooks or module._backward_pre_hooks:
                self.hooked = self.journal.layer
                self.journal.steps.append(Step(self.hooked, overrides_gradient=True))
            self.journal.leave()
            self.frozen_by.pop()

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        with our_code():
            given = [tensor for tensor in tensors_in((args, kwargs)) if not tensor.is_inference()]
            # `weight.data` is another tensor, with a version of its own, on the same storage.
            aliases = [(tensor, tensor._version, _storage(tensor)) for tensor in given]
        returned = func(*args, **(kwargs or {}))
        with our_code():
            for tensor, version, storage in aliases:
                is_written = tensor._version != version or _storage(tensor) != storage
                if is_written and storage in self.tensors:
                    self.journal.written.add(id(self.tensors[storage]))
            self._record(func.__name__, given, tensors_in(returned))
        return returned

    def _record(self, name: str, given: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        layer, steps = self.journal.layer, self.journal.steps
        # The forward pass of an `autograd.Function` runs without gradients too.
        untracked = results and not torch.is_grad_enabled() and any(t.requires_grad for t in given)
        if untracked or name == "register_hook":
            steps.append(Step(self.hooked or self.frozen_by[-1] or layer, overrides_gradient=True))
        if any(t.is_leaf and (t._backward_hooks or t._post_accumulate_grad_hooks) for t in given):
            steps.append(Step(layer, overrides_gradient=True))
        for result in results if self.journal.keeps_results else ():
            if result.is_floating_point():
                self.counts[layer, name] += 1
                key = layer, name, self.counts[layer, name]
                steps.append(Step.of(layer, key, as_array(result.to_dense())))


def _storage(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None
