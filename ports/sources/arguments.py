"""Finding out what a live model's constructor was given.

What the model does not say is found by trial: change one argument, see which attributes, sizes and
lengths follow it, and read the live model at those places. An answer counts only if it makes a
model with the live one's outline.
"""

import inspect
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from ports.errors import ModelError, PortsError
from ports.frameworks.construction import (
    Construction,
    Outline,
    is_number,
    is_plain,
    named_parameters,
)

Arguments = dict[str, Any]

MISSING = inspect.Parameter.empty
# Such an argument may load or fetch weights, and leaves no sign of that in the outline.
LOADS_WEIGHTS = re.compile(r"pretrain|download|checkpoint(_?path)?$|ckpt|^weights?(_path|_file)?$")
# Names choose only what is tried first: nothing, a fraction, or 1, which divides any width.
NO_NUMBER = re.compile(r"(^|_)(path|file|filename|dir|folder|url|name|device|config|cfg)$")
FRACTION = re.compile(r"drop|^p$|^rate$|prob|eps|momentum")
DIVISOR = re.compile(r"heads?$|groups?$|kv")
DEPTH = re.compile(r"depth|layers|blocks")
FIRST_INTEGER, FIRST_FRACTION = 8, 0.25
MAX_ROUNDS = 4
MAX_SECONDS, MAX_SCAN_SECONDS = 30.0, 3.0
USUAL_INTEGERS = (*range(1, 65), *range(72, 1025, 8))


def find_arguments(
    framework: Construction, model: Any, given: Arguments, make: Callable[..., Any]
) -> tuple[Arguments, Any] | None:
    """The arguments, and the model that they made."""
    known = framework.recorded_arguments(model) | given
    parameters = {
        name: parameter
        for name, parameter in named_parameters(type(model)).items()
        if name not in known and name not in framework.PLUMBING
    }
    stored = {name: getattr(model, name) for name in parameters if hasattr(model, name)}
    if any(
        LOADS_WEIGHTS.search(name) and not is_plain(stored.get(name, MISSING))
        for name in parameters
    ):
        return None
    search = Search(framework, model, make)
    stored = _inner_flags(parameters, search.live) | stored
    for taken in _readings(parameters, stored):
        unknown = {name: item for name, item in parameters.items() if name not in taken}
        arguments = search.complete(known | taken, unknown)
        if arguments is not None:
            return arguments, search.match
    return None


def _inner_flags(parameters: dict[str, inspect.Parameter], outline: Outline) -> Arguments:
    """A flag such as `bidirectional` may be kept only by the modules that it was passed on to."""
    found = {}
    for name, parameter in parameters.items():
        kept = {value for place, value in outline.items() if place[-2:] == (name, "value")}
        if isinstance(parameter.default, bool) and kept in ({"True"}, {"False"}):
            found[name] = kept == {"True"}
    return found


def _readings(parameters: dict[str, inspect.Parameter], stored: Arguments) -> Iterator[Arguments]:
    """Which attributes to take for the arguments of their names, the likeliest choice first.

    `self.encoder` may be the argument itself, while `self.dropout` was made from it.
    """
    plain = {name: value for name, value in stored.items() if is_plain(value)}
    objects = {
        name: value
        for name, value in stored.items()
        if not is_plain(value) and not FRACTION.search(name) and not _is_numeric(parameters[name])
    }
    required = {name: objects[name] for name in objects if parameters[name].default is MISSING}
    # A number may have been changed before it was stored.
    no_numbers = {name: value for name, value in plain.items() if not is_number(value)}
    tried = []
    for reading in (plain | required, plain, plain | objects, no_numbers | required):
        if reading.keys() not in tried:
            tried.append(reading.keys())
            yield reading


def _is_numeric(parameter: inspect.Parameter) -> bool:
    return is_number(parameter.default) or parameter.annotation in (int, float, "int", "float")


def _first_value(parameter: inspect.Parameter, integer: int) -> int | float | None:
    """Where the search for a number begins. None for what is no number."""
    if parameter.default is not MISSING:
        return parameter.default if is_number(parameter.default) else None
    if parameter.annotation in (float, "float"):
        return FIRST_FRACTION
    if DIVISOR.search(parameter.name):
        integer = 1
    elif DEPTH.search(parameter.name):
        integer = 2  # since each trial makes that many
    if parameter.annotation in (int, "int"):
        return integer
    if parameter.annotation is not MISSING or NO_NUMBER.search(parameter.name):
        return None
    return FIRST_FRACTION if FRACTION.search(parameter.name) else integer


