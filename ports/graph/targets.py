"""The targets of a loss or a step of the user's own, whose code does not say what it takes.

It is tried on the usual forms in turn, unless the user gives an example.
"""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ports.errors import PortsError, explained
from ports.graph.core import Shape, Value
from ports.graph.orders import Order, source_order

PASS_TARGETS = "pass an example of its targets, as `targets=` or --targets"
MAX_LABELS = 3  # in a made-up sequence of them


@dataclass(frozen=True, eq=False)
class Target:
    """A form of target, which holds for an output of any size."""

    description: str
    axes: tuple[int | None, ...]  # for each of its own, the output's axis that has its length
    sizes: Shape = ()  # of the other axes, where they are fixed
    classes: int | None = None  # for class numbers
    example: np.ndarray | None = None  # the user's

    @property
    def dtype(self) -> str:
        if self.example is not None:
            return self.example.dtype.name
        return "int64" if self.classes else "float32"

    def value(self, output: Shape, name: str = "targets") -> Value:
        return Value(self._shape(output), self.dtype, name)

    def order(self, output: Order) -> Order:
        """Its axes follow those of the output that they stand for."""
        if None in self.axes:
            return source_order(len(self.axes))
        return tuple(self.axes.index(axis) for axis in output if axis in self.axes)

    def made_up(self, output: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Values that most losses are defined on."""
        open_size = min(MAX_LABELS, max(output.shape[1] // 2, 2)) if output.ndim > 1 else 1
        shape = tuple(size or open_size for size in self._shape(output.shape))
        if self.example is not None:
            fits = self.example.shape[1:] == shape[1:]
            if fits:
                return random.choice(self.example, len(output))
            return random.choice(self.example.ravel(), shape)
        if self.classes:
            return random.integers(None in self.axes, self.classes, shape)  # 0 is often a blank
        return random.uniform(0.05, 0.95, shape).astype(np.float32)

    def unusual(
        self, usual: np.ndarray, random: np.random.Generator
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Targets on which two losses can part, each after its description."""
        if usual.dtype.kind == "f" and self.example is None:
            yield "targets of 0 and 1", usual.round()
            yield "negative and large targets", 3 * random.standard_normal(usual.shape, np.float32)
        yield "targets of zero", marked(usual, 0)

    def _shape(self, output: Shape) -> Shape:
        own = iter(self.sizes)
        return tuple(next(own, None) if axis is None else output[axis] for axis in self.axes)


def candidates(output: Shape, class_axis: int) -> Iterator[Target]:
    """The usual forms for an output of this shape, the most usual first."""
    axes = tuple(range(len(output)))
    yield Target("shaped as the output", axes)
    if len(output) < 2:
        return
    others = tuple(axis for axis in axes if axis != class_axis % len(output))
    number = Target("one number for each sample", (0,))
    if output[1:] == (1,):
        yield number
    if classes := output[class_axis]:
        classes = max(classes, 2)
        if len(output) == 3:  # first, since a loss that takes these takes one for each step too
            yield Target("sequences of class numbers", (0, None), classes=classes)
        yield Target("class numbers", others, classes=classes)
        yield Target("class numbers, with a last axis of one", (*others, None), (1,), classes)
    if output[1:] != (1,):
        yield number


def other_unit_axis(targets: np.ndarray) -> np.ndarray:
    """Without their last axis of one, or with one."""
    return targets[..., 0] if targets.ndim > 1 and targets.shape[-1] == 1 else targets[..., None]


def probe_rows(array: np.ndarray) -> np.ndarray:
    """With a number of rows that no other axis has, so that a wrong form cannot broadcast."""
    return array.take(range(unlike(array.shape[1:])), axis=0, mode="wrap")


def unlike(sizes: Collection[int | None]) -> int:
    return next(count for count in itertools.count(5, 2) if count not in sizes)


def like_example(example: np.ndarray, output: Shape) -> Target:
    """Its axes are taken for the output's, where all of them or all but one fit."""
    description = f"like the example, of shape {example.shape}"
    every = tuple(range(len(output)))
    with_one_less = (every[:place] + every[place + 1 :] for place in reversed(every[1:]))
    for axes in (every, *with_one_less):
        pairs = zip(axes[1:], example.shape[1:], strict=False)
        if len(axes) == example.ndim and all(output[axis] in (None, n) for axis, n in pairs):
            return Target(description, axes, example=example)
    own = (None,) * (example.ndim - 1)
    return Target(description, (0, *own), example.shape[1:], example=example)


def examples_of(given: Any) -> list[np.ndarray]:
    """One for each output, from an array, a list or a dict of them, or a .npy or .npz file."""
    if given is None:
        return []
    with explained("The example of the targets cannot be read"):
        if isinstance(given, str | Path):
            given = np.load(given)
        if hasattr(given, "values") and hasattr(given, "keys"):
            given = [given[key] for key in given]
        items = given if isinstance(given, list | tuple) and np.ndim(given[0]) else [given]
        arrays = [np.asarray(item) for item in items]
    if not all(array.ndim and array.size and array.dtype.kind in "biuf" for array in arrays):
        raise PortsError("The example of the targets must be numbers, with a row for each sample.")
    return [array.astype(np.float32) if array.dtype.kind == "f" else array for array in arrays]


def marked(targets: np.ndarray, marker: float) -> np.ndarray:
    """A copy with the marker in every third place."""
    copied = targets.copy()
    copied.flat[::3] = marker
    return copied
