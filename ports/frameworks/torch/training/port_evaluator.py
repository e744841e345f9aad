"""Running the metrics and the callbacks of a written PyTorch port's `training.py`."""

import inspect
import io
import warnings
from contextlib import nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ports.errors import ModelError, users_code
from ports.frameworks.evaluator import BATCHES_PER_EPOCH, Epoch, Logs, Scored
from ports.frameworks.loaded import LoadedPort, execute
from ports.frameworks.structures import mapped
from ports.graph.text import is_text


class PortEvaluator:
    def __init__(self, port: LoadedPort) -> None:
        self.model = port.model
        with users_code():
            self.training = execute(port.folder / "training.py")
        vars(self.training)["mixed_precision"] = lambda *_: nullcontext()  # as the source is run

    def evaluate(self, batches: list[Any]) -> Logs:
        evaluate, options = self.training.evaluate, {}
        if "loss" in inspect.signature(evaluate).parameters:  # which the user must supply
            options["loss"] = lambda outputs, targets: torch.zeros(())
        with users_code():
            return _arrays(evaluate(self.model, mapped(_tensor, batches), **options))

    def measure(self, name: str, batches: list[Scored]) -> Logs:
        with users_code():
            metric = self.training.make_metrics()[name]
            for batch in batches:
                metric.update(*map(_tensor, batch))
            value = metric.result()
            return _arrays(value if isinstance(value, dict) else {name: value})

    def rehearse(self, place: int, rate: float, history: list[dict[str, float]]) -> list[Epoch]:
        model, saved, found = nn.Module(), list[Path](), list[Epoch]()
        model.register_buffer("epoch", number := torch.tensor(0))
        optimizer = torch.optim.SGD([torch.zeros(())], rate)

        def state() -> Epoch:
            return Epoch(optimizer.param_groups[0]["lr"], callback.stop, len(saved), int(number))

        quiet = warnings.catch_warnings(action="ignore")
        with suppress(ModelError), users_code(), redirect_stdout(io.StringIO()), quiet:
            callback = self.training.make_callbacks()[place]
            callback.save = saved.append
            callback.on_train_begin(model, optimizer)
            for epoch, logs in enumerate(history):
                number.fill_(epoch)
                callback.on_epoch_begin(epoch)
                metrics = self.training.Metrics()
                metrics.average(logs)
                for _ in range(BATCHES_PER_EPOCH):
                    callback.on_batch_end(metrics)
                callback.on_epoch_end(epoch, dict(logs))
                found.append(state())
                if callback.stop:
                    break
            callback.on_train_end()
            found.append(state())
        return found


def _tensor(array: np.ndarray | None) -> Any:
    return array if array is None or is_text(array) else torch.tensor(array).contiguous()


def _arrays(logs: dict[str, Any]) -> Logs:
    return {name: np.asarray(value).astype(np.float64) for name, value in logs.items()}
