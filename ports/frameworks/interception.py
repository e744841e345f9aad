"""Hearing of each call of a Python function, under whatever name it was imported or stored."""

import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def _forwarding(*args: Any, _listener: Callable[..., Any], **kwargs: Any) -> Any:
    return _listener(*args, **kwargs)


@contextmanager
def intercepted(function: Any, listener: Callable[..., Any]) -> Iterator[None]:
    """This thread's calls go to `listener(original, *args, **kwargs)`.

    The function's code is swapped, since its names cannot all be found.
    """
    code, defaults, keywords = function.__code__, function.__defaults__, function.__kwdefaults__
    original = types.FunctionType(
        code, function.__globals__, function.__name__, defaults, function.__closure__
    )
    original.__kwdefaults__ = keywords
    thread = threading.get_ident()

    def listen(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return listener(original, *args, **kwargs)

    function.__kwdefaults__ = {**(keywords or {}), "_listener": listen}
    function.__code__ = _forwarding.__code__.replace(co_freevars=code.co_freevars)
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, keywords
