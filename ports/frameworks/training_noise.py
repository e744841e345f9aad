"""One graph for a model that takes other steps in training, and draws random numbers in them."""

import dataclasses
from collections import Counter

from ports.frameworks.joining import Marker, UnjoinableError, join
from ports.graph.core import SIZE, Graph, Node, Origin, Unsupported, Value
from ports.ops.branch import Branch
from ports.ops.in_training import InTraining
from ports.ops.loop import Loop
from ports.ops.noise import Noise
from ports.ops.sampling import draws


def add_training_noise(inference: Graph, training: Graph) -> bool:
    """Make `inference` hold in training too. Where that cannot be done, it stays as it is."""
    if not _can_join(inference, training):
        return False
    mode, root = Value((), SIZE), Origin(inference.name, inference.name, 0, named=False)
    markers = [Node(Marker("training"), (mode,), (), root) for _ in range(2)]
    inference.nodes.insert(0, markers[0])
    training.nodes.insert(0, markers[1])
    try:
        join(inference, training, {markers[0]: False}, may_resize=False)
    except UnjoinableError:
        return False
    finally:
        inference.nodes.remove(markers[0])
    for node in inference.nodes:
        if isinstance(node.op, Branch) and node.inputs == (mode,):
            node.op, node.inputs = InTraining(node.op.then, node.op.otherwise), ()
            _move_into_its_module(node, inference, training)
            _name_as_in_training(node, inference)
            _shorten_dropout(node)
    inference.notes += training.notes
    return True


def _can_join(inference: Graph, training: Graph) -> bool:
    nodes = training.all_nodes()
    if inference.states or training.states or not any(draws(node.op) for node in nodes):
        return False
    if any(isinstance(node.op, Unsupported) for node in nodes):
        return False
    if _count_choices(training) > _count_choices(inference):  # a replay would take only one path
        return False
    # A weight that is a stock layer's in one mode cannot be a bare tensor in the other.
    weights = {*inference.weights(), *training.weights()}
    places = Counter((at.name, at.rows) for weight in weights for at in weight.root.locations)
    is_held_twice = any(count > 1 for count in places.values())
    known = inference.signature.conditions
    return not is_held_twice and all(each in known for each in training.signature.conditions)


def _count_choices(graph: Graph) -> int:
    ops = (node.op for node in graph.all_nodes())
    return sum(1 for op in ops if isinstance(op, Branch) or (isinstance(op, Loop) and op.condition))


def _move_into_its_module(node: Node, inference: Graph, training: Graph) -> None:
    """Joining put it where both of its neighbours are, which may be outside that module."""
    assert isinstance(node.op, InTraining)
    inner = [*node.op.then.nodes, *node.op.otherwise.nodes]
    paths = {tuple(scope.name for scope in each.origin.scopes) for each in inner}
    around = tuple(scope.name for scope in node.origin.scopes)
    if len(paths) != 1 or paths.pop()[: len(around)] != around:
        return
    place = inference.nodes.index(node)
    known = [*inference.nodes[max(place - 1, 0) : place + 2], *node.op.otherwise.nodes]
    by_name = {scope.name: scope for each in known for scope in each.origin.scopes}
    scopes = tuple(by_name.get(scope.name, scope) for scope in inner[0].origin.scopes)
    node.origin = dataclasses.replace(inner[0].origin, scopes=scopes)
    for scope in scopes:
        if scope in training.module_calls:  # in inference it only gives back its input
            inference.module_calls[scope] = training.module_calls[scope]


def _name_as_in_training(node: Node, graph: Graph) -> None:
    """In `z = sample if training else mean`, the result is not to be called `mean`."""
    assert isinstance(node.op, InTraining)
    for call in (graph.model_call, *graph.module_calls.values()):
        for result, noisy in zip(node.outputs, node.op.then.results, strict=True):
            call.local_names.pop(result, None)
            if noisy in call.local_names:
                call.local_names[result] = call.local_names[noisy]


def _shorten_dropout(node: Node) -> None:
    """A dropout under `if training:` is what a dropout layer is."""
    assert isinstance(node.op, InTraining)
    then, otherwise = node.op.then, node.op.otherwise
    if len(then.nodes) != 1 or otherwise.nodes:
        return
    (only,) = then.nodes
    passes_on = (list(only.inputs), list(only.outputs)) == (otherwise.results, then.results)
    if isinstance(only.op, Noise) and passes_on:
        node.op, node.inputs = dataclasses.replace(only.op, always=False), only.inputs
