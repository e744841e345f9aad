"""From a trace with every turn of its loops, to one with a single turn between two marks."""

import dataclasses
from collections import Counter
from collections.abc import Hashable
from typing import Any

from ports.errors import PortsError
from ports.frameworks.torch.events import Event, Ref, Trace, walk
from ports.frameworks.torch.lengths import Length
from ports.frameworks.torch.loops.lists import axis_of_join
from ports.frameworks.torch.loops.matching import MODEL, Repetition, arguments_of, type_of
from ports.frameworks.torch.loops.turns import JOINS, PythonLoop, atoms
from ports.graph.core import SIZE, Value
from ports.graph.signature import FIX_THE_SIZE, Condition, Signature

UNCOUNTED = ("unbind", "split", "getitem")  # `Steps` calls the last in place of the others


def roll(trace: Trace, signature: Signature | None = None) -> None:
    """Change the trace in place, and enter in the signature how many turns each loop needs."""
    loops: list[PythonLoop] = trace.guards.tracer.loops if trace.guards.tracer else []
    for number, loop in reversed([*enumerate(loops)]):
        if not loop.is_finished:
            loop.refuse("leaves it early")
        roller = Roller(trace, _repetition(loop, trace.events))
        roller.roll(number)
        if signature:
            _require_turns(signature, trace, loop, roller.fewest_turns)
    if loops:
        _count_again(trace.events)


def check_alike(first: Trace, second: Trace) -> None:
    """A list may be as long as a loop, though it has no item that the loop made."""
    for ours, theirs in zip(first.events, second.events, strict=False):
        if ours.name == theirs.name and len(ours.refs) != len(theirs.refs):
            raise PortsError(
                f"{ours.origin.place}: {ours.origin.name} gives {ours.name} more tensors at "
                "another length. A port cannot follow that.",
                FIX_THE_SIZE,
            )


def _repetition(loop: PythonLoop, events: list[Event]) -> Repetition:
    """A first turn that differs stays before the loop."""
    if not (found := Repetition(loop, events, 0)).difference():
        return found
    if difference := (found := Repetition(loop, events, 1)).difference():
        loop.refuse(difference)
    return found


def _require_turns(signature: Signature, trace: Trace, loop: PythonLoop, fewest: int) -> None:
    count = loop.count.formula
    condition = Condition.that(count, ">=", fewest, loop.place)
    if not condition.always_holds(trace.guards.least) and condition not in signature.conditions:
        signature.conditions.append(condition)
    shortest = [Condition.that(count, ">", turns) for turns in range(MODEL + 1)]
    signature.note_thresholds(shortest, signature.lengths(trace.shapes))


def _count_again(events: list[Event]) -> None:
    """So that an event has one key at every length."""
    counts = Counter[Hashable]()
    for event in walk(events):
        counts[event.key[:-1]] += 1
        event.key = *event.key[:-1], counts[event.key[:-1]]
        if event.name in UNCOUNTED:
            event.ordinal = None


@dataclasses.dataclass
class Stack:
    item: Ref  # as the model turn has it
    head: Ref | None  # made before the loop, and stacked before the turns' items
    result: Ref


