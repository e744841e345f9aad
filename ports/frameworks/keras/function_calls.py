"""Watching the user's functions while they make a Functional model, which forgets them."""

import inspect
import itertools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from ports.frameworks.construction import Settings, is_number, python_number

# Keras 3 and 2 make a `Node` for each call of a layer or an op on Keras tensors.
NODE_MODULES = ("keras.src.ops.node", "tf_keras.src.engine.node")
APPLICATIONS = ("keras.src.applications.", "tf_keras.src.applications.")
NOT_THE_USERS = {"keras", "tf_keras", "tensorflow", "ports", *sys.stdlib_module_names}
# What a function that gives back a block, as `Residual(64)` does, tends to call it.
NAMELESS = ("apply", "block", "call", "f", "fn", "inner", "layer", "wrapper")
RECORD = "_ports_record"  # the attribute that a watched node is given

_times = itertools.count(1)


@dataclass(eq=False)
class FunctionCall:
    name: str
    settings: Settings = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)  # the Keras tensors among them
    # Keras tensors with their names, by the tensor's id.
    local_names: dict[int, tuple[Any, str]] = field(default_factory=dict)
    makes_a_model: bool = False  # or the inputs of one, so it is more than a block


@dataclass(frozen=True)
class Record:
    """When a layer was called, and in which of the user's functions, from the outermost."""

    time: int = 0
    stack: tuple[FunctionCall, ...] = ()


def record_of(node: Any) -> Record:
    """An empty one for a node that was made before the watch began."""
    return getattr(node, RECORD, Record())


def watched(make: Callable[[], Any]) -> Any:
    """The model that `make` gives, in which each node has a `Record`."""
    watcher = _Watcher(sys._getframe())
    with ExitStack() as patches:
        for module in filter(None, map(sys.modules.get, NODE_MODULES)):
            patches.callback(setattr, module.Node, "__init__", module.Node.__init__)
            module.Node.__init__ = watcher.recording(module.Node.__init__)
        model = make()
    watcher.finish()
    return model


class _Watcher:
    def __init__(self, outside: FrameType) -> None:
        self._outside = outside
        self._calls: dict[FrameType, FunctionCall] = {}

    def recording(self, initialize: Callable[..., None]) -> Callable[..., None]:
        def record(node: Any, *args: Any, **kwargs: Any) -> None:
            initialize(node, *args, **kwargs)
            setattr(node, RECORD, Record(next(_times), self._stack(node)))

        return record

    def finish(self) -> None:
        """A frame that has returned still holds its last assignments."""
        for frame, call in self._calls.items():
            _note_locals(frame, call)
        self._calls.clear()

    def _stack(self, node: Any) -> tuple[FunctionCall, ...]:
        frames, frame = list[FrameType](), inspect.currentframe()
        while frame and frame is not self._outside:
            frames.insert(0, frame)
            frame = frame.f_back
        in_application = any(_module(frame).startswith(APPLICATIONS) for frame in frames)
        stack: list[FunctionCall] = []
        for frame in filter(_is_users_function, frames):
            if frame not in self._calls:
                self._calls[frame] = _begun(frame, _title(frame, frames))
            call = self._calls[frame]
            call.makes_a_model |= node.is_input or in_application
            _note_locals(frame, call)
            stack.append(call)
        return tuple(stack)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_users_function(frame: FrameType) -> bool:
    """Lambdas and comprehensions have no name, and a layer is a scope already."""
    if _module(frame).partition(".")[0] in NOT_THE_USERS or frame.f_code.co_name.startswith("<"):
        return False
    return not hasattr(type(frame.f_locals.get("self")), "add_weight")


def _title(frame: FrameType, running: list[FrameType]) -> str:
    """In `Block(64)(x)`, what runs is `Block.__call__`, or a function that `Block` gave back."""
    *outer, name = frame.f_code.co_qualname.split(".")
    if name == "__call__" and outer:
        return outer[-1]
    if outer[-1:] == ["<locals>"] and name in NAMELESS:
        has_returned = all(other.f_code.co_name != outer[-2] for other in running)
        return outer[-2] if has_returned else name
    return name


def _begun(frame: FrameType, name: str) -> FunctionCall:
    """Before its first layer has given a result, its parameters still hold its tensors."""
    call, given = FunctionCall(name), inspect.getargvalues(frame)
    for parameter in (*given.args, *frame.f_code.co_freevars):
        item = given.locals.get(parameter)
        if is_number(item):
            call.settings[parameter] = python_number(item)
        elif _is_tensor(item):
            call.arguments[parameter] = item
    return call


def _note_locals(frame: FrameType, call: FunctionCall) -> None:
    for name, item in frame.f_locals.items():
        if _is_tensor(item) and name != "_":
            call.local_names.setdefault(id(item), (item, name))


def _is_tensor(item: object) -> bool:
    return type(item).__name__ == "KerasTensor"
