"""A written port, loaded from its files, and what running it gives."""

import types
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ports import tolerances

SAMPLE_SIZE = 2048
LEADING, NEAREST = 128, 8

Sample = tuple[tuple[int, ...], np.ndarray]  # a tensor's shape, and some of its values
Rates = dict[str, dict[int, float]]  # for each optimizer by its name, at each step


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
    code: Any = None  # the module that the model's classes are of
    rates: Rates = field(default_factory=dict)  # that stand in for the schedules that it lacks


@dataclass
class Expected:
    """What a layer of the source gave, arranged as the port should have it."""

    sample: Sample
    scale: float
    limits: np.ndarray | float  # for the differences from the sampled values
    array: np.ndarray | None = None  # all of it, where the port is to go on from it

    def gaps(self, values: np.ndarray) -> np.ndarray:
        return tolerances.gaps(values, self.sample[1])

    def fits(self, values: np.ndarray) -> bool:
        return bool((self.gaps(values) <= self.limits).all())


class Recorder:
    """Samples each tensor that a port computes, and finds the source's that it stands for."""

    def __init__(self, expected: list[Expected]) -> None:
        self.tensors: list[Sample] = []
        self._by_shape: dict[tuple[int, ...], list[Expected]] = {}
        for each in expected:
            self._by_shape.setdefault(each.sample[0], []).append(each)
        self._leading = {
            shape: np.stack([each.sample[1][:LEADING].astype(np.float32) for each in alike])
            for shape, alike in self._by_shape.items()
        }

    def record(self, array: np.ndarray) -> np.ndarray | None:
        """The source's tensor for the port to go on from, if this is one of them."""
        if np.iscomplexobj(array):
            return None
        shape, values = sample(array)
        self.tensors.append((shape, values))
        if shape not in self._by_shape:
            return None
        # The first values narrow the search, which would take long among thousands of layers.
        distances = tolerances.gaps(values[:LEADING], self._leading[shape]).max(1)
        near = (self._by_shape[shape][place] for place in np.argsort(distances)[:NEAREST])
        fitting = [each for each in near if each.fits(values)]
        return min(fitting, key=lambda each: each.gaps(values).max()).array if fitting else None


@dataclass
class Result:
    outputs: list[np.ndarray]
    tensors: list[Sample]  # everything that the port computed on the way, in order
    trainable_parameters: int


class PortFunctions(Protocol):
    """A framework's `port.py`."""

    def load(self, folder: Path) -> LoadedPort: ...

    def build(
        self, folder: Path, arguments: dict[str, Any], weights: dict[str, np.ndarray]
    ) -> LoadedPort:
        """From the port's `build`, with these weights."""

    def outputs(self, port: LoadedPort, arrays: list[np.ndarray]) -> list[np.ndarray]: ...

    def run(self, port: LoadedPort, arrays: list[np.ndarray], expected: list[Expected]) -> Result:
        """With what it computes on the way."""


def execute(path: Path) -> types.ModuleType:
    """A written file as a module, compiled here so that nothing appears beside it."""
    module = types.ModuleType(path.stem)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path.name, "exec"), vars(module))
    return module
