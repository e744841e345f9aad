"""A PyTorch loss that is more than one term for each output.

It may couple the outputs, or use the inputs, the weights, or layers that inference does not.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ports.graph.core import Graph, Note, Value, Weight
from ports.graph.targets import Target, marked

MAX_CONSTANT = 4096  # values, which are written out; larger constants go in a file
Key = str | int | None  # of a target in its dict or tuple; None where it is the only one


@dataclass(frozen=True, eq=False)
class LossTarget(Target):
    """A form of target that a PyTorch loss was found to take."""

    output: int = 0  # the model's output that its axes follow
    key: Key = None
    as_floats: bool = False  # for class numbers
    markers: tuple[float, ...] = ()  # values that the loss looks for
    any_unit_axes: bool = False  # an axis of length one more or less does not change the loss

    @property
    def dtype(self) -> str:
        return "float32" if self.as_floats else super().dtype

    def made_up(self, output: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return super().made_up(output, random).astype(self.dtype)

    def unusual(
        self, usual: np.ndarray, random: np.random.Generator
    ) -> Iterator[tuple[str, np.ndarray]]:
        yield from super().unusual(usual, random)
        for marker in self.markers:
            if usual.dtype.kind == "f" or (usual.dtype.kind == "i" and marker % 1 == 0):
                yield f"targets of {marker}", marked(usual, marker)


def packed(keys: list[Key], items: list[Any]) -> Any:
    """Targets, as a loss with these keys takes them."""
    if not keys or keys[0] is None:
        return items[0] if keys else None
    return dict(zip(keys, items, strict=True)) if isinstance(keys[0], str) else tuple(items)


@dataclass
class Objective:
    graph: Graph  # its first output is the loss; any others are computed to update statistics
    takes: dict[Value, Value | LossTarget]  # for each input: one of the model's ends, or a target
    targets: list[LossTarget]  # with those that it leaves unused
    own_weights: list[Weight] = field(default_factory=list)  # which the model's graph lacks
    settled: list[Note] = field(default_factory=list)  # of the model's, which it makes up for
