"""A function of tensors, such as a loss or a schedule, read as a model is."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ports.errors import PortsError
from ports.frameworks.keras import autograph, read
from ports.frameworks.keras.names import AUTHORS_FUNCTION
from ports.frameworks.keras.run import Source
from ports.graph.core import Graph, Value
from ports.graph.training import UnportableError, refuse_as_function
from ports.ops.idioms import recognise_idioms


def read_function(
    keras: ModuleType,
    function: Callable[..., Any],
    inputs: list[Value],
    title: str,
    written: Callable[..., Any] | None = None,
    model: Any = None,
) -> Graph:
    """`function` takes a tensor for each of `inputs`, which may be scalars.

    Its variables get the names that they have in `written`, the user's function that it calls.
    `title` is its name in the `UnportableError` that this may raise, such as "the loss dice".
    The layers of a `model` that it calls are read as they are in that model.
    """
    source = as_source(keras, function, inputs, written)
    if model is not None:
        source.model.model = model
    try:
        graph = autograph.read_every_path(source.model, lambda: read.read(source))
    except PortsError as error:
        why = error.args[0].partition("cannot be traced: ")[2] or error.args[0]
        raise UnportableError(f"{title} cannot be read: {why}") from error
    refuse_as_function(graph, title)
    recognise_idioms(graph)
    return graph


def as_source(
    keras: ModuleType,
    function: Callable[..., Any],
    inputs: list[Value],
    written: Callable[..., Any] | None = None,
) -> Source:
    """A model without weights, whose call is that of the function."""

    class Function(keras.Model):  # type: ignore[name-defined]
        def call(self, tensors: Any) -> Any:
            return function(*tensors) if isinstance(tensors, list) else function(tensors)

    model: Any = Function(name="function", autocast=False)
    vars(model).update({"built": True, AUTHORS_FUNCTION: written or function})
    return Source(model, inputs, closes_axes=False)
