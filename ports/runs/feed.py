"""Each epoch's batches, from either loader."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ports.errors import PortsError
from ports.frameworks.trainer import Images, Trainer
from ports.runs import randomness
from ports.runs.config import RunConfig
from ports.runs.data.dataset import DataSet
from ports.runs.data.decoding import decode, stage


@dataclass(frozen=True)
class Feed:
    config: RunConfig
    train: Images | Path  # a folder only for the stock loader
    held_out: Images
    decode_seconds: float  # spent once on the training images, and counted in the first epoch

    def training_batches(self, trainer: Trainer, epoch: int) -> Any:
        config = self.config
        if isinstance(self.train, Path) or config.loader == "stock":
            return trainer.stock_batches(self.train, config.batch_size)
        count, ranges = len(self.train.labels), config.recipe.augmentation
        order = randomness.batch_order(count, config.seed, epoch)
        rows = randomness.augmentation(count, ranges, config.seed, epoch) if ranges else None
        return trainer.cached_batches(self.train, order, config.batch_size, rows)

    def held_out_batches(self, trainer: Trainer) -> Any:
        order = np.arange(len(self.held_out.labels))
        return trainer.cached_batches(self.held_out, order, self.config.eval_batch_size)


@contextmanager
def open_feed(config: RunConfig, data: DataSet) -> Iterator[Feed]:
    """Read every image once, so that a bad one is named before training starts."""
    steps, source = config.preprocessing, data.train.images
    try:
        held_out = Images(decode(data.held_out.images, steps), data.held_out.labels)
    except PortsError:
        if isinstance(source, list):  # one message for the bad files of both splits
            decode([*source, *data.held_out.images], steps)
        raise
    if config.loader == "stock" and isinstance(source, list):
        with tempfile.TemporaryDirectory(prefix="ports-") as folder:
            stage(source, data.train.labels, Path(folder))
            yield Feed(config, Path(folder), held_out, 0)
    else:
        start = time.perf_counter()
        train = Images(decode(source, steps), data.train.labels)
        yield Feed(config, train, held_out, time.perf_counter() - start)
