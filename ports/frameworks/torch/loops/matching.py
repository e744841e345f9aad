"""Setting a loop's turns beside each other, to find what one turn hands to the next."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ports.frameworks.torch.events import Event, Ref
from ports.frameworks.torch.lengths import Length
from ports.frameworks.torch.loops.turns import MIN_TURNS, PythonLoop, atoms

MODEL = MIN_TURNS - 1  # the turn that stands for all


@dataclass
class Repetition:
    """The turns from `first` on, which all do as the model turn does."""

    loop: PythonLoop
    events: list[Event]  # of the whole trace
    first: int
    # For each tensor that the model turn takes from the turn before: what the first takes there.
    starts: dict[Ref, Ref] = field(default_factory=dict)

    def events_of(self, turn: int) -> list[Event]:
        return self.events[self.loop.turns[turn].start : self.loop.turns[turn].stop]

    def turn_of(self, item: object) -> int | None:
        """None for all that comes before the first turn that repeats."""
        turn = self.loop.turn_of(item)
        return turn if turn is not None and turn >= self.first else None

    def counterpart(self, ref: Ref, turn: int) -> Ref:
        birth = self.loop.births[ref]
        return self.events_of(turn)[birth.event].results[birth.result]

    def difference(self) -> str:
        """Why the turns do not repeat, if they do not. It fills `starts`."""
        model = self.events_of(MODEL)
        for turn in range(self.first, len(self.loop.turns)):
            events = self.events_of(turn)
            if [*map(_step, events)] != [*map(_step, model)]:
                return "its turns take different steps"
            for ours, theirs in zip(events, model, strict=True):
                if [*map(type_of, ours.results)] != [*map(type_of, theirs.results)]:
                    return f"the shape that {ours.name} gives changes from turn to turn"
                pairs = zip(arguments_of(ours), arguments_of(theirs), strict=False)
                if not all(self._matches(item, other, turn) for item, other in pairs):
                    return f"what {ours.name} takes is not the same, or from the turn before"
        return ""

    def _matches(self, item: Any, in_model: Any, turn: int) -> bool:
        if (made_in := self.turn_of(in_model)) is None:
            return self.turn_of(item) is None and _is_same(item, in_model)
        if made_in != MODEL and not (made_in == MODEL - 1 and isinstance(in_model, Ref)):
            return False
        if made_in != MODEL and turn == self.first:
            is_start = isinstance(item, Ref) and self.turn_of(item) is None and not item.stale
            is_alike = is_start and type_of(item) == type_of(in_model)
            return is_alike and self.starts.setdefault(in_model, item) is item
        is_repeated = self.turn_of(item) is not None
        return is_repeated and self.loop.label(item, turn) == self.loop.label(in_model, MODEL)


def arguments_of(event: Event) -> list[Any]:
    return list(atoms((event.args, event.kwargs)))


def type_of(ref: Ref) -> object:
    return ref.sizes, ref.dtype


def _step(event: Event) -> object:
    return event.name, event.origin.name


def _is_same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, Ref) and isinstance(b, Ref):
        if a.stale or b.stale:  # which the reader refuses
            return a.stale and b.stale
        is_constant = a.array is not None and not (a.follows_sizes or b.follows_sizes)
        return is_constant and type_of(a) == type_of(b) and np.array_equal(a.array, b.array, True)  # type: ignore[arg-type]
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.array_equal(a, b)
    return Length not in (type(a), type(b)) and type(a) is type(b) and repr(a) == repr(b)
