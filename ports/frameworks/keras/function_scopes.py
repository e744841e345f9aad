"""The calls of the user's functions become scopes in the graph, as calls of modules are."""

import dataclasses
import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from ports.codegen.names import class_name, shared_words, short_name, snake_case
from ports.frameworks.keras import layers
from ports.frameworks.keras.function_calls import FunctionCall, record_of
from ports.graph.core import Graph, ModuleCall, Node, Origin, Value

Scopes = tuple[Origin, ...]


@dataclass(eq=False)
class LayerCall:
    """One of a Functional model's own calls of a layer or an op."""

    layer: Any
    origin: Origin
    time: int
    stack: tuple[FunctionCall, ...]
    results: dict[int, Value]  # by the id of the Keras tensor


def is_watched(model: Any) -> bool:
    return any(record_of(node).time for node in _keras_nodes(model))


def add_function_scopes(graph: Graph, model: Any, around: Scopes = ()) -> None:
    """`around` ends in the call of a nested model. The graph computes what it did before."""
    calls = _layer_calls(graph, model, around)
    if not calls:
        return
    for call in calls:
        if _keras_nodes(call.layer):
            add_function_scopes(graph, call.layer, (*around, call.origin))

    values = {id(tensor): value for tensor, value in _inputs(graph, model, around)}
    for call in calls:
        values |= call.results
    inside: dict[FunctionCall, list[LayerCall]] = defaultdict(list)
    for call in calls:
        for function in call.stack:
            inside[function].append(call)
    blocks = {function: own for function, own in inside.items() if _is_block(function, own, calls)}

    # The model's own code is in the functions that make all of it, or its inputs.
    names = graph.module_calls.setdefault(around[-1], ModuleCall()) if around else graph.model_call
    for function in reversed(inside):
        if len(inside[function]) == len(calls) or function.makes_a_model:
            names.local_names = _local_names(function, values, graph.inputs) | names.local_names

    nodes = [node for node in graph.nodes if node.origin.scopes[: len(around)] == around]
    makers = _makers(nodes, calls, len(around))
    if blocks and _sort_by_time(graph, nodes, makers):
        scopes = _scopes(blocks, around)
        for function, scope in scopes.items():
            graph.module_calls[scope] = _module_call(function, values)
        paths = {node: _path(maker.stack, scopes) for node, maker in makers.items() if maker}
        _move(graph, paths, len(around))


def _keras_nodes(model: Any) -> list[Any]:
    """In the order in which a Functional model runs them. Any other layer has none."""
    stock = layers.stock_class(model)
    if stock is None or stock.__name__ != "Functional":
        return []
    by_depth = sorted(model._nodes_by_depth.items(), reverse=True)
    return [node for _, nodes in by_depth for node in nodes if not node.is_input]


def _layer_calls(graph: Graph, model: Any, around: Scopes) -> list[LayerCall]:
    """Keras's nodes, each with its call in the trace. Empty, unless they all have one."""
    traced: dict[int, list[tuple[Origin, list[Value]]]] = defaultdict(list)
    for key, (origin, results) in graph.layer_outputs.items():
        origin = origin.scopes[-1] if origin.is_scope else origin
        if origin.scopes == around and key[1] != "logits":
            traced[origin.layer].append((origin, results))
    calls = []
    for node in _keras_nodes(model):
        layer = node.operation if hasattr(node, "operation") else node.layer
        if not traced[id(layer)]:
            return []
        origin, results = traced[id(layer)].pop(0)
        pairs = zip(tf.nest.flatten(node.outputs), results, strict=False)
        by_tensor = {id(tensor): value for tensor, value in pairs if isinstance(value, Value)}
        record = record_of(node)
        calls.append(LayerCall(layer, origin, record.time, record.stack, by_tensor))
    return sorted(calls, key=lambda call: call.time)


def _inputs(graph: Graph, model: Any, around: Scopes) -> list[tuple[Any, Value]]:
    """The trace does not say what a nested model was given."""
    by_name = {} if around else {value.name: value for value in graph.inputs}
    return [(tensor, by_name[tensor.name]) for tensor in model.inputs if tensor.name in by_name]


def _is_block(function: FunctionCall, own: list[LayerCall], calls: list[LayerCall]) -> bool:
    """Not if it makes the whole model, only passes one call on, or shares weights with the rest."""
    if function.makes_a_model or len(own) == len(calls):
        return False
    parts = {(*call.stack, call)[call.stack.index(function) + 1] for call in own}
    learners = {id(call.layer) for call in own if getattr(call.layer, "weights", None)}
    is_shared = any(id(call.layer) in learners and function not in call.stack for call in calls)
    return len(parts) > 1 and not is_shared


