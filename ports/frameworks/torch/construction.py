"""How a PyTorch model was made. A module forgets its arguments, so its construction is watched."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch import nn

from ports.frameworks.construction import Outline, Settings, numbers_in, settings_among
from ports.frameworks.torch.copies import Detaching
from ports.frameworks.torch.draws import DrawListener
from ports.frameworks.torch.load import unwrapped
from ports.graph.core import Graph, Origin

PLUMBING: tuple[str, ...] = ()
# The records are attributes of the module, so that its copies have them too.
SETTINGS, DRAWS = "_ports_settings", "_ports_draws"


def is_stock(model: nn.Module) -> bool:
    return type(model).__init__.__module__.startswith("torch.nn.")


def make_like(model: nn.Module, /, **arguments: object) -> nn.Module:
    return type(model)(**arguments)


def copied(arguments: dict[str, Any]) -> dict[str, Any]:
    with Detaching():
        return copy.deepcopy(arguments)


def watched(make: Callable[[], Any]) -> Any:
    """The model that `make` gives, in which each module has a record of how it was made."""
    with _recording_settings(), DrawListener() as listener:
        model = make()
    if not isinstance(model, nn.Module):
        return model
    for module in model.modules():
        vars(module)[DRAWS] = {
            name: listener.checked_draw(parameter)
            for name, parameter in module.named_parameters(recurse=False)
            if not nn.parameter.is_lazy(parameter)
        }
    return unwrapped(model)


@contextmanager
def _recording_settings() -> Iterator[None]:
    """Every constructor calls `Module.__init__`, which then finds the arguments on the stack."""
    original = nn.Module.__init__

    def record(module: nn.Module, *args: object, **kwargs: object) -> None:
        original(module, *args, **kwargs)
        given = _constructor_locals(module, sys._getframe(1))
        vars(module)[SETTINGS] = settings_among(type(module), given)

    nn.Module.__init__ = record  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        nn.Module.__init__ = original  # type: ignore[method-assign]


def _constructor_locals(module: nn.Module, frame: FrameType | None) -> dict[str, Any]:
    code = getattr(inspect.unwrap(type(module).__init__), "__code__", None)
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}


def building_quickly() -> AbstractContextManager[None]:
    return nullcontext()  # a module has its weights from the start


def without_values() -> torch.device:
    return torch.device("meta")


def recorded_arguments(model: nn.Module) -> dict[str, Any]:
    return dict(vars(model).get(SETTINGS, {}))


def outline(model: nn.Module) -> Outline:
    found: Outline = {("distinct parameters",): str(len(list(model.parameters())))}
    for path, module in model.named_modules(remove_duplicate=False):
        tensors = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        found[path, "class"] = type(module).__qualname__
        found[path, "members"] = frozenset([*tensors, *module._modules])
        found[path, "length"] = len(module._modules)
        for name, tensor in (tensors | dict(module.named_buffers(recurse=False))).items():
            if not nn.parameter.is_lazy(tensor):
                found.update(numbers_in((path, name, "shape"), tuple(tensor.shape)))
        for name, value in vars(module).items():
            found.update(numbers_in((path, name, "value"), value))
            if name.startswith("_") or name == "training":
                continue
            if isinstance(value, bool | str):
                found[path, name, "value"] = str(value)
            elif inspect.isroutine(value):
                found[path, name, "value"] = value.__name__
    return found


def knows_its_functions(model: nn.Module) -> bool:
    return False


def add_function_scopes(graph: Graph, model: nn.Module) -> None:
    """Only modules join a PyTorch model's layers, and they are scopes already."""


def knows_its_settings(model: nn.Module) -> bool:
    return SETTINGS in vars(model)


def settings_of(model: nn.Module) -> dict[str | int, Settings]:
    return {
        path: vars(module).get(SETTINGS) or settings_among(type(module), vars(module))
        for path, module in model.named_modules()
    }


def key_of(scope: Origin) -> str:
    return scope.name
