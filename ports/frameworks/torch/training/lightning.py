"""What a LightningModule says of its own training. Lightning itself is never imported."""

import dataclasses
import warnings
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ports.errors import ModelError, users_code
from ports.frameworks.torch.copies import copy_sharing_parameters
from ports.frameworks.torch.training.lightning_hooks import (
    acting_callbacks,
    acting_hook,
    is_lightnings,
    overrides,
)
from ports.frameworks.torch.training.schedulers.stepping import is_plateau
from ports.graph.training import Parts, SetupPart


def brings_setup(model: Any) -> bool:
    return any(map(is_lightnings, type(model).__mro__)) and overrides(model, "training_step")


@dataclass
class Configuration:
    """The user's parts, with the module's own in place of those that were not given."""

    parts: Parts
    missing: dict[SetupPart, str] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # what else its trainer does


def configuration(model: Any, given: Parts) -> Configuration:
    """Any other model has only the user's parts."""
    found = Configuration(given)
    if not brings_setup(model):
        return found
    if not given.loss and (why := _why_steps_differ(model)):
        found.missing[SetupPart.STEP] = why
    trainer = model._trainer
    callbacks = acting_callbacks(trainer) if trainer else []
    found.left_out += (f"the trainer's callback {name}" for name in callbacks)
    if trainer and not str(trainer.precision).startswith("32"):
        found.left_out.append(f"the trainer's precision, {trainer.precision}")
    if "GradientAccumulationScheduler" in callbacks or (
        trainer and trainer.accumulate_grad_batches != 1
    ):
        found.missing[SetupPart.OPTIMIZER] = "its trainer accumulates gradients over batches"
    if trainer and trainer.gradient_clip_val and not given.clip:
        found.parts = dataclasses.replace(given, clip=_clipping(trainer))
    if not given.optimizer:
        try:
            _add_optimizers(found, *_optimizers(model))
        except ModelError as error:
            found.missing[SetupPart.OPTIMIZER] = (
                f"its configure_optimizers fails ({str(error).rstrip('.')}); pass `optimizer=`"
            )
    if found.parts.monitor and overrides(model, "validation_step"):
        found.left_out.append(
            f"the module's validation_step, which gives ReduceLROnPlateau its {found.parts.monitor}"
        )
    return found


def _clipping(trainer: Any) -> Any:
    by_value = trainer.gradient_clip_algorithm == "value"
    clip = nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_

    def clipping(model: nn.Module) -> None:
        groups = (group for each in trainer.optimizers for group in each.param_groups)
        clip([p for group in groups for p in group["params"]], trainer.gradient_clip_val)

    return clipping


def _optimizers(model: Any) -> tuple[list[Any], list[dict[str, Any]]]:
    """With each scheduler's settings. After `fit`, they are the trainer's, with their state."""
    if (trainer := model._trainer) and trainer.optimizers:
        return trainer.optimizers, [vars(each) for each in trainer.lr_scheduler_configs]
    with warnings.catch_warnings(action="ignore"), users_code():
        made = model.configure_optimizers()
    items = [*made] if isinstance(made, list | tuple) else [made] if made else []
    if len(items) == 2 and isinstance(items[0], list):
        schedulers = items[1] if isinstance(items[1], list) else [items[1]]
        return items[0], [*map(_settings, schedulers)]
    dicts = [item if isinstance(item, dict) else {"optimizer": item} for item in items]
    schedulers = [
        {"monitor": each.get("monitor")} | _settings(each["lr_scheduler"])
        for each in dicts
        if each.get("lr_scheduler")
    ]
    return [each["optimizer"] for each in dicts], schedulers


def _settings(scheduler: Any) -> dict[str, Any]:
    return scheduler if isinstance(scheduler, dict) else {"scheduler": scheduler}


def _add_optimizers(found: Configuration, optimizers: list[Any], settings: list[Any]) -> None:
    parts = found.parts
    if not optimizers:
        found.missing[SetupPart.OPTIMIZER] = "its configure_optimizers gives none"
        return
    if len(optimizers) > 1:
        found.missing[SetupPart.OPTIMIZER] = "its training_step steps several optimizers in turn"
        return
    found.parts = dataclasses.replace(parts, optimizer=optimizers[0])
    if settings and not parts.scheduler:
        _add_schedulers(found, settings)


def _add_schedulers(found: Configuration, settings: list[dict[str, Any]]) -> None:
    schedulers, length = [each["scheduler"] for each in settings], found.parts.steps_per_epoch
    times = {(each.get("interval", "epoch"), each.get("frequency", 1)) for each in settings}
    (interval, frequency), *others = times
    has_plateau = any(map(is_plateau, schedulers))
    counts_steps = interval == "epoch" and length > 1 and not has_plateau
    if others or (frequency != 1 and not counts_steps):
        found.missing[SetupPart.OPTIMIZER] = "its schedulers have intervals that have no port"
    elif has_plateau and interval == "step":
        found.missing[SetupPart.OPTIMIZER] = "its ReduceLROnPlateau steps after each batch"
    found.parts = dataclasses.replace(
        found.parts,
        scheduler=schedulers,
        steps_per_epoch=length * frequency if counts_steps else 1,
        by_epochs=interval == "epoch" and not counts_steps,
        monitor=settings[0].get("monitor"),
    )


def _why_steps_differ(model: Any) -> str:
    """From one call of `training_step`, a backward pass and an update."""
    if not model.automatic_optimization:
        return "it optimizes manually"
    if hook := acting_hook(model):
        return f"{hook} may change the update"
    trained = copy_sharing_parameters(model).train()
    for (name, ours), theirs in zip(model.named_modules(), trained.modules(), strict=True):
        has_modes = isinstance(ours, nn.modules.batchnorm._NormBase | nn.modules.dropout._DropoutNd)
        if model.training and has_modes and theirs.training and not ours.training:
            return f"{name} is in eval mode, where Lightning leaves it and Keras would train it"
    return ""
