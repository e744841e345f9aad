"""What calls of a model leave behind, and which of that acts on a later call.

Nothing is judged by its name. A cache or a record may change freely, as long as the outputs on
another input stay those of a model that was never called.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from ports import tolerances
from ports.errors import ModelError
from ports.frameworks.rehearsal import Arrays, Journal, Rehearsal
from ports.frameworks.slots import Changes, Items, Kind, Slot

SAME_OUTPUTS = 1e-6  # of one model, which may round otherwise once it has filled a cache
# Calls that a counter leaps over: past any threshold, and up to a multiple of most periods.
LEAPS = tuple(2**7 * 3**2 * 5**5 * 7 + shift for shift in (-2, -1, 0))
PERIODS = 2**7 * 3**2 * 5**3 * 7  # fewer, which a float32 counter still holds exactly
MAX_NUMBERS = 32
LONG_HISTORY = 1024
RECORD = 1e4  # times the usual inputs
STEP = 1.01  # what an update does to the weights


class Memory:
    def __init__(
        self,
        rehearsal: Rehearsal,
        arrays: Arrays,
        training: bool,
        ignored: Collection[int] = (),
        carried: Collection[str] = (),
        later_inputs: Arrays | None = None,
    ) -> None:
        """Raises `ModelError` if the model rejects the call.

        `ignored` are tensors, by identity. `carried` names the state that the port has too.
        """
        self.rehearsal, self.state, self.carried = rehearsal, rehearsal.state, carried
        self.ignored = {slot for slot in self.state.saved if slot.holder in ignored}
        self.ignored.update(slot for name in carried for slot in self._slots_of(name))
        self.training = training
        self.journal = Journal(self.state, rehearsal.root)
        self.positions = self.state.positions()
        self.later_inputs = later_inputs or [*map(_another, arrays)]
        try:
            rehearsal.call(arrays, training, self.journal)
            self.changes = self._changes()
            # An assignment that changes nothing here may do so on other inputs.
            is_active = self.changes or (self.journal.written and not training)
            self.futures = self._futures(arrays) if is_active else []
        finally:
            self.state.restore()

    def _slots_of(self, name: str) -> list[Slot]:
        """Those of a tensor's values, and of the attribute that it may be replaced in."""
        tensor, attribute = self.rehearsal.tensors[name], name.rpartition(".")[2]
        return [
            slot
            for slot, saved in self.state.saved.items()
            if slot.holder == id(tensor) or (saved is tensor and slot.key == attribute)
        ]

    def acting(self, training: bool) -> list[Slot]:
        """The slots that change the outputs of a later call in this mode."""
        if not self.futures:
            return []
        fresh = self._outputs({}, training)

        def acts(changes: Changes) -> bool:
            return not _agree(self._outputs(changes, training), fresh)

        def culprits(changes: Changes) -> list[Slot]:
            """By halving. Where slots act only together, the first stands for them."""
            pairs, half = list(changes.items()), len(changes) // 2
            halves = [dict(pairs[:half]), dict(pairs[half:])] if half else []
            found = [slot for part in halves if acts(part) for slot in culprits(part)]
            return found or [pairs[0][0]]

        future = next(filter(acts, self.futures), None)
        # A model that differs from itself is random, which is another matter.
        return [] if not future or acts({}) else culprits(future)

    def _changes(self) -> Changes:
        return {
            slot: value
            for slot, value in self.state.changes().items()
            if slot.kind not in (Kind.STREAM, Kind.SEED) and slot not in self.ignored
        }

    def _futures(self, arrays: Arrays) -> list[Changes]:
        """States that the model reaches after this call, sooner or later."""
        try:
            self.rehearsal.call(arrays, self.training)
        except ModelError:  # what the first call left is in its way, as `acting` will find
            return [self.changes]
        first, second = self.changes, self._changes()
        moving = [slot for slot in second if slot in first and _moves(first[slot], second[slot])]
        leaps = [
            {slot: _leap(first[slot], second[slot], calls) for slot in moving} for calls in LEAPS
        ]
        if not self.training:  # a counter may act at any count, whatever it has come to by now
            counters = [slot for slot in moving if _is_number(second[slot])]
            leaps += (
                {slot: (second[slot] - first[slot]) * count for slot in counters}
                for count in (self._telling_counts() if counters else ())
            )
        futures = [first, second, *(second | leap for leap in leaps if leap)]
        if not self.training:  # what has entered a delay line comes out only many calls later
            shifting = [s for s in second if s in first and s.kind is not Kind.WEIGHT]
            disturbed = {s: _disturbed(second[s]) for s in shifting if _shifts(first[s], second[s])}
            futures += [second | disturbed] if disturbed else []
        with suppress(ModelError):  # a running maximum moves only for a new record
            self.rehearsal.call([scaled(array, RECORD) for array in arrays], self.training)
            futures.append(self._changes())
        return [future for future in futures if future]

    def _telling_counts(self) -> list[int]:
        """At, and just before, a multiple of most periods and each number that the code has."""
        numbers = sorted(self.state.whole_numbers())[-MAX_NUMBERS:]
        counts = (number + shift for number in (2, PERIODS, *numbers) for shift in (-2, -1, 0))
        return [count for count in dict.fromkeys(counts) if count >= 0]

    def _outputs(self, changes: Changes, training: bool) -> Arrays | None:
        try:
            self.state.rewind(self.positions)
            if self.training:  # the weights move on, and a cache of them may go stale
                self.rehearsal.adjust_weights(lambda weight: weight * STEP)
            for slot, value in changes.items():
                slot.access.write(value)
            outputs = self.rehearsal.call(self.later_inputs, training)
            if self.carried:  # the changes may act on that state, or only once it is not blank
                outputs += self.rehearsal.call(self.later_inputs, training)
                held = self.rehearsal.held()
                outputs += (held[name] for name in self.carried if name in held)
            return outputs
        except ModelError:
            return None
        finally:
            self.state.restore()


