"""From a graph's nodes to steps. All calls of one module take their tensors in one layout, so that
they come out alike, and share a class."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress

from ports.codegen.emitter import Emitter
from ports.codegen.plan import Border, LayoutConflictError, Orders, Placement, Plan
from ports.codegen.spans import CONTAINERS
from ports.errors import PortsError
from ports.graph.core import Graph, Node, Origin, Value, Weight


def planned(graph: Graph, lower: Callable[[Plan], None]) -> Plan:
    """`lower` fills a plan, by way of `emit`."""
    plan = _without_conflict(graph, lower, {})
    if all(len(seen) == 1 for seen in plan.seen_orders.values()):
        return plan
    # The first call often differs from the rest, so of equally common orders the last wins.
    usual = {
        border: max(reversed(seen), key=seen.__getitem__)
        for border, seen in plan.seen_orders.items()
    }
    return _without_conflict(graph, lower, usual)


def _without_conflict(
    graph: Graph, lower: Callable[[Plan], None], orders: dict[Border, Orders]
) -> Plan:
    """Flatten goes into the dense kernels, unless a shared kernel would then have two forms."""
    with suppress(LayoutConflictError):
        lower(plan := Plan(graph, border_orders=orders))
        return plan
    try:
        lower(plan := Plan(graph, absorb_flatten=False, border_orders=orders))
    except LayoutConflictError as conflict:
        raise PortsError(f"{conflict} shares a weight that would need two forms.") from None
    return plan


def emit(plan: Plan, nodes: Iterable[Node], emitter: type[Emitter]) -> None:
    nodes = list(nodes)
    is_step = plan.graph.step is not None and nodes == plan.graph.step.nodes
    entering = _entering_values(plan.graph.step if plan.graph.step and is_step else plan.graph)
    for node in nodes:
        if node in plan.fused:
            continue
        for scope in node.origin.scopes:
            if values := entering.pop(scope, None):
                _enter(emitter(plan, Origin("", "", -1, scope.scopes, False)), scope, list(values))
        emitter(plan, node.origin, node).emit()


def _entering_values(graph: Graph) -> dict[Origin, dict[Value, None]]:
    """For each call of a module with weights, the tensors from outside that have a layout."""
    layers = (node for node in graph.nodes if any(isinstance(p, Weight) for p in node.op.parts()))
    modules = {
        scope for node in layers for scope in node.origin.scopes if scope.kind not in CONTAINERS
    }
    found: dict[Origin, dict[Value, None]] = {}
    for node in graph.nodes:
        for value in node.uses:
            made_in = value.node.origin.scopes if value.node else ()
            for scope in node.origin.scopes if value.rank > 2 and value.constant is None else ():
                if scope in modules and scope not in made_in:
                    found.setdefault(scope, {})[value] = None
    return found


def _enter(outside: Emitter, scope: Origin, values: list[Value]) -> None:
    plan, border = outside.plan, (scope.kind, tuple(value.rank for value in values))
    for value, order in zip(values, plan.border_orders.get(border, ()), strict=False):
        if order != outside.order(value):
            plan.place(value, Placement(outside.get(value, order), order))
    plan.seen_orders.setdefault(border, Counter())[tuple(map(outside.order, values))] += 1
