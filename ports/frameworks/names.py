"""The names that a model's author gave its tensors, read from the running `forward` or `call`."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import numpy as np

from ports.graph.core import Graph, ModuleCall, Origin, Value

# Gives the tracer's record of a tensor or an open size, and None for any other object.
Identify = Callable[[Any], Any]


class CallNames:
    """Watches one call of a module or a custom layer."""

    def __init__(self, method: Any, args: Any, kwargs: dict[str, Any], identify: Identify) -> None:
        self._identify = identify
        self.watch(method)
        self._frame: FrameType | None = None
        # Records with their names, by the record's id, since an open size has no hash.
        self._locals: dict[int, tuple[Any, str]] = {}
        self._helper_locals: dict[int, tuple[Any, str]] = {}
        self._arguments = {
            name: record
            for name, item in named_arguments(method, args, kwargs).items()
            if (record := self._identified(item)) is not None
        }

    def watch(self, function: Any) -> None:
        """The one whose variables give the names."""
        self._code = getattr(inspect.unwrap(function), "__code__", None)

    def _identified(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self._identified(part) for part in item]
        if isinstance(item, dict):
            return {key: self._identified(part) for key, part in item.items()}
        return self._identify(item)

    def add_argument(self, name: str, item: Any) -> None:
        """For what the framework passes along unseen."""
        record = self._identify(item)
        if not any(record is given for given in self.arguments().values()):
            self._arguments.setdefault(name, record)

    def look(self) -> None:
        """Note the method's local variables, and those of the functions beside it that it is in."""
        frame: FrameType | None = sys._getframe(1)
        while frame and self._code:
            if frame.f_code is self._code:
                self._frame = frame
                self._note(frame, self._locals)
                return
            if frame.f_code.co_filename == self._code.co_filename:
                self._note(frame, self._helper_locals)
            frame = frame.f_back

    def finish(self) -> None:
        """A frame that has returned still holds its last assignments."""
        if self._frame:
            self._note(self._frame, self._locals)
        self._frame = None

    def _note(self, frame: FrameType, found: dict[int, tuple[Any, str]]) -> None:
        for name, item in frame.f_locals.items():
            record = self._identify(item)
            if record is not None and name.isidentifier() and name != "_":
                found.setdefault(id(record), (record, name))

    def local_names(self) -> list[tuple[Any, str]]:
        """The method's own names come first."""
        return [*self._locals.values(), *self._helper_locals.values()]

    def arguments(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for parameter, item in self._arguments.items():
            for name, record in self._opened(parameter, item):
                is_taken = name in found or (name != parameter and name in self._arguments)
                found[f"{parameter}_{name}" if is_taken else name] = record
        return found

    def _opened(self, name: str, item: Any) -> Iterator[tuple[str, Any]]:
        """A dict's items go by their keys, and a list's by the variables it is unpacked to."""
        if type(item) is dict:
            for key, part in item.items():
                yield from self._opened(key if isinstance(key, str) else f"{name}_{key}", part)
        elif type(item) is list:
            numbered = [f"{name}_{place}" for place in range(len(item))]
            names = [
                self._locals[id(part)][1] if id(part) in self._locals else fallback
                for part, fallback in zip(item, numbered, strict=True)
            ]
            if len(set(names)) < len(names):  # the variable of a loop
                names = numbered
            for part_name, part in zip(names, item, strict=True):
                yield from self._opened(part_name, part)
        elif item is not None:
            yield name, item


def named_arguments(method: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """In the order of the parameters. A decorator may take others than its signature shows."""
    try:
        return dict(inspect.signature(method).bind_partial(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        return {"inputs": args, **kwargs}


def add_module_calls(
    graph: Graph, calls: dict[Origin, CallNames], values_of: Callable[[Any], list[Value]]
) -> None:
    """Give a pruned graph its module tree. `values_of` gives what a record was read as."""
    nodes = graph.all_nodes()
    scopes = {scope for node in nodes for scope in node.origin.scopes}
    used = {*graph.inputs, *graph.outputs}
    for node in nodes:
        used.update(node.uses, node.outputs)

    def used_values(record: Any) -> Iterator[Value]:
        for value in values_of(record):
            while value not in used and value.node and value.node.op.only_relabels:
                value = value.node.inputs[0]  # it was merged with a later transpose
            if value in used:
                yield value

    for origin, names in calls.items():
        call = ModuleCall()
        for name, record in names.arguments().items():
            if values := list(used_values(record)):
                call.arguments[name] = values[0]
        for record, name in names.local_names():
            for value in used_values(record):
                if value not in call.arguments.values():
                    call.local_names.setdefault(value, name)
        if not origin.layer:
            graph.model_call = call
        elif origin in scopes:
            graph.module_calls[origin] = call


def attribute_holding(constant: np.ndarray, attributes: Iterable[tuple[str, np.ndarray]]) -> str:
    """The name of the array that a constant is, or is the start of.

    It goes by the values, since what NumPy slices or casts leaves no trace.
    """
    wanted = constant.squeeze()
    if wanted.size < 2 or wanted.dtype.kind not in "biuf":
        return ""
    for name, array in attributes:
        whole = array.squeeze()
        if whole.ndim == wanted.ndim and whole.dtype.kind in "biuf":
            start = whole[tuple(map(slice, wanted.shape))]
            with np.errstate(all="ignore"):
                if np.array_equal(start.astype(wanted.dtype), wanted):
                    return name
    return ""
