"""What a model gets in place of a range, or of a tensor's slices, where their number is open."""

import builtins
import dis
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ports.frameworks.torch.guards import caller
from ports.frameworks.torch.lengths import SHADOWS, Length, ask_for_shadow
from ports.graph.signature import Condition


class Steps:
    """A `for` over it is followed as a loop. Any other use takes its length as a plain number."""

    __slots__ = ("item", "open_length")

    def __init__(self, length: Length, item: Callable[[Any], Any]) -> None:
        self.open_length, self.item = length, item

    def __iter__(self) -> Iterator[Any]:
        guards, frame = self.open_length.guards, caller()
        if frame and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "GET_ITER":
            return self._followed(guards.tracer, frame)
        ask_for_shadow("enumerate", guards)
        ask_for_shadow("zip", guards)
        return map(self.item, builtins.range(self.open_length.fixed()))

    def _followed(self, tracer: Any, frame: Any) -> Iterator[Any]:
        # A comprehension has a frame of its own, which is the one that asks for the items.
        for index in tracer.indices(self.open_length, frame, sys._getframe(1)):
            yield self.item(index)

    def __len__(self) -> int:
        ask_for_shadow("len", self.open_length.guards)
        return self.open_length.fixed()

    def __reversed__(self) -> "Steps":
        return Steps(self.open_length, lambda index: self.item(self.open_length - 1 - index))

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self.item(
                self.open_length + index if type(index) is int and index < 0 else index
            )
        if index == slice(None, None, -1):
            return self.__reversed__()
        return [*self][index]


def _range(*bounds: Any) -> Any:
    sizes = [bound for bound in bounds if type(bound) is Length]
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1, 1)[:3]
    if not (sizes and sizes[0].guards.tracer and type(step) is int and step):
        return builtins.range(*bounds)
    distance = stop - start if step > 0 else start - stop
    count = distance if abs(step) == 1 else (distance + abs(step) - 1) // abs(step)

    def item(index: Any) -> Any:
        return start + index * step if step > 0 else start - index * -step

    if type(count) is not Length:
        return [*map(item, builtins.range(count))]
    return Steps(count, item) if count.formula.is_known else builtins.range(*bounds)


def _as_steps(items: Any) -> Any:
    is_open = isinstance(items, torch.Tensor) and items.dim() and type(items.shape[0]) is Length
    return items.unbind(0) if is_open else items


def _enumerate(iterable: Any, start: int = 0) -> Any:
    steps = _as_steps(iterable)
    if not isinstance(steps, Steps):
        return builtins.enumerate(steps, start)
    return Steps(steps.open_length, lambda index: (start + index, steps.item(index)))


def _zip(*iterables: Any, strict: bool = False) -> Any:
    columns = [*map(_as_steps, iterables)]
    if not (columns and all(isinstance(column, Steps) for column in columns)):
        return builtins.zip(*columns, strict=strict)
    length, *others = (column.open_length for column in columns)
    if any(other.sample != length.sample for other in others):
        return builtins.zip(*columns, strict=strict)
    for other in others:
        length.guards.require(Condition.that(other.formula, "==", length.formula, "zip"))
    return Steps(length, lambda index: tuple(column.item(index) for column in columns))


SHADOWS.update(range=_range, enumerate=_enumerate, zip=_zip)
