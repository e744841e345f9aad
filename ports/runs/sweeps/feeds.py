"""The data of a sweep's trials, read and decoded once."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from ports.runs.config import RunConfig
from ports.runs.data import load_data
from ports.runs.data.dataset import DataSet
from ports.runs.feed import Feed, open_feed

KEPT = 4  # a sweep over image sizes would otherwise fill the memory


class Feeds:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._load = functools.lru_cache(KEPT)(
            functools.partial(load_data, say=functools.cache(say))
        )
        self._open: dict[object, tuple[Feed, ExitStack]] = {}

    def data(self, data: str, data_dir: Path | None, seed: int) -> DataSet:
        first = self._load(data, data_dir, 0)
        return first if first.unsplit is None else self._load(data, data_dir, seed)

    def feed(self, config: RunConfig, data: DataSet) -> Feed:
        key = data.fingerprint, config.preprocessing, config.loader
        if key in self._open:
            return dataclasses.replace(self._open[key][0], config=config, decode_seconds=0)
        if len(self._open) == KEPT:
            self._open.pop(next(iter(self._open)))[1].close()
        stack = ExitStack()
        self._open[key] = stack.enter_context(open_feed(config, data)), stack
        return self._open[key][0]

    def close(self) -> None:
        for _, stack in self._open.values():
            stack.close()
