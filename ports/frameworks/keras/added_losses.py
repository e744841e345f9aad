"""What a model's layers add to its loss, by `add_loss` and by activity regularisers."""

from collections.abc import Callable, Iterator
from typing import Any

from ports.frameworks.keras.trace import Trace
from ports.graph.core import Graph, Node, Note, Region, Unsupported, Value, walk
from ports.ops.added_loss import AddLoss
from ports.report.causes import Cause


def can_be_read(inference: Trace, training: Trace, operations: list[Any]) -> bool:
    """All of them or none: a small term that was left out would pass any check."""
    layers = [added.layer for added in training.added_losses]
    regularised = {item.name for item in operations if getattr(item, "activity_regularizer", None)}
    is_plain = all(
        getattr(added.tensor, "graph", None) is trace.graph and not added.is_distributed
        for trace in (inference, training)
        for added in trace.added_losses
    )
    in_either_mode = layers == [added.layer for added in inference.added_losses]
    return is_plain and in_either_mode and regularised <= {*layers}


def enter(graph: Graph, trace: Trace, value_of: Callable[[Any], Value]) -> None:
    """An `AddLoss` node follows each term, unless one of them has no port."""
    terms = [value_of(added.tensor) for added in trace.added_losses]
    needed = Region(graph.nodes, terms).needs(terms)
    nodes = [node for node in graph.nodes if needed.intersection(node.outputs)]
    if any(isinstance(node.op, Unsupported) for node in walk(nodes)):
        return
    if any(term.node is None for term in terms):
        return
    for term in terms:
        assert term.node
        result = Value(())
        result.node = Node(AddLoss(), (term,), (result,), term.node.origin)
        graph.nodes.insert(graph.nodes.index(term.node) + 1, result.node)
        graph.added_losses.append(result)


def notes(trace: Trace) -> Iterator[Note]:
    """They stand unless a `training.py` carries the terms."""
    fix = "Add that to the port by hand."
    for added in trace.added_losses:
        yield Note(Cause.EXTRA_LOSS, added.origin.name, "It adds a term to the loss.", fix)
