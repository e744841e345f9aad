"""Where the values of a graph's tensors go, as apart from their sizes."""

from ports.graph.core import Graph, Node, Value
from ports.ops.sizes import Create, Length


def data_of(node: Node) -> list[Value]:
    """What it uses the values of."""
    return [] if isinstance(node.op, Create | Length) else node.uses


def fed_by(starts: list[Value], graph: Graph) -> set[Value]:
    """These, and all that depends on their values."""
    fed = set(starts)
    for node in graph.nodes:
        if fed.intersection(data_of(node)):
            fed.update(node.outputs)
    return fed