def _makers(nodes: list[Node], calls: list[LayerCall], depth: int) -> dict[Node, LayerCall | None]:
    """The call that each node belongs to."""
    by_origin = {call.origin: call for call in calls}
    makers = {node: by_origin.get((*node.origin.scopes, node.origin)[depth]) for node in nodes}

    # The layer in a wrapper, such as Bidirectional, leads to the wrapper's result.
    leads_to = {value: call for call in reversed(calls) for value in call.results.values()}
    for node in reversed(nodes):
        is_models_own = node.origin.is_scope and len(node.origin.scopes) == depth
        if not makers[node] and not is_models_own:
            makers[node] = next(filter(None, map(leads_to.get, node.outputs)), None)
        if maker := makers[node]:
            for value in node.uses:
                leads_to.setdefault(value, maker)

    # Keras computes masks between the calls. Each stays beside the last thing that it needs.
    for node in nodes:
        if not makers[node]:
            needed = (makers.get(value.node) for value in node.uses if value.node)
            makers[node] = max(needed, key=_time, default=None)
    return makers


def _time(call: LayerCall | None) -> int:
    return call.time if call else -1


def _sort_by_time(graph: Graph, nodes: list[Node], makers: dict[Node, LayerCall | None]) -> bool:
    """Put these nodes in the user's order. False where one would then precede what it needs."""
    in_order = iter(sorted(nodes, key=lambda node: _time(makers[node])))
    result = [next(in_order) if node in makers else node for node in graph.nodes]
    to_come = set(result)
    for node in result:
        if any(value.node in to_come for value in node.uses):
            return False
        to_come.remove(node)
    graph.nodes = result
    return True


def _scopes(
    blocks: dict[FunctionCall, list[LayerCall]], around: Scopes
) -> dict[FunctionCall, Origin]:
    """Each function comes after those that call it."""
    scopes: dict[FunctionCall, Origin] = {}
    for function, own in blocks.items():
        scopes[function] = _scope(function, own, (*around, *_path(own[0].stack, scopes)))
    return scopes


def _path(stack: tuple[FunctionCall, ...], scopes: dict[FunctionCall, Origin]) -> Scopes:
    return tuple(scopes[function] for function in stack if function in scopes)


def _scope(function: FunctionCall, own: list[LayerCall], around: Scopes) -> Origin:
    """A call whose layers are `stage1_conv` and `stage1_norm` is named `stage1`."""
    prefix = shared_words({call.origin.name for call in own if call.origin.named})
    attribute = snake_case(function.name).strip("_")
    name, kind = prefix or attribute, class_name(function.name, "Block")
    return Origin(name, kind, id(function), around, named=bool(prefix), attribute=attribute)


def _module_call(function: FunctionCall, values: dict[int, Value]) -> ModuleCall:
    given = function.arguments.items()
    arguments = {name: values[id(tensor)] for name, tensor in given if id(tensor) in values}
    local_names = _local_names(function, values, [*arguments.values()])
    return ModuleCall(arguments, local_names, dict(function.settings))


def _local_names(
    function: FunctionCall, values: dict[int, Value], given: list[Value]
) -> dict[Value, str]:
    found: dict[Value, str] = {}
    for key, (_, name) in function.local_names.items():
        if key in values and values[key] not in given:
            found.setdefault(values[key], name)
    return found


def _move(graph: Graph, paths: dict[Node, Scopes], depth: int) -> None:
    """Insert each node's path into its scopes, at this depth."""

    @functools.cache  # an origin is known by its identity
    def moved(origin: Origin, path: Scopes) -> Origin:
        outer, inner = origin.scopes[:depth], origin.scopes[depth:]
        scopes = (*outer, *path, *(moved(scope, path) for scope in inner))
        attribute = origin.attribute
        if not (inner or attribute or origin.named):  # `conv2d_7` would not suit the next call
            attribute = short_name(origin.kind)
        result = dataclasses.replace(origin, scopes=scopes, attribute=attribute)
        if origin in graph.module_calls:
            graph.module_calls[result] = graph.module_calls.pop(origin)
        return result

    for node, path in paths.items():
        if path:
            node.origin = moved(node.origin, path)
