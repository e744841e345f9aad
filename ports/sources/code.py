"""A model that is named as `file.py:name`."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from ports.errors import PortsError
from ports.framework import Framework
from ports.frameworks import user_code
from ports.frameworks.adapter import ADAPTERS, as_model
from ports.frameworks.opened import Opened

FRAMEWORKS = {
    "torch": Framework.TORCH,
    "keras": Framework.KERAS,
    "tf_keras": Framework.KERAS,
    "tensorflow": Framework.KERAS,
}

Arguments = Mapping[Framework, dict[str, Any]]  # for code that makes a model, by its framework


def open_code(reference: str, arguments: Arguments, flag: str) -> Opened:
    module, item = user_code.look_up(reference)
    if not (inspect.isclass(item) or inspect.isroutine(item)):
        is_shared = module.__name__ == reference.rpartition(":")[0]
        return Opened(as_model(item), trained=False, shared=is_shared)

    # Which framework's arguments are meant for a function shows only in the model that it makes.
    choices = [arguments[_likely_framework(module, item)]]
    for other in arguments.values():
        if other not in choices:
            choices.append(other)
    failures = []

    def make(**keywords: Any) -> Any:
        return as_model(user_code.call(reference, item, keywords, flag))

    for chosen in choices:
        try:
            model = _watched(functools.partial(make, **_with_new_lists(chosen)))
            opened = Opened(model, trained=False, maker=item, make_again=make, args=chosen)
        except PortsError as failure:
            failures.append(failure)
            continue
        if arguments.get(opened.framework, {}) == chosen:
            return opened
    if failures:
        raise failures[0]
    raise PortsError(f"{reference} makes models of both frameworks.")


def _watched(make: Callable[[], Any]) -> Any:
    """A model forgets how it was made, and making a big one again is dear."""
    for library in ("torch", "tensorflow"):
        if library in sys.modules:
            make = functools.partial(ADAPTERS[FRAMEWORKS[library]].construction().watched, make)
    return make()


def _with_new_lists(item: Any) -> Any:
    """A constructor may change a list that it is given, which is needed again."""
    if type(item) is dict:
        return {key: _with_new_lists(value) for key, value in item.items()}
    return [_with_new_lists(value) for value in item] if type(item) is list else item


def _likely_framework(module: ModuleType, maker: object) -> Framework:
    names = [base.__module__ for base in getattr(maker, "__mro__", ())]
    names += (used.__name__ for used in vars(module).values() if inspect.ismodule(used))
    for name in names:
        if framework := FRAMEWORKS.get(name.partition(".")[0]):
            return framework
    return Framework.TORCH