class Search:
    def __init__(self, framework: Construction, model: Any, make: Callable[..., Any]) -> None:
        self.framework, self.make = framework, make
        self.live = framework.outline(model)
        self.match: Any = None  # the last model that was made like the live one
        self.deadline = math.inf

    def complete(self, known: Arguments, unknown: dict[str, inspect.Parameter]) -> Arguments | None:
        required = {name for name, item in unknown.items() if item.default is MISSING}
        if any(_first_value(unknown[name], 1) is None for name in required):
            return None
        if not required and self._fits(self._outline(known)):
            return known
        # A width must often be a multiple of a number of heads or groups.
        divisors = [value for value in known.values() if type(value) is int and 0 < value <= 32]
        for integer in dict.fromkeys([FIRST_INTEGER, math.lcm(FIRST_INTEGER, *divisors), 64]):
            first = {name: _first_value(item, integer) for name, item in unknown.items()}
            numbers = {name: value for name, value in first.items() if value is not None}
            if numbers and (outline := self._outline(known | numbers)):
                return self._solve(known, numbers, outline, required)
        return None

    def _solve(
        self, known: Arguments, numbers: Arguments, outline: Outline, required: set[str]
    ) -> Arguments | None:
        shown: set[str] = set()  # the arguments that are seen to change the outline
        for _ in range(MAX_ROUNDS):
            copied, derived = {}, {}
            for name in numbers:
                if other := self._varied(known | numbers, name):
                    if other[1] != outline:
                        shown.add(name)
                    as_is, in_proportion = self._estimates((numbers[name], outline), other)
                    if as_is is not None:
                        copied[name] = as_is
                    elif in_proportion is not None:
                        derived[name] = in_proportion
            # A size that is derived may depend on other arguments, so those are settled first.
            better = numbers | copied
            if better == numbers:
                better = numbers | derived
            better_outline = self._outline(known | better)
            if self._fits(better_outline) and required <= shown:
                return known | better
            if better == numbers or better_outline is None:
                break
            numbers, outline = better, better_outline
        doubtful = [name for name in numbers if name not in copied and type(numbers[name]) is int]
        classes = {place: kind for place, kind in outline.items() if place[-1] == "class"}
        if len(doubtful) <= 2 and self._fits(classes):
            return self._scan(known | numbers | copied, doubtful, required - shown)
        return None

    def _varied(self, arguments: Arguments, name: str) -> tuple[float, Outline] | None:
        """Another value of this argument that makes a model, and that model's outline."""
        value = arguments[name]
        others: list[float]
        if isinstance(value, int):
            others = [2 * value or 1, value // 2, value + 1]
            # Heads for keys may have no other valid count than that of the heads.
            others += (n for n in arguments.values() if type(n) is int and value < n <= 64)
        else:
            others = [value / 2 or FIRST_FRACTION, 2 * value]
        if value == 0 and FRACTION.search(name):
            others = [FIRST_FRACTION]
        for other in others:
            if other and (outline := self._outline(arguments | {name: other})):
                return other, outline
        return None

    def _estimates(
        self, first: tuple[float, Outline], second: tuple[float, Outline]
    ) -> tuple[Any, Any]:
        """The live value, by the places that hold the argument, and by those that grow with it."""
        (x1, outline1), (x2, outline2) = first, second
        as_is: Counter[float] = Counter()
        in_proportion: Counter[float] = Counter()
        for place in outline1:
            found: list[Any] = [each.get(place) for each in (outline1, outline2, self.live)]
            y1, y2, live = found
            if not all(map(is_number, found)) or y1 == y2:
                continue
            if (y1, y2) == (x1, x2):
                as_is[live] += 1
                continue
            estimate = round(x1 + (live - y1) * (x2 - x1) / (y2 - y1), 9)
            if isinstance(x2, float):
                in_proportion[estimate] += 1
            elif estimate >= 0 and estimate.is_integer():
                in_proportion[int(estimate)] += 1
        return _commonest(as_is), _commonest(in_proportion)

    def _scan(self, arguments: Arguments, names: list[str], unseen: set[str]) -> Arguments | None:
        """For an integer that shows only through a formula, as an image's side in its patches."""
        self.deadline = min(self.deadline, time.process_time() + MAX_SCAN_SECONDS)
        for value in USUAL_INTEGERS:
            for name in names:
                if unseen <= {name} and self._fits(self._outline(arguments | {name: value})):
                    match = self.match
                    if self._fits(self._outline(arguments | {name: 2 * value})):
                        return None  # any value would do, so the live one cannot be known
                    self.match = match
                    return arguments | {name: value}
        return None

    def _outline(self, arguments: Arguments) -> Outline | None:
        if time.process_time() > self.deadline:
            return None
        try:
            made = self.make(**arguments)
        except (PortsError, ModelError, MemoryError):
            return None
        finally:
            self.deadline = min(self.deadline, time.process_time() + MAX_SECONDS)
        outline = self.framework.outline(made)
        if self._fits(outline):
            self.match = made
        return outline

    def _fits(self, outline: Outline | None) -> bool:
        """The live model may have gained attributes since it was made."""
        return outline is not None and outline.items() <= self.live.items()


def _commonest(votes: Counter[float]) -> float | None:
    return votes.most_common(1)[0][0] if votes else None
