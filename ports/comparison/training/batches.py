"""The batches on which two training setups are compared, and PyTorch's form of their targets."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ports.checking.cases import Case
from ports.checking.steps import GRADIENT_SIZES
from ports.errors import PortsError
from ports.frameworks.structures import flatten
from ports.graph.core import Value
from ports.graph.training import Term, made_up_targets, marked

MAX_STEPS = 20
ELEMENTWISE = ("binary", "mse", "mae", "huber")
MANY_ROWS, MANY_VALUES = 1031, 1 << 16  # the bounds of the one large batch
MAX_CLASS_BATCHES = 8

Form = Callable[[np.ndarray], np.ndarray]


@dataclass
class Batch:
    """As Keras takes it."""

    inputs: list[np.ndarray]
    targets: list[np.ndarray]
    about: str = ""  # what it holds, if it is made up
    is_odd: bool = False  # so that a right setup may reject it

    def with_target(self, place: int, target: np.ndarray, about: str) -> "Batch":
        targets = [*self.targets[:place], target, *self.targets[place + 1 :]]
        return Batch(self.inputs, targets, about, is_odd=True)

    def with_rows(self, rows: Iterable[int], about: str) -> "Batch":
        inputs, targets = (
            [x.take(list(rows), axis=0, mode="wrap") for x in arrays]
            for arrays in (self.inputs, self.targets)
        )
        return Batch(inputs, targets, about)


def given(batches: Iterable[Any], input_keys: list[str], output_keys: list[str]) -> list[Batch]:
    """The user's pairs. Dicts are read by the keys of Keras's inputs and outputs."""
    found = []
    for batch in itertools.islice(batches, MAX_STEPS):
        if not (isinstance(batch, list | tuple) and len(batch) == 2):
            raise PortsError("Each of the batches must be a pair of inputs and targets.")
        found.append(Batch(_arrays(batch[0], input_keys), _arrays(batch[1], output_keys)))
    if not found:
        raise PortsError("There are no batches to compare on.")
    return found


def _arrays(structure: Any, keys: list[str]) -> list[np.ndarray]:
    if isinstance(structure, dict) and {*structure} == {*keys}:
        structure = [structure[key] for key in keys]
    arrays = map(np.asarray, flatten(structure))
    return [array.astype(np.float32) if array.dtype.kind == "f" else array for array in arrays]


def generated(cases: list[Case], terms: list[Term | None]) -> list[Batch]:
    """One for each case, and at least one for each size of gradient."""
    random, count = np.random.default_rng(0), max(len(cases), len(GRADIENT_SIZES))
    return [
        Batch(
            case.arrays,
            made_up_targets(terms, case.outputs, random),
            f"inputs of {case.arrays[0].shape}",
        )
        for case in itertools.islice(itertools.cycle(cases), count)
    ]


def resized(batch: Batch) -> Batch:
    """With as many rows as are cheap, and never as many as it had."""
    count = _cheap_rows(batch)
    count = count + 1 if count == len(batch.inputs[0]) else count
    return batch.with_rows(range(count), f"{count} rows")


def _cheap_rows(batch: Batch) -> int:
    rows, values = len(batch.inputs[0]), sum(x.size for x in (*batch.inputs, *batch.targets))
    return max(min(MANY_ROWS, MANY_VALUES * rows // values), 2)


def class_count(target: np.ndarray, output: Value, term: Term | None) -> int:
    """Zero where the target names no classes. With no term, only whole numbers are labels."""
    if term:
        return (output.shape[term.axis] or 0) if term.kind == "cross_entropy" else 0
    is_labels = target.dtype.kind in "iu" and (
        target.ndim < len(output.shape) or target.shape[-1] == 1
    )
    classes = output.shape[-1] or 0
    return classes if is_labels and classes > 1 else 0


def with_each_class(
    batch: Batch, place: int, classes: int, term: Term | None
) -> Iterator[tuple[int, Batch]]:
    """Batches that hold one class after another, each after the number of classes so far."""
    usual, rows = batch.targets[place], len(batch.inputs[0])
    axis = term.axis if term and not term.sparse else None  # of one-hot targets
    per_row = usual[0].size // (1 if axis is None else classes)
    rows = max(rows, min(_cheap_rows(batch), math.ceil(classes / per_row)))
    grown = batch.with_rows(range(rows), "")
    shape = grown.targets[place].shape
    for first in range(0, classes, rows * per_row)[:MAX_CLASS_BATCHES]:
        end = min(first + rows * per_row, classes)
        if axis is None:
            target = np.resize(np.arange(first, end), shape)
        else:
            labels = np.resize(np.arange(first, end), np.delete(shape, axis))
            target = np.moveaxis(labels[..., None] == np.arange(classes), -1, axis)
        about = f"the classes {first} to {end - 1}"
        yield end, grown.with_target(place, target.astype(usual.dtype), about)


def with_unlike_targets(batch: Batch) -> Iterator[Batch]:
    """For a loss of which nothing is known, so that these may lie outside what it is for."""
    for place, usual in enumerate(batch.targets):
        if usual.dtype.kind == "f":
            for about, value in (("NaN", np.nan), ("negative", -1), ("zero", 0), ("soft", 0.7)):
                yield batch.with_target(place, marked(usual, value), about)


def padded(batch: Batch, values: set[float]) -> Iterator[Batch]:
    """With each value at the end of all rows but the first, in each input in turn."""
    for place, x in enumerate(batch.inputs):
        for value in sorted(values):
            copied = x.copy()
            ends = copied[1:, x.shape[1] // 2 :] if x.ndim > 1 else copied[1:]
            ends[...] = np.array(value).astype(x.dtype)
            inputs = [*batch.inputs[:place], copied, *batch.inputs[place + 1 :]]
            yield Batch(inputs, batch.targets, f"{value:g} as padding", is_odd=True)


def with_unusual_targets(
    batch: Batch, terms: list[Term | None], markers: set[float]
) -> Iterator[Batch]:
    """`markers` are values that one of the losses may skip."""
    for place, (term, usual) in enumerate(zip(terms, batch.targets, strict=False)):
        # On rows of shares the stock losses agree only where those sum to one, and class weights
        # mean the same only for labels.
        if not term or not (term.sparse or (term.kind in ELEMENTWISE and not term.class_weight)):
            continue
        values = markers if term.ignored is None else markers | {term.ignored}
        options = [
            (f"{value:g} among the targets", marked(usual, value))
            for value in values
            if np.can_cast(np.min_scalar_type(value), usual.dtype)
        ]
        if not term.sparse:
            options += term.unusual_targets(usual.astype(np.float32), np.random.default_rng(0))
        for about, target in options:
            yield batch.with_target(place, target, about)


def target_forms(target: np.ndarray, output: np.ndarray) -> list[Form]:
    """The ways in which a PyTorch loss of this output may take Keras's target, likeliest first."""
    moved = np.moveaxis(target, -1, 1) if target.ndim > 2 else target
    # Where either layout fits, images have their channels first, and sequences last.
    first = moved.shape == output.shape and (target.ndim > 3 or target.shape != output.shape)
    column = target.shape[1:] == (1,)

    def as_given(array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, -1, 1) if first else array

    def flat(array: np.ndarray) -> np.ndarray:
        return (array[:, 0] if column else as_given(array)).astype(np.float32)

    def as_column(array: np.ndarray) -> np.ndarray:
        return flat(array)[:, None]

    def labels(array: np.ndarray) -> np.ndarray:
        one_hot = target.dtype.kind == "f" and not column and target.ndim == output.ndim > 1
        return (array.argmax(-1) if one_hot else flat(array)).astype(np.int64)

    if target.dtype.kind == "f":
        return [as_given, flat, as_column, labels]
    return [labels, flat, as_column]
