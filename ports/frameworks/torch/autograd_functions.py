"""Standing before the `forward` of every `autograd.Function`, since `apply` is written in C."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.autograd import Function

Forward = Callable[..., Any]  # takes a context and the arguments, however its class splits that
Listener = Callable[[Any, Forward, tuple[object, ...]], Any]  # with the class and the arguments


@contextmanager
def forwards_intercepted(listener: Listener, is_wanted: Callable[[], bool]) -> Iterator[None]:
    """The listener runs each forward pass that `is_wanted`, with a context of its own."""
    replacements = {kind: _methods(kind, listener, is_wanted) for kind in _subclasses(Function)}
    with ExitStack() as stack:
        for kind, methods in replacements.items():
            for name, method in methods.items():
                if name in vars(kind):
                    stack.callback(setattr, kind, name, vars(kind)[name])
                else:
                    stack.callback(delattr, kind, name)
                setattr(kind, name, staticmethod(method))
        yield


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _methods(kind: Any, listener: Listener, is_wanted: Callable[[], bool]) -> dict[str, Any]:
    forward, setup_context = kind.forward, kind.setup_context

    @functools.wraps(forward)
    def with_context(*args: Any, **kwargs: Any) -> Any:
        if kwargs or not is_wanted():
            return forward(*args, **kwargs)
        return listener(kind, forward, args[1:])

    def both(context: Any, *args: Any) -> Any:
        returned = forward(*args)
        setup_context(context, args, returned)
        return returned

    @functools.wraps(forward)
    def without_context(*args: Any, **kwargs: Any) -> Any:
        if kwargs or not is_wanted():
            return forward(*args, **kwargs)
        return listener(kind, both, args)

    def set_up(*args: Any) -> None:
        if not is_wanted():
            setup_context(*args)

    if setup_context is Function.setup_context:
        return {"forward": with_context}
    return {"forward": without_context, "setup_context": set_up}
