"""A function of tensors, such as a loss, read as a model is."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ports.errors import PortsError
from ports.frameworks.torch import paths
from ports.frameworks.torch.run import Source
from ports.graph.core import Graph, Value
from ports.graph.formulas import Axis
from ports.graph.signature import Shapes
from ports.graph.training import UnportableError, refuse_as_function
from ports.ops.idioms import recognise_idioms

TENSORS = "tensors"  # what a parameter is called that has no name of its author's


def read_function(
    function: Callable[..., Any], inputs: list[Value], title: str, written: Any = None
) -> Graph:
    """`function` takes a tensor for each of `inputs`, whose `examples` are sizes that it takes.

    Its variables get the names that they have in `written`, the user's function that it calls.
    `title` is its name in the `UnportableError` that this may raise, such as "the loss dice".
    """
    source = as_source(lambda _, *tensors: function(*tensors), inputs, written or function)
    with reading(title):
        graph = paths.read_every_path(source, attempts(inputs))
    refuse_as_function(graph, title)
    if graph.notes:
        raise UnportableError(f"{title} has no exact port: {graph.notes[0].message}")
    finish(graph, inputs)
    return graph


@contextmanager
def reading(title: str) -> Iterator[None]:
    try:
        yield
    except PortsError as error:
        raise UnportableError(f"{title} cannot be read: {error.args[0]}") from error


def attempts(inputs: list[Value]) -> list[list[Shapes]]:
    return [[shapes] for shapes in zip(*(value.examples for value in inputs), strict=True)]


def finish(graph: Graph, inputs: list[Value]) -> None:
    """Each input gets its author's name for it, or else keeps the one that it was given."""
    authors = {value: name for name, value in graph.model_call.arguments.items()}
    for value, given in zip(graph.inputs, inputs, strict=True):
        name = authors.get(value, TENSORS)
        value.name = given.name if name.startswith(TENSORS) else name
    recognise_idioms(graph)


def as_source(
    function: Callable[..., Any], inputs: list[Value], written: Any, held: nn.Module | None = None
) -> Source:
    """A model whose call is the function's. That gets the tracer's copy of `held` first."""

    class Function(nn.Module):
        def forward(self, *tensors: Any) -> Any:
            return function(self._modules.get("held"), *tensors)

    written = written.forward if isinstance(written, nn.Module) else written
    signature = inspect.signature(Function.forward)
    vars(Function.forward).update(__wrapped__=written, __signature__=signature)
    module = Function()
    module.add_module("held", held)
    source = Source(module, inputs)
    source.inputs = _with_shared_axes(inputs)
    return source


def _with_shared_axes(inputs: list[Value]) -> list[Value]:
    """Open axes that have the same length in every example are one."""
    axes: dict[tuple[int, ...], Axis] = {}
    found = []
    for place, value in enumerate(inputs):
        lengths = enumerate(zip(value.shape, zip(*value.examples, strict=True), strict=True))
        own = tuple(
            None if size else axes.setdefault(each, Axis(place, axis))
            for axis, (size, each) in lengths
        )
        found.append(dataclasses.replace(value, node=None, axes=own))
    return found
