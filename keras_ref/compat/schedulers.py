"""What PyTorch's schedulers need, besides a formula of the step."""

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops


def running_sum(term: Callable[[Any], Any], t: Any) -> Any:
    """term(1) + ... + term(t), in blocks, since a compiled step needs fixed shapes."""
    size, t = 4096, ops.cast(t, "int32")

    def add_block(done: Any, total: Any) -> tuple[Any, Any]:
        sums = ops.pad(ops.cumsum(term(done + ops.arange(1, size + 1, dtype="int32"))), [(1, 0)])
        return done + size, total + ops.take(sums, ops.clip(t - done, 0, size))

    start = ops.zeros((), "int32"), ops.zeros_like(t, "float32")
    return ops.while_loop(lambda done, _: done < ops.max(t), add_block, start)[1]


def parameter_groups(model: keras.Model) -> list[Any]:
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    return getattr(optimizer, "groups", [optimizer])


class EpochScheduler(keras.callbacks.Callback):
    """Sets each group's rate, by its place, for each epoch. A second `fit` goes on counting."""

    def __init__(self, model: keras.Model, schedules: dict[int, Any], epoch: int = 0) -> None:
        super().__init__()
        self.schedules, self.epoch = schedules, epoch
        self.set_model(model)
        self.set_rates()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.epoch += 1
        self.set_rates()

    def set_rates(self) -> None:
        groups = parameter_groups(self.model)
        for place, schedule in self.schedules.items():
            groups[place].learning_rate = float(schedule(ops.convert_to_tensor(self.epoch)))

    def get_config(self) -> dict[str, Any]:
        return {"epoch": self.epoch}


class TorchPlateau(keras.callbacks.Callback):
    """PyTorch's ReduceLROnPlateau. Keras's waits one epoch less, and has no relative threshold.

    `min_lrs` has the lowest rate of each group that it reduces, by the group's place.
    """

    def __init__(
        self,
        monitor: str,
        min_lrs: dict[int, float],
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        eps: float = 1e-8,
    ) -> None:
        super().__init__()
        self.monitor, self.min_lrs, self.mode = monitor, min_lrs, mode
        self.factor, self.patience, self.cooldown = factor, patience, cooldown
        self.threshold, self.threshold_mode, self.eps = threshold, threshold_mode, eps
        self.best = math.inf if mode == "min" else -math.inf
        self.bad_epochs = self.cooling = 0

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # Without validation data, it watches the same figure of the training data.
        name = self.monitor if self.monitor in logs else self.monitor.removeprefix("val_")
        if name not in logs:
            raise ValueError(f"Pass compile_model one of {[*logs]} as `monitor`, not {name!r}.")
        if self.is_better(current := float(logs[name])):
            self.best, self.bad_epochs = current, 0
        else:
            self.bad_epochs += 1
        if self.cooling > 0:
            self.cooling, self.bad_epochs = self.cooling - 1, 0
        if self.bad_epochs > self.patience:
            self.cooling, self.bad_epochs = self.cooldown, 0
            self.reduce()

    def is_better(self, current: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return current < bar if self.mode == "min" else current > bar

    def reduce(self) -> None:
        groups = parameter_groups(self.model)
        for place, lowest in self.min_lrs.items():
            old = float(groups[place].learning_rate)
            if old - (new := max(old * self.factor, lowest)) > self.eps:
                groups[place].learning_rate = new

    def get_config(self) -> dict[str, Any]:
        names = "monitor min_lrs mode factor patience threshold threshold_mode cooldown eps"
        return {name: getattr(self, name) for name in names.split()}


def fit_with(model: keras.Model, own: list[Any], *args: Any, **kwargs: Any) -> Any:
    """`fit`, with these callbacks before the caller's."""
    callbacks = [*own, *(kwargs.pop("callbacks", None) or ())]
    return type(model).fit(model, *args, callbacks=callbacks, **kwargs)
