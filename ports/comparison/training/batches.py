"""The batches on which two training setups are compared: the user's, made-up ones, and variants."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ports.checking.cases import Case
from ports.checking.steps import GRADIENT_SIZES
from ports.errors import PortsError
from ports.frameworks.structures import flatten
from ports.graph.core import Value
from ports.graph.training import LossKind, Term, made_up_targets, marked

MAX_STEPS = 20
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

    @property
    def rows(self) -> int:
        return len(self.inputs[0])

    def with_input(self, index: int, array: np.ndarray, about: str) -> "Batch":
        inputs = list(self.inputs)
        inputs[index] = array
        return Batch(inputs, self.targets, about, may_be_rejected=True)

    def with_target(self, index: int, array: np.ndarray, about: str) -> "Batch":
        targets = list(self.targets)
        targets[index] = array
        return Batch(self.inputs, targets, about, may_be_rejected=True)

    def with_rows(self, rows: Sequence[int], about: str) -> "Batch":
        """Row numbers past its end start again from its first row."""
        inputs = [array.take(rows, axis=0, mode="wrap") for array in self.inputs]
        targets = [array.take(rows, axis=0, mode="wrap") for array in self.targets]
        return Batch(inputs, targets, about)


def from_user(
    given: Iterable[object], input_keys: list[str], output_keys: list[str]
) -> list[Batch]:
    """Dicts are read by the keys of Keras's inputs and outputs."""
    batches = []
    for pair in itertools.islice(given, MAX_STEPS):
        if not (isinstance(pair, list | tuple) and len(pair) == 2):
            raise PortsError("Each of the batches must be a pair of inputs and targets.")
        inputs, targets = pair
        batches.append(Batch(_arrays(inputs, input_keys), _arrays(targets, output_keys)))
    if not batches:
        raise PortsError("There are no batches to compare on.")
    return batches


def _arrays(structure: object, keys: list[str]) -> list[np.ndarray]:
    if isinstance(structure, dict) and set(structure) == set(keys):
        structure = [structure[key] for key in keys]
    arrays = map(np.asarray, flatten(structure))
    return [array.astype(np.float32) if array.dtype.kind == "f" else array for array in arrays]


def made_up(cases: list[Case], terms: list[Term | None]) -> list[Batch]:
    """One for each case, and at least one for each size of gradient."""
    random = np.random.default_rng(0)
    count = max(len(cases), len(GRADIENT_SIZES))
    batches = []
    for case in itertools.islice(itertools.cycle(cases), count):
        targets = made_up_targets(terms, case.outputs, random)
        batches.append(Batch(case.arrays, targets, f"inputs of {case.arrays[0].shape}"))
    return batches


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
