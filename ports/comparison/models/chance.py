"""The comparer's view of a model that draws random numbers in its own code."""

from ports.graph.core import Graph, Unsupported, Value
from ports.graph.rewiring import rewire
from ports.ops.in_training import InTraining
from ports.ops.sampling import Random
from ports.report.causes import Cause


def unread_in_training(graph: Graph) -> set[int]:
    """The layers, as in `Origin.layer`, of which the graph has only the steps in inference."""
    names = {note.layer for note in graph.notes if note.cause is Cause.TRAINING_BRANCH}
    return {node.origin.layer for node in graph.nodes if node.origin.name in names} - {0}


def leave_out_chance(graph: Graph) -> list[str]:
    """A draw in inference becomes a step that cannot be run, and noise for training goes.

    Gives the layers that had such noise.
    """
    nodes, graph.nodes = graph.nodes, []
    in_inference: dict[Value, Value] = {}
    for node in nodes:
        rewire(node, in_inference)
        if isinstance(node.op, InTraining):
            graph.nodes += node.op.otherwise.nodes
            in_inference |= zip(node.outputs, node.op.otherwise.results, strict=True)
        else:
            graph.nodes.append(node)
    graph.outputs = [in_inference.get(value, value) for value in graph.outputs]
    for node in graph.nodes:
        if isinstance(node.op, Random):
            node.op = Unsupported("it draws random numbers")
    if in_inference:
        graph.prune()
    return [node.origin.name for node in nodes if isinstance(node.op, InTraining)]
