"""Dropping steps that change nothing, and those that a module has taken before."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ports.graph.core import SIZE, Graph, Node, Op, Value
from ports.ops.elementwise import Cast, Elementwise
from ports.ops.idioms.matching import both_orders, elementwise_name, number
from ports.ops.shape import Transpose

IDEMPOTENT = ("LogicalAnd", "LogicalOr", "BitwiseAnd", "Maximum", "Minimum")
OWN_INVERSE = ("LogicalNot", "Neg")
OPPOSITES = {"Equal": "NotEqual", "NotEqual": "Equal"}


def drop_idle_steps(graph: Graph) -> None:
    _replace_results(graph, _simplified)


def drop_repeated_steps(graph: Graph) -> None:
    """Idle ones too. A repeat must be in one module's own code, so that blocks stay equal."""
    earlier: dict[Hashable, Value] = {}

    def first_result(node: Node) -> Value | None:
        if not node.op.is_pure or node.outputs[0] in graph.outputs:
            return _simplified(node)
        place = node.origin.scopes, node.origin.layer
        key = place, _key(node.op), _key(node.inputs), node.outputs[0].dtype
        return earlier.setdefault(key, _simplified(node) or node.outputs[0])

    _replace_results(graph, first_result)


def pass_on_names(graph: Graph) -> None:
    """The author's name for a transposed tensor that is gone goes to the tensor it was made of."""
    remaining = set(graph.nodes)
    for call in (graph.model_call, *graph.module_calls.values()):
        for value, name in list(call.local_names.items()):
            node = value.node
            if node and node not in remaining and isinstance(node.op, Transpose):
                call.local_names.setdefault(node.inputs[0], name)


def _simplified(node: Node) -> Value | None:
    """The value that the node merely gives again. It may also shorten the node, in place."""
    name = elementwise_name(node)
    if name in OPPOSITES and node.inputs[0].dtype == "bool" and number(node.inputs[1]) in (0, 1):
        if (name == "Equal") == bool(number(node.inputs[1])):
            return node.inputs[0]
        name = "LogicalNot"
        node.op, node.inputs = Elementwise(name), node.inputs[:1]
    if name in IDEMPOTENT:
        for kept, other in both_orders(node.inputs):
            if _chained(other, node) <= _chained(kept, node):
                return kept
    before = node.inputs[0].node if node.inputs else None
    if before is None or before.origin.scopes != node.origin.scopes:
        return None
    if name in OWN_INVERSE and before.op == node.op:
        return before.inputs[0]
    if name == "LogicalNot" and elementwise_name(before) in OPPOSITES:
        node.op, node.inputs = Elementwise(OPPOSITES[elementwise_name(before)]), before.inputs
    if isinstance(node.op, Cast) and _is_lossless_cast(before):
        if before.inputs[0].dtype == node.op.dtype:
            return before.inputs[0]
        node.inputs = before.inputs
    return None


def _chained(operand: Value, node: Node) -> set[Value]:
    """The operands of a chain of the node's op: `a` and `b` for the first of `(a & b) & c`."""
    found, pending = set[Value](), [operand]
    seen = {operand}
    while pending:
        value = pending.pop()
        maker = value.node
        if maker and maker.op == node.op and maker.origin.scopes == node.origin.scopes:
            pending += set(maker.inputs) - seen
            seen.update(maker.inputs)
        else:
            found.add(value)
    return found


def _is_lossless_cast(node: Node) -> bool:
    if not isinstance(node.op, Cast) or node.inputs[0].dtype == SIZE:
        return False
    before, after = node.inputs[0].dtype, node.op.dtype
    keeps_kind = np.dtype(before).kind == np.dtype(after).kind
    return before == "bool" or (keeps_kind and np.can_cast(before, after))


def _key(item: object) -> Hashable:
    """Equal for equal attributes, and for equal constants."""
    if isinstance(item, Value):
        array = item.constant
        return item if array is None else (array.shape, array.dtype, array.tobytes())
    if isinstance(item, Op) and item.is_pure:
        return type(item).__name__, _key(tuple(vars(item).values()))
    if isinstance(item, slice):
        return "slice", _key((item.start, item.stop, item.step))
    return tuple(map(_key, item)) if isinstance(item, tuple) else item


def _replace_results(graph: Graph, equal_value: Callable[[Node], Value | None]) -> None:
    """Where `equal_value` gives another value for a node, all that used its result uses that."""
    instead: dict[Value, Value] = {}
    for node in graph.nodes:
        if instead and not instead.keys().isdisjoint(node.uses):
            _replace_uses(node, instead)
        value = equal_value(node)
        if value and value is not node.outputs[0]:
            instead[node.outputs[0]] = value
    graph.outputs = [instead.get(value, value) for value in graph.outputs]
    for call in (graph.model_call, *graph.module_calls.values()):
        for value, name in list(call.local_names.items()):
            call.local_names.setdefault(instead.get(value, value), name)
        call.arguments = {name: instead.get(value, value) for name, value in call.arguments.items()}
    graph.prune()


def _replace_uses(node: Node, instead: dict[Value, Value]) -> None:
    node.inputs = _replaced(node.inputs, instead)
    attributes = {name: _replaced(item, instead) for name, item in vars(node.op).items()}
    node.op = dataclasses.replace(node.op, **attributes)
    for region in node.op.regions:
        region.results = [instead.get(value, value) for value in region.results]
        for inner in region.nodes:
            _replace_uses(inner, instead)


def _replaced(item: Any, instead: dict[Value, Value]) -> Any:
    if isinstance(item, Value):
        return instead.get(item, item)
    if isinstance(item, slice):
        return slice(*_replaced((item.start, item.stop, item.step), instead))
    if type(item) is tuple:
        return tuple(_replaced(part, instead) for part in item)
    return item
