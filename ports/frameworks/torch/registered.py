"""The modules and functions of a model that the user has registered ports for."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from ports.frameworks.interception import intercepted
from ports.ops.custom import REGISTERED, Registration, registration_of


@contextmanager
def registered_intercepted(model: nn.Module, listener: Callable[..., Any]) -> Iterator[None]:
    """`listener(registration, module, original, *args, **kwargs)` hears of their calls.

    The model must be a copy. For a function, `module` is None.
    """
    with ExitStack() as stack:
        for function, registration in _functions(model).items():
            listen = functools.partial(listener, registration, None)
            stack.enter_context(intercepted(function, listen))
        for name, module in model.named_modules() if REGISTERED else ():
            if found := registration_of(module, name):
                listen = functools.partial(listener, found, module, module.forward)
                module.forward = functools.update_wrapper(listen, module.forward)
        yield


def _functions(model: nn.Module) -> dict[Any, Registration]:
    """Also by name, since the file that registers one may have read its module anew."""
    found = {}
    for name, registration in REGISTERED.items():
        if inspect.isfunction(registration.source):
            forwards = (type(module).forward for module in model.modules())
            named = (getattr(forward, "__globals__", {}).get(name) for forward in forwards)
            for function in filter(inspect.isfunction, (registration.source, *named)):
                if function.__code__.co_filename == registration.source.__code__.co_filename:
                    found[function] = registration
    return found
