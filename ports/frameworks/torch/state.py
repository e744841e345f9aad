"""All that a training step in PyTorch can change of live objects, and putting it back."""

import copy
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
        yield


@contextmanager
def restoring_scheduler(scheduler: Any) -> Iterator[None]:
    """Those that it is made of too. None is allowed."""
    with ExitStack() as stack:
        if scheduler:
            stack.enter_context(_entries_kept(vars(scheduler)))
        for inner in getattr(scheduler, "_schedulers", ()):
            stack.enter_context(restoring_scheduler(inner))
        yield
