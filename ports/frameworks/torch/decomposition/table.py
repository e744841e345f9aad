"""Our own decompositions, by the name of the function that each stands for."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from ports.ops.registry import RefusedError, bound

Function = TypeVar("Function", bound=Callable[..., object])
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
# These stand for the function that the model calls, and the others for ATen's op of that name.
WHOLE: set[str] = set()


def decomposes(*names: str, whole: bool = False) -> Callable[[Function], Function]:
    """Register PyTorch code with the same results and gradients. It has a reader's parameters."""

    def register(function: Function) -> Function:
        def run(name: str, *args: Any, **kwargs: Any) -> Any:
            arguments = bound(inspect.signature(function), f"torch.{name}", args, kwargs)
            return function(*arguments.args, **arguments.kwargs)

        DECOMPOSITIONS.update({name: functools.partial(run, name) for name in names})
        WHOLE.update(names if whole else ())
        return function

    return register


def fixed(size: int) -> int:
    """For a decomposition that builds a table as long as an axis."""
    if not isinstance(size, int):
        raise RefusedError("it needs a fixed length where an axis is open")
    return size