class Roller:
    """The last turn's tensors stand for what the loop gives, and those of the turn before the model
    turn for what that is given. So the other events need no change."""

    def __init__(self, trace: Trace, repetition: Repetition) -> None:
        self.trace, self.turns, self.loop = trace, repetition, repetition.loop
        self.first, self.last = repetition.first, len(self.loop.turns) - 1
        self.body = repetition.events_of(MODEL)
        self.before = trace.events[: self.loop.turns[self.first].start]
        self.after = trace.events[self.loop.turns[-1].stop :]
        self.starts = dict(repetition.starts)
        self.stacks: list[Stack] = []
        self.fewest_turns = self.first

    def roll(self, number: int) -> None:
        for event in self.after:
            if event.name in JOINS and self._is_of_several_turns(event):
                self._join(event)
        decisions = self._decisions_outside()
        finals = self._finals([decision.operands for decision in decisions])
        afterwards = [*filter(None, map(self._give_otherwise, finals))]
        given = {event.results[0] for event in afterwards}
        carried = self._needed([self._parameter(ref) for ref in finals if ref not in given])
        marks = self._marks(number, carried) if carried or self.stacks else []
        inside = [marks[0], *self.body, marks[1], *afterwards] if marks else []

        # A real run numbers its calls of these otherwise at each length.
        repeated = {event.name for event in self.body}
        for event in (*inside, *self.after):
            event.ordinal = None if event.name in repeated else event.ordinal
        last_event, events = self.trace.events[self.loop.turns[-1].stop - 1], self.before + inside
        for decision in decisions:
            if decision.after is last_event:
                decision.after = events[-1] if events else None
        self.trace.events[:], self.trace.decisions[:] = events + self.after, decisions

    def _decisions_outside(self) -> list[Any]:
        """The port holds only for the sizes on one side of a comparison in the loop."""
        inside = {decision.key for decision in self.loop.decisions}
        return [decision for decision in self.trace.decisions if decision.key not in inside]

    def _is_of_several_turns(self, event: Event) -> bool:
        return len({self.loop.turn_of(ref) for ref in event.refs} - {None}) > 1

    def _parameter(self, ref: Ref) -> Ref:
        return self.turns.counterpart(ref, MODEL - 1)

    def _stacked(self, item: Ref, head: Ref | None) -> Ref:
        for stack in self.stacks:
            if stack.item is item and stack.head is head:
                return stack.result
        length = self.loop.count.formula - self.first + bool(head)
        shape = length.at(self.trace.guards.lengths), *item.shape
        result = Ref(shape, (length, *item.sizes), item.dtype, None, item.number)
        self.stacks.append(Stack(item, head, result))
        if not head:  # nothing else would tell its shape
            self.fewest_turns = self.first + 1
        return result

    def _join(self, event: Event) -> None:
        """Have it take a stack in place of an item from each turn."""
        items = list(event.refs)
        turns = [turn for ref in items if (turn := self.turns.turn_of(ref)) is not None]
        is_backward = turns[:1] > turns[-1:]
        items = items[::-1] if is_backward else items
        places = [n for n, ref in enumerate(items) if self.turns.turn_of(ref) is not None]
        earlier, run, later = (
            items[: places[0]],
            items[places[0] : places[-1] + 1],
            items[places[-1] + 1 :],
        )
        expected = [self.turns.counterpart(run[0], n) for n in range(self.first, self.last + 1)]
        item = self.turns.counterpart(run[0], MODEL)
        if (
            run == expected[:-1]
            and earlier
            and self.starts.get(self._parameter(item)) is earlier[-1]
        ):
            item, earlier = self._parameter(item), earlier[:-1]  # each turn adds what it was given
        elif run != expected or event.kwargs.keys() - {"dim", "axis", "tensors"}:
            self.loop.refuse(f"its {event.name} does not take one tensor from each turn")
        made_later = {ref for each in self.after for ref in each.results}
        head = None
        if earlier and earlier[-1] not in made_later and type_of(earlier[-1]) == type_of(item):
            head = earlier.pop()
        if any(ref.dtype != item.dtype for ref in items):
            self.loop.refuse(f"its {event.name} takes tensors of several types")
        options = {"dim": axis_of_join(event), "stack": event.name == "stack"}
        event.args = earlier, self._stacked(item, head), later
        event.name, event.kwargs, event.inner = "join_turns", options | {"flip": is_backward}, []

    def _finals(self, others: list[Any]) -> list[Ref]:
        """The tensors of the loop that are used after it."""
        used = [*(atom for event in self.after for atom in arguments_of(event))]
        used += atoms([self.trace.results, others])
        own = [item for item in used if self.turns.turn_of(item) is not None]
        if not all(isinstance(item, Ref) and self.turns.turn_of(item) == self.last for item in own):
            self.loop.refuse("later uses its index, or a tensor of a turn other than the last")
        return list(dict.fromkeys(own))

    def _give_otherwise(self, final: Ref) -> Event | None:
        """The event that gives it from a stack, if it is not to be carried."""
        parameter, item = self._parameter(final), self.turns.counterpart(final, MODEL)
        if parameter in self.starts:
            return self._filling(final, parameter, item)
        # No turn reads it. Where there may be no turn, it is what its variable held before.
        paths = (path for path, ref in self.loop.held[MODEL + 1].items() if ref is item)
        for start in map(self.loop.held[self.first].get, paths):
            if isinstance(start, Ref) and type_of(start) == type_of(item):
                self.starts[parameter] = start
                return None
        return self._event("getitem", (self._stacked(item, None), -1), {}, [final])

    def _filling(self, final: Ref, parameter: Ref, item: Ref) -> Event | None:
        """For `out[:, t] = h`, where the loop does nothing else with `out`."""
        event = self.body[self.loop.births[item].event]
        if event.name != "setitem" or event.args[0] is not parameter:
            return None
        _, index, value = event.args
        items = index if isinstance(index, tuple) else (index,)
        axes = [axis for axis, part in enumerate(items) if not _is_all(part)]
        uses = [atom for each in self.body for atom in arguments_of(each)]
        is_alone = sum(atom is parameter or atom is item for atom in uses) == 1
        if not (is_alone and len(axes) == 1 and type(items[axes[0]]) is Length):
            return None
        axis, sizes = axes[0], list(item.sizes)
        walk = self.loop.walk(items[axis], MODEL, self.first)
        margins = walk.margins(sizes.pop(axis)) if walk else None
        is_slice = isinstance(value, Ref) and type_of(value) == (tuple(sizes), item.dtype)
        if not (walk and margins and is_slice) or any(each.item is item for each in self.stacks):
            return None
        self.body = [each for each in self.body if each is not event]
        options = {"dim": axis, "margins": margins, "flip": walk.is_backward}
        given = self.starts.pop(parameter), self._stacked(value, None)
        return self._event("fill_turns", given, options, [final])

    def _needed(self, carried: list[Ref]) -> list[Ref]:
        """These parameters, and the others that a result depends on."""
        while True:
            needed = {self.turns.counterpart(ref, MODEL) for ref in carried}
            needed.update(stack.item for stack in self.stacks)
            for event in reversed(self.body):
                if needed.intersection(event.results):
                    needed.update(item for item in arguments_of(event) if isinstance(item, Ref))
            more = [ref for ref in self.starts if ref in needed and ref not in carried]
            if not more:
                return [ref for ref in self.starts if ref in carried]
            carried = carried + more

    def _marks(self, number: int, carried: list[Ref]) -> list[Event]:
        """`ops/loop_python.py` has their readers."""
        index = Value((), SIZE, examples=((), ()))
        self.loop.turns[0].index.recipe = "+", 0, 0
        self.loop.turns[MODEL].index.recipe = "+", index, 0
        for ref in carried:
            ref.array = None
        given = index, self.first, self.loop.count, [self.starts[ref] for ref in carried]
        mark = Ref((), (), SIZE, None, number)
        begin = self._event("begin_loop", given, {}, [mark, *carried])
        following = [self.turns.counterpart(ref, MODEL) for ref in carried]
        finals = [self.turns.counterpart(ref, self.last) for ref in carried]
        items = [stack.item for stack in self.stacks]
        heads = [[stack.head] if stack.head else [] for stack in self.stacks]
        results = [*finals, *(stack.result for stack in self.stacks)]
        return [begin, self._event("end_loop", (mark, following, items, heads), {}, results)]

    def _event(self, name: str, args: Any, kwargs: dict[str, Any], results: list[Ref]) -> Event:
        origin = dataclasses.replace(self.loop.origin, place=self.loop.place)
        return Event(name, _no_function, args, kwargs, origin, (name, True, 0), None, results)


def _no_function(*args: object, **kwargs: object) -> None:
    raise NotImplementedError


def _is_all(item: object) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None
