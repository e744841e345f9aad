"""All that Python holds between two turns: variables, attributes, and what is inside them.

If that is the same after two turns in a row, but for which turn made its tensors, then every later
turn does as the second of them.
"""

import contextlib
import inspect
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from ports.frameworks.torch.events import Ref
from ports.frameworks.torch.guards import LIBRARIES
from ports.frameworks.torch.lengths import Length, Symbol
from ports.frameworks.torch.loops.steps import Steps
from ports.frameworks.torch.loops.turns import Path, PythonLoop, atoms

LENGTH, LIST_LENGTH, ITERATOR = "<length>", "<length of a list>", "<iterator>"
MAX_DEPTH = 60
PLAIN = (int, float, complex, str, bytes, range, slice, frozenset, np.generic)


def held_by(
    frames: Sequence[FrameType], model: nn.Module, identify: Callable[[object], object]
) -> dict[Path, Any]:
    """Each leaf by its path. `identify` gives the tracer's record of a tensor."""
    found: dict[Path, Any] = {}
    seen: set[int] = set()

    def add(path: Path, item: Any, around: tuple[int, ...] = ()) -> None:
        if isinstance(item, torch.Tensor | Symbol):
            record = identify(item)
            found[path] = id(item) if record is None else record
        elif item is None or isinstance(item, PLAIN):
            found[path] = repr(item)
        elif isinstance(item, np.ndarray):
            found[path] = hash(item.tobytes())
        elif isinstance(item, Iterator):
            found[path] = ITERATOR
        elif len(path) < MAX_DEPTH and id(item) not in around and not isinstance(item, Steps):
            is_container = isinstance(item, list | tuple | deque | dict | set)
            if is_container:
                found[*path, LIST_LENGTH if type(item) is list else LENGTH] = len(item)
            if is_container or id(item) not in seen:
                seen.add(id(item))
                for name, part in _parts(item):
                    add((*path, name), part, (*around, id(item)))

    for frame in frames:
        for name, item in (_globals_of(frame.f_code, frame.f_globals) | frame.f_locals).items():
            if name.isidentifier():  # a comprehension has our own iterator under another name
                add((name,), item)
    add(("the model",), model)
    return found


def _parts(item: Any) -> list[tuple[object, Any]]:
    if isinstance(item, dict):
        return [(key if type(key) is str else repr(key), part) for key, part in item.items()]
    if isinstance(item, list | tuple | deque):
        return list(enumerate(item))
    if inspect.ismethod(item):
        return [("self", item.__self__), ("function", item.__func__)]
    if inspect.isfunction(item):
        return _named_by(item)
    if inspect.ismodule(item):
        return [(name, part) for name, part in vars(item).items() if type(part) in (int, float)]
    kind = item if inspect.isclass(item) else type(item)
    own = [*getattr(item, "__dict__", {}).items()] if kind is not item else []
    if _is_users(kind):
        slots = [name for name, part in vars(kind).items() if inspect.ismemberdescriptor(part)]
        own += [(name, getattr(item, name, None)) for name in slots]
        own += [("class", kind)] if kind is not item else vars(kind).items()
    elif not isinstance(item, nn.Module) and kind.__module__ != "types":
        return []  # a library's own, such as a logger
    return [(name, part) for name, part in own if not name.startswith("__") and "_hook" not in name]


def _is_users(kind: type) -> bool:
    functions = filter(inspect.isfunction, vars(kind).values())
    is_standard = kind.__module__.partition(".")[0] in (*sys.stdlib_module_names, "numpy")
    return not is_standard and not any(map(_is_of_a_library, functions))


def _is_of_a_library(function: Any) -> bool:
    return function.__code__.co_filename.startswith(LIBRARIES)


def _named_by(function: Any) -> list[tuple[object, Any]]:
    if _is_of_a_library(function):
        return []
    found = _globals_of(function.__code__, function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not assigned yet
            found[name] = cell.cell_contents
    return [*found.items(), ("defaults", function.__defaults__)]


def _globals_of(code: CodeType, namespace: dict[str, Any]) -> dict[str, Any]:
    return {name: namespace[name] for name in code.co_names if name in namespace}


def growing_lists(loop: PythonLoop) -> list[str]:
    """The variables whose length changed in the last turn that was watched."""
    before, after = loop.held[-2:]
    return [
        str(path[0])
        for path in after
        if path[1:] == (LIST_LENGTH,) and path in before and before[path] != after[path]
    ]


def check_repeats(loop: PythonLoop, growing: list[str]) -> None:
    before, after = loop.held[-2:]
    now = len(loop.held) - 2  # the turn between the two
    for path in dict.fromkeys([*before, *after]):
        old, new = before.get(path), after.get(path)
        if path[0] in growing and (isinstance(new, Ref) or path[1:] == (LIST_LENGTH,)):
            continue
        name = ".".join(str(part) for part in path if part not in (LENGTH, LIST_LENGTH, "_modules"))
        if new is ITERATOR:
            loop.refuse(f"{name} is an iterator, which may give anything later")
        pairs = itertools.zip_longest(atoms(old), atoms(new))
        if not all(_is_counterpart(loop, a, b, now) for a, b in pairs):
            loop.refuse(
                f"{name} changes from turn to turn",
                "Only tensors may. Count with the loop's own index, and append to a local list.",
            )


def _is_counterpart(loop: PythonLoop, old: object, new: object, now: int) -> bool:
    if old is new:
        return True
    if isinstance(old, Ref) and isinstance(new, Ref) and loop.turn_of(new) is None:
        # Each was made outside PyTorch, as from a NumPy array.
        return old.array is not None and np.array_equal(old.array, new.array, True)  # type: ignore[arg-type]
    if isinstance(new, Ref) or Length in (type(old), type(new)):
        label = loop.label(new, now)
        return label is not None and label == loop.label(old, now - 1)
    return old == new
