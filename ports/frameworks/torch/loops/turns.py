"""What a trace records of a loop."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ports.errors import PortsError
from ports.frameworks.torch.events import Decision, Ref
from ports.frameworks.torch.lengths import Length
from ports.graph.core import Origin
from ports.graph.formulas import Formula
from ports.graph.signature import FIX_THE_SIZE
from ports.ops.loop_ranges import Walk, walk_of

MIN_TURNS = 3  # the first may differ, and the next two show what repeats
JOINS = ("stack", "cat", "concat", "concatenate")

Path = tuple[object, ...]  # from a variable's name to something that it holds


class TooFewTurns(BaseException):
    """These sizes do not show what a loop repeats."""

    def __init__(self, count: Formula) -> None:
        self.axes = count.axes


@dataclass
class Turn:
    index: Length  # counts from 0, whatever the loop runs over
    start: int  # its events are those of the trace from `start` up to `stop`
    stop: int = 0


@dataclass(frozen=True)
class Birth:
    """Where in a loop a tensor was made."""

    turn: int
    event: int
    result: int


@dataclass(eq=False)
class PythonLoop:
    count: Length
    origin: Origin
    place: str
    turns: list[Turn] = field(default_factory=list)
    births: dict[Ref, Birth] = field(default_factory=dict)
    held: list[dict[Path, Any]] = field(default_factory=list)  # by Python, before the first turns
    decisions: list[Decision] = field(default_factory=list)  # on sizes, within its turns
    is_finished: bool = False

    def refuse(self, problem: str, *advice: str) -> NoReturn:
        raise PortsError(
            f"{self.place}: {self.origin.name} loops over an open length, and {problem}. "
            "A port cannot follow that.",
            *advice,
            FIX_THE_SIZE,
        )

    def turn_of(self, item: object) -> int | None:
        """The turn that made a tensor, or that an index belongs to."""
        if isinstance(item, Ref):
            return self.births[item].turn if item in self.births else None
        is_index = type(item) is Length and item.recipe[0] is self
        return item.recipe[1] if is_index else None  # type: ignore[attr-defined]

    def label(self, item: object, now: int) -> object:
        """The same for a tensor or an index of one turn, and for its counterpart in the next."""
        if (turn := self.turn_of(item)) is None:
            return None
        birth = self.births[item] if isinstance(item, Ref) else None
        return now - turn, birth and (birth.event, birth.result)

    def walk(self, place: Length, turn: int, first: int = 0) -> Walk | None:
        """Of a size that was computed in this turn, through all the turns from `first` on."""
        index, count = self.turns[turn].index.formula, self.count.formula - first
        return walk_of(place.formula, index, Formula.of(first), count)


def atoms(item: Any) -> Iterator[Any]:
    """The tensors, indices and plain values in it. Its structure shows in the strings between."""
    if isinstance(item, dict):
        yield from atoms([*item.items()])
    elif isinstance(item, slice):
        yield from atoms(("slice", item.start, item.stop, item.step))
    elif isinstance(item, list | tuple):
        yield f"{len(item)} items"
        for part in item:
            yield from atoms(part)
    elif type(item) is Length and not isinstance(item.recipe[0], PythonLoop):
        yield from atoms(item.recipe)
    else:
        yield item
