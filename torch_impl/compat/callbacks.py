"""Keras's callbacks, with its rules, for the `fit` of a port. Epochs count from 0."""

import copy
import csv
import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn


class Callback:
    """What `fit` calls. Setting `stop` ends the training."""

    def on_train_begin(self, model: nn.Module, optimizer: Any) -> None:
        self.model, self.optimizer, self.stop = model, optimizer, False

    def on_epoch_begin(self, epoch: int) -> None:
        self.epoch = epoch

    def on_batch_end(self, metrics: Any) -> None:
        """`metrics.result()` gives the epoch's logs so far, and waits for the device."""

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        pass

    def on_train_end(self) -> None:
        pass


class MonitorCallback(Callback):
    """Watches one value of the logs. `mode` is "min" or "max"."""

    def __init__(
        self, monitor: str = "val_loss", mode: str = "min", min_delta: float = 0, version: int = 3
    ) -> None:
        self.monitor, self.mode, self.min_delta, self.version = monitor, mode, min_delta, version

    def current(self, logs: dict[str, Any]) -> Any:
        if self.monitor not in logs:
            message = f"{type(self).__name__} watches {self.monitor}, which is not in {[*logs]}."
            warnings.warn(message, stacklevel=2)
        return logs.get(self.monitor)

    def improves(self, value: float, best: float | None) -> bool:
        """Keras 3 takes any first value, even NaN, and compares in float32."""
        sign, number = 1 if self.mode == "min" else -1, np.float32 if self.version == 3 else float
        if best is None:
            return self.version == 3 or sign * value < math.inf
        return bool(number(sign * value + self.min_delta) < number(sign * best))


class EarlyStopping(MonitorCallback):
    def __init__(
        self,
        patience: int = 0,
        baseline: float | None = None,
        restore_best_weights: bool = False,
        start_from_epoch: int = 0,
        **monitoring: Any,
    ) -> None:
        super().__init__(**monitoring)
        self.patience, self.baseline = patience, baseline
        self.restore_best_weights, self.start_from_epoch = restore_best_weights, start_from_epoch

    def on_train_begin(self, model: nn.Module, optimizer: Any) -> None:
        super().on_train_begin(model, optimizer)
        self.wait = 0
        self.best: float | None = None
        self.best_weights: dict[str, Any] | None = None

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        value = self.current(logs)
        if value is None or epoch < self.start_from_epoch:
            return
        improved = self.improves(value, self.best)
        if self.restore_best_weights and (improved or self.best_weights is None):
            self.best_weights = copy.deepcopy(self.model.state_dict())
        self.wait += 1
        if improved:
            self.best = value
            if self.baseline is None or self.improves(value, self.baseline):
                self.wait = 0
        elif self.wait >= self.patience and epoch > 0:
            self.stop = True

    def on_train_end(self) -> None:
        if self.best_weights is not None:
            self.model.load_state_dict(self.best_weights)


def logged_rate(optimizer: Any, version: int) -> dict[str, float]:
    name = "learning_rate" if version == 3 else "lr"
    return {name: float(np.float32(optimizer.param_groups[0]["lr"]))}


class ReduceLROnPlateau(MonitorCallback):
    """Unlike PyTorch's, it waits one epoch less, and `min_delta` is not relative."""

    def __init__(
        self,
        factor: float = 0.1,
        patience: int = 10,
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0.0,
        **monitoring: Any,
    ) -> None:
        super().__init__(min_delta=min_delta, **monitoring)
        self.factor, self.patience, self.cooldown, self.min_lr = factor, patience, cooldown, min_lr

    def on_train_begin(self, model: nn.Module, optimizer: Any) -> None:
        super().on_train_begin(model, optimizer)
        self.wait = self.cooling = 0
        self.best: float | None = None

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        logs |= logged_rate(self.optimizer, self.version)
        if (value := self.current(logs)) is None:
            return
        if self.cooling:
            self.cooling, self.wait = self.cooling - 1, 0
        if self.improves(value, self.best):
            self.best, self.wait = value, 0
        elif not self.cooling:
            self.wait += 1
            if self.wait >= self.patience:
                self.reduce()

    def reduce(self) -> None:
        for group in self.optimizer.param_groups:
            if np.float32(group["lr"]) > np.float32(self.min_lr):
                group["lr"] = max(group["lr"] * self.factor, self.min_lr)
                self.cooling, self.wait = self.cooldown, 0


class LearningRateScheduler(Callback):
    """`schedule(epoch, rate)` gives each epoch's rate."""

    def __init__(self, schedule: Callable[[int, float], float], version: int = 3) -> None:
        self.schedule, self.version = schedule, version

    def on_epoch_begin(self, epoch: int) -> None:
        for group in self.optimizer.param_groups:  # Keras holds a rate in float32
            group["lr"] = float(self.schedule(epoch, float(np.float32(group["lr"]))))

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        logs |= logged_rate(self.optimizer, self.version)


