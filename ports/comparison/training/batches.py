"""A batch on which two training setups are compared, and its revealing variants."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ports.graph.core import Value
from ports.graph.training import LossKind, Term, marked

MANY_ROWS, MANY_VALUES = 1031, 1 << 16  # the bounds of the one large batch
MAX_CLASS_BATCHES = 8
ODD_TARGETS = {"NaN": np.nan, "negative": -1, "zero": 0, "soft": 0.7}


@dataclass
class Batch:
    """Inputs and targets, as Keras takes them."""

    inputs: list[np.ndarray]
    targets: list[np.ndarray]
    about: str = ""  # what it holds, if it is made up
    may_be_rejected: bool = False  # it is so odd that a right setup may fail on it
    sample_weight: np.ndarray | None = None

    @property
    def rows(self) -> int:
        return len(self.inputs[0])

    def with_input(self, index: int, array: np.ndarray, about: str) -> "Batch":
        inputs = list(self.inputs)
        inputs[index] = array
        return replace(self, inputs=inputs, about=about, may_be_rejected=True)

    def with_target(self, index: int, array: np.ndarray, about: str) -> "Batch":
        targets = list(self.targets)
        targets[index] = array
        return replace(self, targets=targets, about=about, may_be_rejected=True)

    def with_rows(self, rows: Sequence[int], about: str) -> "Batch":
        """Row numbers past its end start again from its first row."""
        take = functools.partial(np.take, indices=rows, axis=0, mode="wrap")
        weight = None if self.sample_weight is None else take(self.sample_weight)
        inputs, targets = [*map(take, self.inputs)], [*map(take, self.targets)]
        return Batch(inputs, targets, about, sample_weight=weight)


def resized(batch: Batch) -> Batch:
    """With as many rows as are cheap, and never as many as it had."""
    rows = _cheap_rows(batch)
    if rows == batch.rows:
        rows += 1
    return batch.with_rows(range(rows), f"{rows} rows")


def _cheap_rows(batch: Batch) -> int:
    values = sum(array.size for array in batch.inputs + batch.targets)
    affordable = MANY_VALUES * batch.rows // values
    return max(min(MANY_ROWS, affordable), 2)


def count_classes(target: np.ndarray, output: Value, term: Term | None) -> int:
    """Zero where the target names no classes. With no term, only whole numbers are labels."""
    if term:
        return (output.shape[term.axis] or 0) if term.kind is LossKind.CROSS_ENTROPY else 0
    has_one_per_sample = target.ndim < output.rank or target.shape[-1] == 1
    are_labels = target.dtype.kind in "iu" and has_one_per_sample
    classes = output.shape[-1] or 0
    return classes if are_labels and classes > 1 else 0


def with_each_class(
    batch: Batch, index: int, classes: int, term: Term | None
) -> Iterator[tuple[Batch, range]]:
    """Batches whose target at `index` holds one class after another, and the classes in each."""
    usual = batch.targets[index]
    one_hot_axis = term.axis if term and not term.sparse else None
    labels_per_row = usual[0].size if one_hot_axis is None else usual[0].size // classes
    rows_for_all = math.ceil(classes / labels_per_row)
    rows = max(batch.rows, min(_cheap_rows(batch), rows_for_all))
    grown = batch.with_rows(range(rows), about="")
    shape = grown.targets[index].shape
    labels_per_batch = rows * labels_per_row
    for first in range(0, classes, labels_per_batch)[:MAX_CLASS_BATCHES]:
        held = range(first, min(first + labels_per_batch, classes))
        if one_hot_axis is None:
            target = np.resize(held, shape)
        else:
            labels = np.resize(held, np.delete(shape, one_hot_axis))
            target = np.moveaxis(labels[..., None] == np.arange(classes), -1, one_hot_axis)
        about = f"the classes {held[0]} to {held[-1]}"
        yield grown.with_target(index, target.astype(usual.dtype), about), held


def with_odd_targets(batch: Batch) -> Iterator[Batch]:
    """For a loss of which nothing is known, so that these may lie outside what it is for."""
    for index, usual in enumerate(batch.targets):
        if usual.dtype.kind == "f":
            for about, value in ODD_TARGETS.items():
                yield batch.with_target(index, marked(usual, value), about)


def padded(batch: Batch, values: set[float]) -> Iterator[Batch]:
    """With each value at the end of all rows but the first, in each input in turn."""
    for index, usual in enumerate(batch.inputs):
        for value in sorted(values):
            array = usual.copy()
            ends = array[1:, usual.shape[1] // 2 :] if usual.ndim > 1 else array[1:]
            ends[...] = np.array(value).astype(usual.dtype)
            yield batch.with_input(index, array, f"{value:g} as padding")


def with_unusual_targets(
    batch: Batch, terms: list[Term | None], markers: set[float]
) -> Iterator[Batch]:
    """Targets that these losses are for, but seldom get. A loss may skip the `markers`."""
    for index, (term, usual) in enumerate(zip(terms, batch.targets, strict=False)):
        if term is None or not _is_defined_alike_on_any_target(term):
            continue
        for value in markers if term.ignored is None else markers | {term.ignored}:
            if np.can_cast(np.min_scalar_type(value), usual.dtype):
                yield batch.with_target(index, marked(usual, value), f"{value:g} among the targets")
        if not term.sparse:
            random = np.random.default_rng(0)
            for about, target in term.unusual_targets(usual.astype(np.float32), random):
                yield batch.with_target(index, target, about)


def _is_defined_alike_on_any_target(term: Term) -> bool:
    """Whether the two frameworks' stock losses of this kind are.

    On rows of shares they agree only where those sum to one, and class weights mean the same only
    for labels.
    """
    return term.sparse or not (term.kind.takes_distributions or term.class_weight)