def _another(array: np.ndarray) -> np.ndarray:
    """An input of the same shape that is as valid, and has other statistics."""
    return scaled(np.repeat(array[:1], len(array), axis=0), 0.5)


def scaled(array: np.ndarray, factor: float) -> np.ndarray:
    is_continuous = array.dtype.kind == "f" and not np.array_equal(array, array.round())
    return array * factor if is_continuous else array


def _moves(first: Any, second: Any) -> bool:
    """Whether what a slot held after two calls makes it a counter or a growing history."""
    if isinstance(first, Items) and isinstance(second, Items):
        return len(second) > len(first)
    return _is_number(first) and _is_number(second) and bool(first != second)


def _shifts(first: Any, second: Any) -> bool:
    """Whether a tensor or a list keeps its size, and changes again on the same input."""
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and any(map(_shifts, first, second))
    if type(first) is float and type(second) is float:
        return first != second
    if not (_is_tensor(first) and _is_tensor(second)) or first.shape != second.shape:
        return False
    return first.dtype == second.dtype and bool(np.asarray(first != second).any())


def _disturbed(item: Any) -> Any:
    """With other values all through."""
    for kind in (Items, list, tuple):
        if isinstance(item, kind):
            return kind(map(_disturbed, item))
    if type(item) is float:
        return item + 1
    if not _is_tensor(item):
        return item
    if "bool" in str(item.dtype):
        return ~item
    return np.asarray(item + 1) if isinstance(item, np.ndarray) else item + 1


def _is_tensor(item: Any) -> bool:
    return hasattr(item, "shape") and hasattr(item, "dtype") and hasattr(item, "__add__")


def _is_number(item: Any) -> bool:
    if _is_tensor(item):
        return tuple(item.shape) in ((), (1,)) and "bool" not in str(item.dtype)
    return type(item) in (int, float)


def _leap(first: Any, second: Any, calls: int) -> Any:
    """Where a counter or a history will be after many calls."""
    if isinstance(second, Items):
        return Items(second + second[-1:] * LONG_HISTORY)
    return second + (second - first) * (calls - 2)


def _agree(outputs: Arrays | None, expected: Arrays | None) -> bool:
    if outputs is None or expected is None or len(outputs) != len(expected):
        return outputs is expected
    return all(
        np.array_equal(y, wanted, equal_nan=y.dtype.kind == "f")
        or tolerances.relative_error(y, wanted) <= SAME_OUTPUTS
        for y, wanted in zip(outputs, expected, strict=True)
    )