class ModelCheckpoint(MonitorCallback):
    """Saves the state dicts of the model and the optimizer, or only the model's.

    `filepath` may name the epoch and the logs: "{epoch:02d}-{val_loss:.2f}.pt".
    """

    def __init__(
        self,
        filepath: str,
        save_best_only: bool = False,
        save_weights_only: bool = False,
        save_freq: int | str = "epoch",
        initial_value_threshold: float | None = None,
        **monitoring: Any,
    ) -> None:
        super().__init__(**monitoring)
        self.filepath, self.save_freq, self.best = str(filepath), save_freq, initial_value_threshold
        self.save_best_only, self.save_weights_only = save_best_only, save_weights_only
        self.batches = 0  # in all epochs

    def on_epoch_begin(self, epoch: int) -> None:
        self.epoch, self.batch = epoch, 0

    def on_batch_end(self, metrics: Any) -> None:
        self.batch, self.batches = self.batch + 1, self.batches + 1
        if isinstance(self.save_freq, int) and self.batches % self.save_freq == 0:
            self.consider({"batch": self.batch, **metrics.result()})

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        if self.save_freq == "epoch":
            self.consider(logs)

    def consider(self, logs: dict[str, Any]) -> None:
        if self.save_best_only:
            value = self.current(logs)
            if value is not None and self.improves(value, self.best):
                self.best = value
            elif value is not None or self.version == 2:  # Keras 3 saves where it cannot tell
                return
        self.save(Path(self.filepath.format(epoch=self.epoch + 1, **logs)))

    def save(self, path: Path) -> None:
        """A crash leaves the file as it was."""
        state = self.model.state_dict()
        if not self.save_weights_only:
            several = isinstance(self.optimizer, dict)
            named = self.optimizer if several else {"optimizer": self.optimizer}
            state = {"model": state} | {name: each.state_dict() for name, each in named.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            with draft.open("wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


class TerminateOnNaN(Callback):
    def __init__(self, raise_error: bool = False) -> None:
        self.raise_error = raise_error

    def on_batch_end(self, metrics: Any) -> None:
        total, _ = metrics.sums.get("loss", (0.0, 0))
        if not math.isfinite(total):
            message = f"The loss is not finite in epoch {self.epoch + 1}."
            if self.raise_error:
                raise RuntimeError(message)
            print(message)
            self.stop = True


class CSVLogger(Callback):
    def __init__(self, filename: str, separator: str = ",", append: bool = False) -> None:
        self.path, self.separator, self.append = Path(filename), separator, append

    def on_train_begin(self, model: nn.Module, optimizer: Any) -> None:
        super().on_train_begin(model, optimizer)
        self.path.open("a" if self.append else "w").close()
        self.names: list[str] = []

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        if not self.names:
            self.names = sorted(logs)
            if not any(name.startswith("val_") for name in logs):
                self.names += [f"val_{name}" for name in self.names]
        values = (logs.get(name, "NA") for name in self.names)
        with self.path.open("a", newline="") as file:
            writer = csv.writer(file, delimiter=self.separator)
            if not file.tell():
                writer.writerow(["epoch", *self.names])
            writer.writerow([epoch, *(f'"{x}"' if isinstance(x, list) else x for x in values)])


class TensorBoard(Callback):
    """Each epoch's logs, under Keras's folders and tags. It needs the tensorboard package."""

    def __init__(self, log_dir: str = "logs", histogram_freq: int = 0) -> None:
        self.log_dir, self.histogram_freq = Path(log_dir), histogram_freq

    def on_train_begin(self, model: nn.Module, optimizer: Any) -> None:
        from torch.utils.tensorboard import SummaryWriter

        super().on_train_begin(model, optimizer)
        self.train = SummaryWriter(self.log_dir / "train")
        self.validation = SummaryWriter(self.log_dir / "validation")

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        rate = {} if isinstance(self.optimizer, dict) else logged_rate(self.optimizer, 3)
        for name, value in (logs | rate).items():
            writer = self.validation if name.startswith("val_") else self.train
            if not isinstance(value, list):
                writer.add_scalar(f"epoch_{name.removeprefix('val_')}", value, epoch)
        if self.histogram_freq and epoch % self.histogram_freq == 0:
            for name, weight in self.model.named_parameters():
                self.train.add_histogram(name, weight, epoch)
        self.train.flush()
        self.validation.flush()

    def on_train_end(self) -> None:
        self.train.close()
        self.validation.close()
