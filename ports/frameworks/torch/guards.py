"""What one run of a model assumed about its open sizes, and which line of its code did."""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from ports.frameworks import interception, structures
from ports.graph.formulas import Axis, Counted, Formula, Unknown
from ports.graph.signature import Condition

OURS, TORCH = (f"{Path(file).parent}/" for file in (__file__, torch.__file__))
LIBRARIES = TORCH, OURS, contextlib.__file__, interception.__file__, structures.__file__
# Between a line that calls a tensor's method and our listener.
DISPATCH = (
    *LIBRARIES[1:],
    *(TORCH + name for name in ("overrides.py", "_tensor.py", "utils/_device.py")),
)


def caller() -> FrameType | None:
    """The frame that we were called from, unless it is PyTorch's own.

    PyTorch looks at sizes to check them and to choose kernels, which changes no result.
    """
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(DISPATCH):
        frame = frame.f_back
    return None if frame.f_code.co_filename.startswith(TORCH) else frame


def place_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@dataclass
class Guards:
    lengths: dict[Axis | Unknown, int]  # in this run
    assumed: tuple[Condition, ...] = ()  # taken as true, to see where the other branch leads
    least: dict[Axis | Unknown, int] = field(default_factory=dict)  # below this an op has raised
    branches: list[Condition] = field(default_factory=list)  # comparisons, as they came out
    numbers: list[Condition] = field(default_factory=list)  # sizes that became plain numbers
    required: list[Condition] = field(default_factory=list)  # by ops, as for their count of results
    counts: dict[Hashable, Formula] = field(default_factory=dict)  # by what they are the count of
    on_comparison: Callable[[Condition, bool, tuple[object, ...]], None] | None = None
    tracer: Any = None  # a `LoopTracer`, where loops over open sizes are followed
    # Gives the outcome where a size follows a tensor's values, so that either side can be read.
    on_count: Callable[[Condition, bool, tuple[object, ...]], bool] | None = None

    def decide(self, condition: Condition, *operands: object) -> bool:
        """The outcome of a comparison in Python."""
        opposite = condition.negated()
        if condition in self.assumed or opposite in self.assumed:
            return condition in self.assumed
        holds = condition.holds(self.lengths)
        if frame := caller():
            if operands and self.on_count and self._asks_of_values(condition):
                return self.on_count(condition, holds, operands)
            found = (condition if holds else opposite).at(place_of(frame))
            self._add(self.branches, found)
            if operands and self.on_comparison:
                self.on_comparison(found, holds, operands)
        return holds

    def _asks_of_values(self, condition: Condition) -> bool:
        is_settled = any(each.always_holds(self.least) for each in (condition, condition.negated()))
        return condition.formula.follows_values and not is_settled

    def fix(self, formula: Formula) -> int:
        """A size as a plain number, of which Python can make anything."""
        number = formula.at(self.lengths)
        if frame := caller():
            self._add(self.numbers, Condition.that(formula, "==", number, place_of(frame)))
        return number

    def require(self, condition: Condition) -> None:
        self._add(self.required, condition)

    def unknown(self, number: int) -> Formula:
        variable = Unknown(f"unknown_{len(self.lengths)}")
        self.lengths[variable] = number
        return Formula.of(variable)

    def counted(self, number: int, source: Hashable) -> Formula:
        """One variable for all sizes that come from the same source, such as a mask."""
        if source not in self.counts:
            variable = Counted(f"count_{len(self.counts)}")
            self.lengths[variable], self.counts[source] = number, Formula.of(variable)
        return self.counts[source]

    def know_positive(self, formulas: Iterable[Formula]) -> None:
        """An op has raised unless these are positive, which may rule out short inputs."""
        for formula in formulas:
            if len(formula.axes) != 1 or not formula.is_known:
                continue
            (axis,) = formula.axes
            least = self.least.get(axis, 1)
            while least < self.lengths[axis] and formula.at({axis: least}) < 1:
                least += 1
            self.least[axis] = least

    def _add(self, found: list[Condition], condition: Condition) -> None:
        if condition not in found and not condition.always_holds(self.least):
            found.append(condition)
