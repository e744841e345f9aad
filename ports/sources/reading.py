"""From an opened model to its graph."""

from contextlib import suppress
from typing import Any

from ports.errors import PortsError
from ports.framework import Framework
from ports.graph.core import Graph, signature_taking
from ports.graph.signature import FIX_THE_SIZE, Signature
from ports.sources.given import Given
from ports.sources.sizes import for_tracing


def graph_of(source: Any, given: Given) -> Graph:
    if source.framework is Framework.KERAS:
        graph = _keras_graph(source, given)
        if graph.signature.unfollowed:
            raise PortsError(graph.signature.unfollowed, FIX_THE_SIZE)
        return graph
    from ports.frameworks.torch.read import read

    return read(source, for_tracing(source.inputs, given))


def _keras_graph(source: Any, given: Given) -> Graph:
    from ports.frameworks.keras.read import read

    for series in for_tracing(source.inputs, given):  # a branch may hold at the first size only
        graph = read(source, next(series))
        if not graph.signature.unfollowed:
            break
    return graph


def outline_of(source: Any, given: Given) -> Graph:
    """The graph, by which suitable inputs are chosen; where it cannot be read, its signature."""
    if source.framework is Framework.ONNX:
        return Graph("", source.inputs, signature=signature_of(source, given))
    try:
        return graph_of(source, given)
    except PortsError:
        return Graph(source.name, source.inputs, signature=signature_of(source, given))


def signature_of(source: Any, given: Given) -> Signature:
    """Also for a model whose ops cannot be read. One that cannot be traced has only its inputs."""
    with suppress(PortsError):
        if source.framework is Framework.TORCH:
            from ports.frameworks.torch.read import read_signature

            return read_signature(source, for_tracing(source.inputs, given))
        if source.framework is Framework.KERAS:
            return _keras_graph(source, given).signature
    return signature_taking(source.inputs)
