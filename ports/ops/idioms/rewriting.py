"""Choosing among the rewrites that an idiom offers, and entering them in the graph."""

from collections import defaultdict
from collections.abc import Callable

from ports.graph.core import Graph, Node, Value, Weight
from ports.ops.idioms.matching import Rewrite, Rewrites, Surroundings

Idiom = Callable[[Surroundings], Rewrites]
Consumers = dict[Value, list[Node]]

MAX_DEAD_VALUES = 100  # how far to follow a value, to learn that nothing needs it


def apply_idiom(graph: Graph, idiom: Idiom) -> None:
    consumers, must_stay_bare = graph.consumers(), set[Weight]()
    while True:
        rewrites = _choose(graph, idiom, consumers, must_stay_bare)
        contested = _contested_weights(graph, rewrites)
        if not contested:
            break
        must_stay_bare |= contested
    if rewrites:
        _enter(graph, rewrites)


def _choose(
    graph: Graph, idiom: Idiom, consumers: Consumers, must_stay_bare: set[Weight]
) -> list[Rewrite]:
    chosen: dict[Value, Rewrite] = {}
    for node in graph.nodes:
        for rewrite in idiom(Surroundings(node, consumers)):
            if must_stay_bare.isdisjoint(rewrite.weights) and _is_whole(rewrite, graph, consumers):
                chosen.setdefault(rewrite.old, rewrite)
                break
    return list(chosen.values())


def _is_whole(rewrite: Rewrite, graph: Graph, consumers: Consumers) -> bool:
    """Whether nothing needs the results of its steps, once it has taken their place."""
    needed = {*graph.results, *(value for node in rewrite.nodes for value in node.uses)}
    last = rewrite.old.node
    dead = [value for node in rewrite.steps if node is not last for value in node.outputs]
    for value in dead:
        if value in needed or len(dead) > MAX_DEAD_VALUES:
            return False
        for user in consumers.get(value, []):
            if user is not last:
                dead += [output for output in user.outputs if output not in dead]
    return True


def _contested_weights(graph: Graph, rewrites: list[Rewrite]) -> set[Weight]:
    """A layer can take a weight only if all uses of the weight become calls of that layer."""
    layers: dict[Weight, set[object]] = defaultdict(set)
    replaced: set[Node] = set()
    for rewrite in rewrites:
        replaced.update(rewrite.steps)
        for weight in rewrite.weights:
            layers[weight].add(rewrite.layer)
    if not layers:
        return set()
    rest = Graph("", nodes=[node for node in graph.nodes if node not in replaced])
    used_elsewhere = set(rest.weights())
    return {weight for weight in layers if len(layers[weight]) > 1 or weight in used_elsewhere}


def _enter(graph: Graph, rewrites: list[Rewrite]) -> None:
    """Each old value stays, with a new maker, so that all that refers to it still holds."""
    instead = {rewrite.old.node: rewrite.nodes for rewrite in rewrites}
    for rewrite in rewrites:
        rewrite.nodes[-1].outputs = (rewrite.old,)
        rewrite.old.node = rewrite.nodes[-1]
    graph.nodes = [new for node in graph.nodes for new in instead.get(node, [node])]
    graph.prune()
