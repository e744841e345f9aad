"""From an opened model to its graph."""

from contextlib import suppress

from ports.errors import PortsError
from ports.framework import Framework
from ports.frameworks.adapter import ADAPTERS
from ports.frameworks.source import Source
from ports.graph.core import Graph, signature_taking
from ports.graph.formulas import BATCH, Formula
from ports.graph.signature import Condition, Signature
from ports.sources.given import Given
from ports.sources.sizes import for_tracing


def graph_of(source: Source, given: Given, every_path: bool = False) -> Graph:
    adapter = ADAPTERS[source.framework]
    read = adapter.read_every_path if every_path else adapter.read_graph
    graph = read(source, for_tracing(source.inputs, given))
    if batch := graph.signature.batch:
        why = "its state has that many rows" if source.state else "its first axis is no open batch"
        fixed = Condition.that(Formula.of(BATCH), "==", batch, why)
        graph.signature.conditions.append(fixed)
    return graph


def outline_of(source: Source, given: Given) -> Graph:
    """The graph, by which suitable inputs are chosen; where it cannot be read, its signature."""
    if source.framework is Framework.ONNX:
        return Graph("", source.inputs, signature=signature_of(source, given))
    try:
        return graph_of(source, given)
    except PortsError:
        return Graph(source.name, source.inputs, signature=signature_of(source, given))


def signature_of(source: Source, given: Given) -> Signature:
    """Also for a model whose ops cannot be read. One that cannot be traced has only its inputs."""
    if adapter := ADAPTERS.get(source.framework):
        with suppress(PortsError):
            return adapter.read_signature(source, for_tracing(source.inputs, given))
    return signature_taking(source.inputs)
