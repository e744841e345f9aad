"""Finding the state that a port can carry: tensors of one shape that each call updates."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ports.checking.memory import RECORD, scaled
from ports.errors import ModelError
from ports.frameworks.adapter import ADAPTERS
from ports.frameworks.rehearsal import Arrays, Rehearsal, Reset, Tensors
from ports.frameworks.source import Source
from ports.graph.core import Graph, State

OPEN_BATCHES = (2, 3)  # a model that takes both takes any
MAX_VALUES = 1 << 22  # in the inputs that a batch size is tried on


@dataclass
class Changed:
    """The tensors that some calls changed, by name."""

    values: set[str]
    shapes: set[str]  # or types; and those that are gone


class Finder:
    def __init__(self, rehearsal: Rehearsal, guesses: Iterable[Arrays]) -> None:
        """`guesses` are inputs that the model may take, but for their batch size."""
        self.rehearsal, self.before = rehearsal, rehearsal.held()
        self.guesses = [*itertools.takewhile(_is_small, guesses)] if self.before else []

    def candidates(self) -> Iterator[tuple[list[str], int | None]]:
        """What the state may be, best first, each with the batch size that it would fix."""
        if not self.guesses:
            return
        found = [changed for batch in OPEN_BATCHES if (changed := self._changed(batch))]
        if len(found) == len(OPEN_BATCHES):
            yield self._names(found), None
        sizes = {size for array in self.before.values() if array.ndim > 1 for size in array.shape}
        sizes.add(len(self.guesses[0][0]))
        # An axis of length one is more often that of a stack of one layer than the batch's.
        for batch in sorted(sizes, key=lambda size: (size == 1, size)):
            changed = self._changed(batch)
            if changed and changed.values and not changed.shapes:
                yield self._names([changed]), batch

    def _names(self, found: list[Changed]) -> list[str]:
        names = set[str]().union(*(changed.values for changed in found))
        names.difference_update(*(changed.shapes for changed in found))
        return [name for name in self.before if name in names]

    def _changed(self, batch: int) -> Changed | None:
        """None if the model rejects such a batch."""
        for guess in self.guesses:
            if not _is_small(guess, batch):
                break
            with suppress(ModelError):
                return self._changed_by([x[np.arange(batch) % len(x)] for x in guess])
        return None

    def _changed_by(self, arrays: Arrays) -> Changed:
        changed = Changed(set(), set())
        records = [scaled(array, RECORD) for array in arrays]  # which move a running maximum
        for calls in ([arrays], [arrays, arrays, records]):
            _, after = self.rehearsal.in_turn(calls)
            for name, array in self.before.items():
                if name not in after or not _is_alike(after[name], array):
                    changed.shapes.add(name)
                elif not _is_equal(after[name], array):
                    changed.values.add(name)
        return changed


def _is_small(arrays: Arrays, batch: int = 1) -> bool:
    return batch * sum(math.prod(x.shape[1:]) for x in arrays) <= MAX_VALUES


def enter_state(source: Source, names: list[str], batch: int | None) -> None:
    source.state = names
    for value in source.inputs:
        value.shape = (batch, *value.shape[1:])


def _is_alike(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype


def _is_equal(a: np.ndarray, b: np.ndarray) -> bool:
    return _is_alike(a, b) and a.tobytes() == b.tobytes()


def add_starts(graph: Graph, source: Source) -> None:
    """What a reset leaves in each tensor: as the source's own reset does, else its first value."""
    if not graph.states:
        return
    rehearsal = ADAPTERS[source.framework].rehearsal(source)
    # From two states that differ everywhere, a true reset comes to the same values.
    first, second = (_after_own_reset(rehearsal, graph.states, value) for value in (0, 1))
    for state in graph.states:
        name, now, initializer = state.location, state.tensor.array, state.tensor.initializer
        found = [after[name] for after in (first, second) if name in after]
        if len(found) == 2 and _is_alike(found[0], now) and _is_equal(*found):
            state.start, state.has_own_reset = found[0], True
        elif initializer and initializer.kind == "constant":
            state.start = np.full_like(now, initializer.arguments[0])


def _after_own_reset(rehearsal: Rehearsal, states: list[State], value: int) -> Tensors:
    values = {state.location: np.full_like(state.tensor.array, value) for state in states}
    try:
        return rehearsal.in_turn([Reset(values, tuple(values))])[1]
    except ModelError:
        return {}
