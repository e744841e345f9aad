"""From an opened model to its graph."""

from typing import Any

from ports.errors import PortsError
from ports.graph.core import Graph
from ports.graph.signature import Signature
from ports.sources.given import Given
from ports.sources.sizes import for_tracing


def graph_of(source: Any, given: Given) -> Graph:
    if source.framework == "Keras":
        from ports.frameworks.keras.read import read

        return read(source)
    from ports.frameworks.torch.read import read as read_torch

    return read_torch(source, for_tracing(source.inputs, given))


def outline_of(source: Any, given: Given) -> Graph:
    """The graph, by which suitable inputs are chosen; where it cannot be read, only its inputs."""
    if source.framework == "onnxruntime":
        return Graph("", source.inputs)
    try:
        return graph_of(source, given)
    except PortsError:
        return Graph(source.name, source.inputs)


def signature_of(source: Any, given: Given) -> Signature:
    """Also for a model whose ops cannot be read."""
    return outline_of(source, given).signature
