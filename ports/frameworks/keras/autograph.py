"""Python's own `if`, `while` and `for` on tensors and open sizes, in a Keras layer.

A trace cannot follow them. AutoGraph rewrites them as `cond` and `while_loop`, which it can. That
costs the names of the layer's variables, so it is done only for the layers that need it.
"""

import functools
import inspect
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import tensorflow as tf

from ports.errors import PortsError
from ports.frameworks.keras import layers
from ports.frameworks.keras.names import has_own_call
from ports.frameworks.keras.open_sizes import SizeTensor
from ports.graph.core import Graph, Unsupported

ASSERTIONS = tf.autograph.experimental.Feature.ASSERT_STATEMENTS
NO_INTEGER = f"'{SizeTensor.__name__}' object cannot be interpreted as an integer"


def read_every_path(model: Any, read: Callable[[], Graph]) -> Graph:
    own = [layer for layer in layers.operations(model) if has_own_call(layer)]
    rewritten: list[Any] = []
    graph = _read_rewriting(read, own, rewritten)
    places = [condition.place for condition in graph.signature.conditions]
    on_sizes = [layer for layer in own if any(_holds(layer, place) for place in places)]
    if on_sizes:
        # Where the other side cannot be ported, the condition stays, and the port raises there.
        with suppress(PortsError):
            both = _read_rewriting(read, own, [*rewritten, *on_sizes])
            is_whole = not any(isinstance(node.op, Unsupported) for node in both.all_nodes())
            if is_whole and set(both.notes) <= set(graph.notes):
                return both
    return graph


def _read_rewriting(read: Callable[[], Graph], own: list[Any], rewritten: list[Any]) -> Graph:
    """Adds each layer that turns out to need it to `rewritten`."""
    while True:
        try:
            with layers.patched([*map(_rewriting, rewritten)]):
                return read()
        except PortsError as error:
            layer = _layer_that_asked(error, own)
            if layer is None or any(layer is other for other in rewritten):
                raise
            rewritten.append(layer)


def _rewriting(layer: Any) -> layers.Patch:
    @functools.wraps(layer.call)
    def call(*args: Any, **kwargs: Any) -> Any:
        rewritten = tf.autograph.to_graph(
            type(layer).call, experimental_optional_features=ASSERTIONS
        )
        return rewritten(layer, *args, **kwargs)

    return layer, "call", call


def _layer_that_asked(error: BaseException | None, own: list[Any]) -> Any:
    """The innermost one, if the error is that Python asked for a symbolic tensor's values."""
    while error and not _asks_for_values(error):
        error = error.__cause__
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if error else []
    owners = (frame.f_locals.get("self") for frame in reversed(frames))
    return next((owner for owner in owners if any(owner is layer for layer in own)), None)


def _asks_for_values(error: BaseException) -> bool:
    """As `if` does, and `range` of a size. Python gives the latter no error of its own."""
    counts = isinstance(error, TypeError) and NO_INTEGER in str(error)
    return counts or isinstance(error, tf.errors.OperatorNotAllowedInGraphError)


def _holds(layer: Any, place: str) -> bool:
    """Whether that file and line are in one of its methods."""
    file, _, line = place.rpartition(":")
    classes = [
        kind for kind in type(layer).__mro__ if not layers.STOCK_MODULES.match(kind.__module__)
    ]
    methods = (item for kind in classes for item in vars(kind).values() if inspect.isfunction(item))
    codes = (inspect.unwrap(method).__code__ for method in methods)
    return line.isdigit() and any(
        code.co_filename == file and int(line) in (number for *_, number in code.co_lines())
        for code in codes
    )
