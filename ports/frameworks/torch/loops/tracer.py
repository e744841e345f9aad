"""A tracer that gives the model `Steps`, and records the turns of each loop over them."""

from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from ports.errors import our_code
from ports.frameworks.torch.calls import call_name
from ports.frameworks.torch.events import Event, Ref
from ports.frameworks.torch.guards import caller, place_of
from ports.frameworks.torch.lengths import Length
from ports.frameworks.torch.loops import lists, memory
from ports.frameworks.torch.loops.steps import Steps
from ports.frameworks.torch.loops.turns import (
    JOINS,
    MIN_TURNS,
    Birth,
    PythonLoop,
    TooFewTurns,
    Turn,
)
from ports.frameworks.torch.trace_whole_calls import WholeCallTracer
from ports.graph.formulas import Formula

ALL = slice(None)


class LoopTracer(WholeCallTracer):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.guards.tracer, self.loops = self, list[PythonLoop]()

    @property
    def _running(self) -> PythonLoop | None:
        return self.loops[-1] if self.loops and not self.loops[-1].is_finished else None

    def indices(self, count: Length, *frames: FrameType) -> Iterator[Length]:
        """One for each turn. Each is a new symbol, and only the first may be zero."""
        if self._running:
            self._running.refuse("leaves it early, or has another such loop inside it")
        if count.sample < MIN_TURNS:
            raise TooFewTurns(count.formula)
        loop, events = PythonLoop(count, self._open[-1], place_of(frames[0])), self.trace.events
        self.loops.append(loop)
        for number in range(count.sample):
            self._note_memory(loop, frames)
            later = self.guards.unknown(max(number - 1, 0))
            index = Length(self.guards, later + min(number, 1), loop, number)
            turn, decided = Turn(index, len(events)), len(self.trace.decisions)
            loop.turns.append(turn)
            yield index
            turn.stop = len(events)
            self._end_turn(loop, later, decided)
        self._note_memory(loop, frames)
        loop.is_finished = True

    @our_code()
    def _note_memory(self, loop: PythonLoop, frames: tuple[FrameType, ...]) -> None:
        if len(loop.held) > MIN_TURNS:
            return
        loop.held.append(memory.held_by(frames, self.model, self._identify))
        if len(loop.held) > MIN_TURNS:
            growing = memory.growing_lists(loop)
            lists.check_uses(loop, frames, growing)
            memory.check_repeats(loop, growing)

    @our_code()
    def _end_turn(self, loop: PythonLoop, later: Formula, decided: int) -> None:
        """`later` is the part of the index that no trace can know."""
        number, turn, guards = len(loop.turns) - 1, loop.turns[-1], self.guards
        (variable,) = later.variables()
        for found in (guards.branches, guards.numbers, guards.required):
            for condition in [each for each in found if variable in each.formula.variables()]:
                if number or condition.formula.axes:
                    loop.refuse(
                        f"Python looks at the index at {condition.place}",
                        "Only the first turn may differ. Write other choices with torch.where.",
                    )
                found.remove(condition)  # the first turn is read at its own index
        for decision in self.trace.decisions[decided:]:
            loop.decisions.append(decision)
            if not decision.condition:
                loop.refuse(
                    f"branches on the values in a tensor at {decision.place}",
                    "Write that choice with torch.where.",
                )
        for place, event in enumerate(self.trace.events[turn.start : turn.stop]):
            for index, ref in enumerate(event.results):
                loop.births[ref] = Birth(number, place, index)
                if any(variable in size.variables() for size in ref.sizes):
                    loop.refuse(f"the shape that {event.name} gives depends on the index")

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = call_name(func)
        if name in ("unbind", "split") and not self._paused and caller():
            steps = self._slices_of(name, *args, **kwargs or {})
            if steps is not None:
                return steps
        if name == "getitem" and self._running and not self._paused:
            args = args[0], self._with_plain_index(self._running, *args)
        return super().__torch_function__(func, types, args, kwargs)

    def _slices_of(self, name: str, x: Any = None, *given: Any, **named: Any) -> Steps | None:
        """For `x.unbind(dim)` and `x.split(1, dim)`."""
        if name == "split":
            if not given or type(given[0]) is not int or given[0] != 1:
                return None
            given = given[1:]
        dim = given[0] if given else named.get("dim", 0)
        if not (isinstance(x, torch.Tensor) and type(dim) is int and -x.dim() <= dim < x.dim()):
            return None
        length = self._measure("size", None, x, dim)
        if type(length) is not Length or not length.formula.is_known:
            return None
        before, after = (ALL,) * (dim % x.dim()), (None,) if name == "split" else ()
        return Steps(length, lambda index: x[(*before, index, *after)])

    def _with_plain_index(self, loop: PythonLoop, x: torch.Tensor, index: Any) -> Any:
        """`x[:, t, None]` for `x[:, t : t + 1]`, where that never passes an end of the axis."""
        items = index if isinstance(index, tuple) else (index,)
        for axis, item in enumerate(items):
            if not isinstance(item, slice):
                break
            ends = item.start, item.stop
            if item.step is None and all(type(end) is Length for end in ends):
                walk = loop.walk(item.start, len(loop.turns) - 1)
                is_one = (item.stop.formula - item.start.formula).constant == 1
                if is_one and walk and walk.margins(self._ref(x).sizes[axis]):
                    return *items[:axis], item.start, None, *items[axis + 1 :]
        return index

    def _finish(self, event: Event, args: Any, kwargs: Any, returned: Any) -> Any:
        # What an earlier turn made may differ from turn to turn, so it counts as data.
        carried = {r: r.array for r in event.refs if any(r in each.births for each in self.loops)}
        for ref in carried:
            ref.array = None
        try:
            returned = super()._finish(event, args, kwargs, returned)
        finally:
            for ref, array in carried.items():
                ref.array = array
        if event.name in JOINS and carried:
            self._open_the_length(event)
        return returned

    @our_code()
    def _open_the_length(self, event: Event) -> None:
        """That of a list with an item from each turn, when it is stacked."""
        for loop in self.loops:
            items = [ref for ref in event.refs if ref in loop.births]
            if loop.is_finished and len({loop.turn_of(ref) for ref in items}) > 1:
                result: Ref = event.results[0]
                axis = lists.axis_of_join(event)
                each = Formula.of(1) if event.name == "stack" else items[-1].sizes[axis]
                sizes = list(result.sizes)
                sizes[axis] += (loop.count.formula - len(loop.turns)) * each
                result.sizes, result.follows_sizes = tuple(sizes), True
                self.trace.formulas.add(sizes[axis])
