"""A custom module that does nothing but one idiom is that idiom's layer."""

from collections import Counter, defaultdict

from ports.graph.core import Graph, Node
from ports.ops.activation import Activation
from ports.ops.dense import Dense, Embedding
from ports.ops.norm import LayerNorm

LAYERS = (Activation, Dense, Embedding, LayerNorm)


def replace_by_layers(graph: Graph, recognised: set[Node]) -> None:
    """The node leaves the module's scope, and takes its name and its place in the parent."""
    steps_in_call = Counter(call for node in graph.nodes for call in node.origin.scopes)
    nodes_of_module: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for call in node.origin.scopes:
            nodes_of_module[call.layer].append(node)

    for module, nodes in nodes_of_module.items():
        calls = [node.origin.scopes[-1] for node in nodes]
        is_all_it_does = all(call.layer == module and steps_in_call[call] == 1 for call in calls)
        is_one_layer = len({node.origin.layer for node in nodes}) == 1
        is_idiom = all(node in recognised and isinstance(node.op, LAYERS) for node in nodes)
        if is_all_it_does and is_one_layer and is_idiom:
            for node, call in zip(nodes, calls, strict=True):
                node.origin = call
                graph.module_calls.pop(call, None)
