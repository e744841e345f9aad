"""All that a training step in PyTorch can change of live objects, and putting it back."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def _entries_kept(entries: dict[Any, Any]) -> Iterator[None]:
    before = dict(entries)
    try:
        yield
    finally:
        for key in entries.keys() - before.keys():
            del entries[key]
        entries.update(before)


@contextmanager
def restoring_model(model: nn.Module) -> Iterator[None]:
    """Its tensors, gradients and attributes end as they began."""
    values = [(t, t.detach().clone()) for t in (*model.parameters(), *model.buffers())]
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(_entries_kept(vars(module)))
            stack.enter_context(_entries_kept(module._buffers))
        try:
            yield
        finally:
            for tensor, value in values:
                tensor.data.copy_(value)
            for parameter, gradient in gradients:
                parameter.grad = gradient


@contextmanager
def restoring_optimizer(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Meanwhile it works on copies of its settings and its state."""
    with ExitStack() as stack:
        stack.enter_context(_entries_kept(vars(optimizer)))
        stack.enter_context(_entries_kept(optimizer.state))
        optimizer.state.update({p: copy.deepcopy(state) for p, state in optimizer.state.items()})
        for group in optimizer.param_groups:
            stack.enter_context(_entries_kept(group))
            group |= {key: copy.deepcopy(item) for key, item in group.items() if key != "params"}
        for hook in step_hooks(optimizer):
            _keep_counts(hook, stack)
        yield


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Any]:
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return [*before.values(), *after.values()]


def _keep_counts(hook: object, stack: ExitStack) -> None:
    """A hook may count steps in its attributes or its closure."""
    stack.enter_context(_entries_kept(getattr(getattr(hook, "__self__", hook), "__dict__", {})))
    for cell in hook.__closure__ or () if inspect.isfunction(hook) else ():
        held = cell.cell_contents
        stack.callback(setattr, cell, "cell_contents", held)
        if isinstance(held, dict):
            stack.enter_context(_entries_kept(held))
        elif isinstance(held, list):
            stack.callback(held.__setitem__, slice(None), list(held))


@contextmanager
def restoring_scheduler(scheduler: Any) -> Iterator[None]:
    """Those that it is made of too. None is allowed."""
    with ExitStack() as stack:
        if scheduler:
            stack.enter_context(_entries_kept(vars(scheduler)))
        for inner in getattr(scheduler, "_schedulers", ()):
            stack.enter_context(restoring_scheduler(inner))
        yield
