"""A written port, loaded from its files, and what running it gives."""

import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

SAMPLE_SIZE = 2048

Sample = tuple[tuple[int, ...], np.ndarray]  # a tensor's shape, and some of its values


def sample_places(size: int) -> np.ndarray:
    """Scattered places in a flattened tensor, the same on both sides."""
    if size <= SAMPLE_SIZE:
        return np.arange(size)
    return (np.arange(SAMPLE_SIZE) * (5**0.5 - 1) / 2 % 1 * size).astype(np.int64)


def sample(array: np.ndarray) -> Sample:
    return array.shape, array.flat[sample_places(array.size)]


@dataclass
class LoadedPort:
    folder: Path
    model: Any
    output_keys: list[str] | None = None  # known once it has run
    learner: Any = None  # made from its training.py, when that is first asked for


@dataclass
class Result:
    outputs: list[np.ndarray]
    tensors: list[Sample]  # everything that the port computed on the way, in order
    trainable_parameters: int


def execute(path: Path) -> types.ModuleType:
    """A written file as a module, compiled here so that nothing appears beside it."""
    module = types.ModuleType(path.stem)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path.name, "exec"), vars(module))
    return module
