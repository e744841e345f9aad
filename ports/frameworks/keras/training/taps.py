"""What a loss can take from the port's own forward pass, so that it need not compute it again."""

import dataclasses
from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.tree import Expression, Name, call, omit_if_default
from ports.frameworks.writing import Port
from ports.graph import overlap
from ports.graph.core import SIZE, Graph, Node, Shape, Value
from ports.graph.objective import LossTarget, Objective
from ports.graph.orders import Order

X, Y, Y_PRED = Name("x"), Name("y"), Name("y_pred")


@dataclass(frozen=True)
class Tap:
    """Where the port has one of the model's values."""

    order: Order
    code: Expression
    is_inner: bool = False  # its code is then a symbolic tensor of `model`


@dataclass
class Cut:
    """What is left of a loss's graph, and the code for each of its inputs."""

    graph: Graph
    orders: list[Order]
    arguments: list[Expression]  # in terms of `x`, `y` and `y_pred`
    features: list[Expression]  # the tensors from inside the model
    trains_the_model: bool  # whether the port's own pass is part of the step


def cut_out_the_model(objective: Objective, port: Port) -> Cut:
    graph, model = objective.graph, port.plan.graph
    known = {ours: end for ours, end in objective.takes.items() if isinstance(end, Value)}
    twins = overlap.twins(graph, model, known)

    def reachable(taps: dict[Value, Tap]) -> dict[Value, Tap]:
        found = ((value, [taps[x] for x in others if x in taps]) for value, others in twins.items())
        return {value: min(all_of, key=lambda t: t.is_inner) for value, all_of in found if all_of}

    inputs = _ends(X, model.inputs, port.input_orders, model.input_keys)
    outputs = _ends(Y_PRED, model.outputs, port.output_orders, model.output_keys)
    taps = reachable(_inner_taps(port) | outputs | inputs)
    # Other outputs of the loss's graph are there for the statistics, which the port's pass updates.
    results = [graph.outputs[0], *(value for value in graph.outputs[1:] if value not in twins)]
    nodes = _needed(graph, results, taps)
    repeats = any(node.op.updates_in_training and node.outputs[0] in twins for node in nodes)
    called = {value for others in twins.values() for value in others}
    skips = any(overlap.keeps_statistics(n) and n.outputs[0] not in called for n in model.nodes)
    is_whole_step = {*known.values()}.isdisjoint(model.outputs)
    if apart := is_whole_step and (repeats or skips):
        taps, results = reachable(inputs), graph.outputs
        nodes = _needed(graph, results, taps)
    return _cut(objective, port, nodes, results, taps, not apart)


def _cut(
    objective: Objective,
    port: Port,
    nodes: list[Node],
    results: list[Value],
    taps: dict[Value, Tap],
    trains_the_model: bool,
) -> Cut:
    used = dict.fromkeys([*(value for node in nodes for value in node.uses), *results])
    made = {value for node in nodes for value in node.outputs}
    tapped = [value for value in used if value in taps and value not in made]
    features = [taps[value].code for value in tapped if taps[value].is_inner]
    orders, arguments = [], []
    for value in tapped:
        tap, code = taps[value], taps[value].code
        if tap.is_inner:
            code = Y_PRED["features"][features.index(code)]
        elif features:
            code = tree.substituted(code, {Y_PRED: Y_PRED["y_pred"]})
        orders.append(tap.order)
        arguments.append(checked(code, value, tap.order))
        author = objective.graph.model_call.local_names.get(value)
        value.name = value.name or author or ("features" if tap.is_inner else "outputs")
    targets = {v: end for v, end in objective.takes.items() if isinstance(end, LossTarget)}
    for value, target in targets.items():
        orders.append(target.order(port.output_orders[target.output]))
        code = Y if target.key is None else Y[target.key]
        arguments.append(checked(code, value, orders[-1], target.any_unit_axes))
    inputs = [*tapped, *targets]
    graph = dataclasses.replace(objective.graph, inputs=inputs, nodes=nodes, outputs=results)
    return Cut(graph, orders, arguments, features, trains_the_model)


def held_shape(value: Value, order: Order) -> Shape:
    return tuple(value.shape[axis] for axis in order)


def checked(
    code: Expression, value: Value, order: Order, any_unit_axes: bool = False
) -> Expression:
    """The tensor in the type that the loss was read for, unless it has another shape."""
    dtype = omit_if_default(value.dtype.replace("int64", "int32"), "float32")
    lenient = omit_if_default(any_unit_axes, False)
    return call("checked", code, held_shape(value, order), dtype, any_unit_axes=lenient)


def _ends(
    whole: Expression, values: list[Value], orders: list[Order], keys: list[str] | None
) -> dict[Value, Tap]:
    if len(values) == 1 and not keys:
        return {values[0]: Tap(orders[0], whole)}
    ends = zip(values, orders, keys or range(len(values)), strict=True)
    return {value: Tap(order, whole[key]) for value, order, key in ends}


def _inner_taps(port: Port) -> dict[Value, Tap]:
    plan, found = port.plan, {}
    for value, placement in plan.placements.items():
        moves = [(order, step.target) for order, step in plan.moves.get(value, {}).items()]
        for order, variable in (*moves, (placement.order, placement.code)):
            if variable in port.borders and value.dtype != SIZE and not placement.features:
                found[value] = Tap(order, port.borders[variable], is_inner=True)
    return found


def _needed(graph: Graph, results: list[Value], taps: dict[Value, Tap]) -> list[Node]:
    needed, kept = set(results) - taps.keys(), []
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs):
            needed.update(value for value in node.uses if value not in taps)
            kept.append(node)
    return kept[::-1]
