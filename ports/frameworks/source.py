"""What the judge needs of a model, whichever framework runs it."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

import numpy as np

from ports.framework import Framework
from ports.frameworks.rounding import Rounding
from ports.frameworks.structures import Naming
from ports.frameworks.thresholds import Thresholds
from ports.graph.core import Value
from ports.graph.decoding import Decoding

# What a model is said to take, by position or by name. None leaves that to the model.
InputSpecs = list[Value] | dict[str, Value] | None
CallKey = tuple[Hashable, ...]  # tells one call of a layer from all others in a run
# Hears of each layer's call by its key, with its results. It may give arrays to go on with instead.
OnLayer = Callable[[CallKey, list[Any]], list[np.ndarray | None] | None]


class Source(Protocol):
    framework: Framework
    name: str
    inputs: list[Value]
    input_naming: Naming
    output_naming: Naming  # known once it has run
    # The tensors that are to be read as state, by the names in their `Location`s. `run` leaves
    # them as they were.
    state: list[str]

    def run(
        self,
        arrays: list[np.ndarray],
        on_layer: OnLayer | None = None,
        rounding: Rounding | None = None,
    ) -> list[np.ndarray]:
        """Its outputs in inference. Raises `ModelError` for inputs that the model rejects."""

    def watching(self, found: Thresholds) -> AbstractContextManager[object]:
        """Around `run`: enters the thresholds that the model uses."""

    def caveats(self, arrays: list[np.ndarray]) -> list[str]:
        """How what is run differs from what the user gave, measured on these inputs."""


@runtime_checkable
class Generating(Protocol):
    """A source that may be a language model."""

    decoding: Decoding | None  # while this is set, it is traced with a cache

    def find_decoding(self) -> Decoding | None: ...

    def generated(self, inputs: dict[str, np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
        """The new tokens of greedy decoding, and the logits of each step."""
