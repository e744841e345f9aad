"""Copies of a run's record, for W&B and TensorBoard. A tracker that fails is dropped."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from ports.errors import reason
from ports.frameworks.trainer import Images, Preprocessing, Trainer
from ports.runs.classifier import log_probabilities
from ports.runs.folder import METRICS, Metrics, RunFolder
from ports.runs.wording import missing_extra

SAMPLES = 8
PREDICTIONS = "predictions"  # the name that samples go under


class Sample(NamedTuple):
    pixels: np.ndarray  # uint8 RGB
    caption: str


class Client(Protocol):
    """Made from the run's folder and its settings."""

    def log(self, epoch: int, metrics: Metrics, samples: Sequence[Sample]) -> None: ...

    def close(self, failed: bool) -> None: ...


class Trackers:
    def __init__(self, names: Sequence[str], say: Callable[[str], None]) -> None:
        self._names, self._say = list(dict.fromkeys(names)), say
        for name in names:
            # A folder of logs named `wandb` in the working directory is found too, with no origin.
            if not getattr(importlib.util.find_spec(name), "origin", None):
                raise missing_extra(f"--track {name}", name)

    @contextmanager
    def following(
        self, folder: RunFolder, trainer: Trainer, held_out: Images, history: list[Metrics]
    ) -> Iterator[Callable[[Metrics], None]]:
        """Send the config and `history`, and give a function that sends each further epoch."""
        config, record = folder.read_config()
        settings = config.model_dump(mode="json", exclude_none=True)
        samples = partial(_samples, trainer, held_out, config.preprocessing, record.class_names)
        clients: dict[str, Client] = {}

        def send(line: Metrics, shown: Sequence[Sample]) -> None:
            for name, client in list(clients.items()):
                with self._optional(name, clients):
                    client.log(int(line["epoch"]), {key: line[key] for key in METRICS}, shown)

        failed = True
        try:
            for name in self._names:
                with self._optional(name, clients):
                    clients[name] = _connect(name, folder, settings)
            for line in history:
                send(line, [])
            yield lambda line: send(line, samples() if clients else [])
            failed = False
        finally:
            for name in list(clients):
                with self._optional(name, clients):
                    clients.pop(name).close(failed)

    @contextmanager
    def _optional(self, name: str, clients: dict[str, Client]) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a client can fail in any way, and the run matters more
            self._say(f"Going on without {name}, which failed: {reason(error)}")
            if name in clients:
                with suppress(Exception):
                    clients.pop(name).close(failed=True)


def _connect(name: str, folder: RunFolder, settings: dict[str, Any]) -> Client:
    return importlib.import_module(f"{__name__}.{name}").Client(folder.path, settings)


def _samples(
    trainer: Trainer, held_out: Images, steps: Preprocessing, class_names: list[str]
) -> list[Sample]:
    """The same images every epoch, spread over the split since it may be sorted by class."""
    chosen = np.unique(np.linspace(0, len(held_out.labels) - 1, SAMPLES).astype(int))
    pixels = held_out.pixels[chosen]
    shares = np.exp(log_probabilities(trainer.logits, pixels, steps))
    return [
        Sample(
            np.repeat(image, 3 // steps.channels, axis=2),
            f"predicted {class_names[share.argmax()]} ({share.max():.0%}), "
            f"label {class_names[label]}",
        )
        for image, share, label in zip(pixels, shares, held_out.labels[chosen], strict=True)
    ]
