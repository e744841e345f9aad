"""Which of the hooks around a LightningModule's step may change its training."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

from ports.frameworks.torch.training.quiet import is_metric

PACKAGES = ("lightning.", "pytorch_lightning.")
# Those that run in `fit`, and may change a batch, a gradient, a weight or a rate.
HOOKS = """
    backward configure_callbacks configure_gradient_clipping configure_model lr_scheduler_step
    on_after_backward on_after_batch_transfer on_before_backward on_before_batch_transfer
    on_before_optimizer_step on_before_zero_grad on_fit_start on_train_batch_end
    on_train_batch_start on_train_epoch_end on_train_epoch_start on_train_start optimizer_step
    optimizer_zero_grad transfer_batch_to_device
"""
# These stand for Lightning's own code, so even one that only logs changes the update.
REPLACING = ("backward", "configure_gradient", "lr_scheduler", "optimizer_", "transfer", "batch_tr")
# All that a hook names which only logs, besides the module's metrics and lists.
LOGGING = """
    add_scalar append cat clear compute cpu current_epoch detach experiment float global_step
    grad_norm item len log log_dict logger mean np print reset round stack sum time torch
"""
BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
# Validation may compute anything. It acts on the training only through these, or an attribute.
ACTING = """
    copy_ freeze load_state_dict lr_schedulers mul_ param_groups requires_grad requires_grad_ step
    unfreeze
"""
# Lightning's own callbacks that only watch, by a word in their names.
WATCHING = ("Checkpoint", "EarlyStopping", "Monitor", "ProgressBar", "Summary", "Timer")


def is_lightnings(item: Any) -> bool:
    return (getattr(item, "__module__", None) or "").startswith(PACKAGES)


def overrides(model: Any, name: str) -> bool:
    return hasattr(model, name) and not is_lightnings(getattr(model, name))


def acting_hook(model: Any) -> str:
    """The first that may change a batch, a gradient, a weight or a rate, as its owner's."""
    for name in HOOKS.split():
        if overrides(model, name) and not _only_logs(model, name):
            return f"its {name}"
    methods = {
        name: method.__code__
        for name, method in inspect.getmembers(type(model), inspect.isfunction)
        if not (is_lightnings(method) or method.__module__.startswith("torch."))
    }
    for name in methods:
        if "validation" in name and _validation_acts(name, methods):
            return f"its {name}"
    data = model._trainer.datamodule if model._trainer else None
    return next((f"its data module's {name}" for name in BATCH_HOOKS if overrides(data, name)), "")


def acting_callbacks(trainer: Any) -> list[str]:
    kinds = [type(callback) for callback in trainer.callbacks]
    return [
        kind.__name__
        for kind in kinds
        if not (is_lightnings(kind) and any(word in kind.__name__ for word in WATCHING))
    ]


def _validation_acts(hook: str, methods: dict[str, CodeType]) -> bool:
    steps = _with_helpers([hook], methods)
    roots: list[str] = [name for name in ("training_step", "forward") if name in methods]
    read = _names(_with_helpers(roots, methods))
    named = _names(steps)
    stored = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return bool(stored & read or (named - methods.keys()).intersection(ACTING.split()))


def _names(steps: list[dis.Instruction]) -> set[str]:
    return {step.argval for step in steps if step.opcode in dis.hasname}


def _with_helpers(names: list[str], methods: dict[str, CodeType]) -> list[dis.Instruction]:
    """The instructions of these methods, and of the module's others that they name."""
    pending, found = list(names), list[dis.Instruction]()
    for name in pending:
        own = [*_instructions(methods[name])]
        pending += sorted((_names(own) & methods.keys()) - {*pending})
        found += own
    return found


def _only_logs(model: nn.Module, hook: str) -> bool:
    method = getattr(model, hook)
    if any(part in hook for part in REPLACING) or not inspect.ismethod(method):
        return False
    held = {**vars(model), **model._modules}
    allowed = {name for name, item in held.items() if is_metric(item) or type(item) is list}
    allowed.update(LOGGING.split())
    return all(_is_harmless(step, allowed) for step in _instructions(method.__code__))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_harmless(step: dis.Instruction, allowed: set[str]) -> bool:
    if step.opcode in dis.hasname:
        return step.argval in allowed
    is_in_place = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
    skips_the_epoch = step.argval == -1 and "CONST" in step.opname
    return not (is_in_place or skips_the_epoch or step.opname in ("STORE_SUBSCR", "STORE_SLICE"))
