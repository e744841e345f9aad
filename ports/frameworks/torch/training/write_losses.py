"""A Keras setup's losses and penalties, as functions of a PyTorch port's `training.py`."""

import dataclasses
import functools
import operator
from collections import defaultdict

from ports.codegen.tree import (
    Assign,
    Comprehension,
    Expression,
    Function,
    If,
    Name,
    Parameter,
    Return,
    Starred,
    Statement,
    call,
    expression,
    omit_if_default,
    one_or_tuple,
    operation,
)
from ports.frameworks import writing
from ports.frameworks.torch.write import head_of
from ports.graph.core import Graph
from ports.graph.orders import Order
from ports.graph.training import LossKind, Reduction, Scores, Setup, Term, UnportableError
from ports.ops.activation import Activation

EPSILON = 1e-7  # at which Keras clips probabilities
ELEMENTWISE = {
    LossKind.MSE: "F.mse_loss",
    LossKind.MAE: "F.l1_loss",
    LossKind.HUBER: "F.huber_loss",
}
MODEL, INPUTS, OUTPUTS, TARGETS = Name("model"), Name("inputs"), Name("outputs"), Name("targets")
MODEL_PARAMETER, TENSOR = Parameter("model", Name("nn.Module")), Name("torch.Tensor")


def loss_functions(setup: Setup, port: writing.Port) -> list[Function]:
    """`compute_loss`, after `penalty` if any weight has one."""
    graph = port.plan.graph
    forward = MODEL.attribute("logits") if any(map(head_of, graph.outputs)) else MODEL
    inputs = Starred(INPUTS) if len(graph.inputs) > 1 else INPUTS
    body: list[Statement] = [*inputs_in_order(graph), Assign(OUTPUTS, call(forward, inputs))]
    summands = []
    for place, term in enumerate(setup.terms):
        if term:
            summands.append(_summand(term, place, port, body))
    functions = []
    if penalties := _penalties(setup, port):
        functions.append(
            Function("penalty", (MODEL_PARAMETER,), (Return(_sum(penalties)),), TENSOR)
        )
        summands.append(call("penalty", MODEL))
    if not summands:
        raise UnportableError("it was compiled without a loss")
    body.append(Return(_sum(summands)))
    parameters = (
        MODEL_PARAMETER,
        Parameter("inputs", Name("Any")),
        Parameter("targets", Name("Any")),
    )
    return [*functions, Function("compute_loss", parameters, tuple(body), TENSOR)]


def inputs_in_order(graph: Graph) -> list[Statement]:
    """For a source that takes a dict: its batches then suit the port too."""
    if not graph.input_keys:
        return []
    ordered = Assign(INPUTS, one_or_tuple([INPUTS[key] for key in graph.input_keys]))
    return [If(call("isinstance", INPUTS, Name("dict")), (ordered,))]


def _sum(summands: list[Expression]) -> Expression:
    return functools.reduce(operator.add, summands)


def _penalties(setup: Setup, port: writing.Port) -> list[Expression]:
    """One summand for all the tensors that are penalised alike."""
    groups: dict[tuple[float, str], list[str]] = defaultdict(list)
    for weight, penalty in setup.penalties.items():
        for amount, method in (penalty.l1, "abs"), (penalty.l2, "square"):
            if amount:
                groups[float(amount), method] += (each.name for each in port.locations[weight])
    w, summands = Name("w"), []
    for (amount, method), paths in groups.items():
        tensors = expression([MODEL.attribute(path) for path in dict.fromkeys(paths)])
        sizes = Comprehension(w.method(method).method("sum"), w, tensors, is_list=False)
        summands.append(amount * call("sum", sizes))
    return summands


def _of_output(packed: Expression, place: int, graph: Graph) -> Expression:
    """One output, or its targets, out of all of them."""
    if graph.output_keys:
        return packed[graph.output_keys[place]]
    return packed[place] if len(graph.outputs) > 1 else packed


def _summand(term: Term, place: int, port: writing.Port, body: list[Statement]) -> Expression:
    """One output's weighted loss. Statements that it needs are added to `body`."""
    graph, order = port.plan.graph, port.output_orders[place]
    y, target = _of_output(OUTPUTS, place, graph), _of_output(TARGETS, place, graph)
    target = target.method("long" if term.sparse else "float")
    if term.sparse and len(order) == 2:
        target = target.method("reshape", -1)
    elif term.kind is not LossKind.CROSS_ENTROPY:
        target = target.method("view_as", y)

    head = head_of(graph.outputs[place])
    if head and term.skips_head:
        term = dataclasses.replace(term, takes=Scores.LOGITS)
    elif head:
        assert isinstance(head.op, Activation)
        y = head.op.code(y, order)
    loss = _reduced(term, y, target, order, body)
    return loss if term.weight == 1 else term.weight * loss


def _reduced(
    term: Term, y: Expression, target: Expression, order: Order, body: list[Statement]
) -> Expression:
    """Keras takes one loss for each position, over the last axis, and then reduces those."""
    dim = order.index(term.axis % len(order))
    if term.reduction is Reduction.MEAN and not term.class_weight and term.ignored is None:
        if term.sparse:
            return _cross_entropy(term, y, target, dim, Reduction.MEAN)
        if not term.kind.takes_distributions:
            return _elementwise(term, y, target, Reduction.MEAN)

    losses = _for_each_position(term, y, target, dim)
    if term.class_weight:
        has_classes_last = term.sparse or dim == len(order) - 1
        labels = target if has_classes_last else target.method("movedim", dim, -1)
        weights = Name("weights")
        body.append(Assign(weights, call("sample_weights", labels, list(term.class_weight))))
        losses *= weights
    if term.reduction is Reduction.MEAN and term.ignored is not None:
        counted = operation("!=", target, int(term.ignored)).method("sum")
        return losses.method("sum") / counted.method("clamp", min=1)
    return losses.method(term.reduction.value)


def _for_each_position(term: Term, y: Expression, target: Expression, dim: int) -> Expression:
    if term.kind is LossKind.CROSS_ENTROPY:
        return _cross_entropy(term, y, target, dim, Reduction.NONE)
    if term.kind is LossKind.KL:
        y, target = y.method("clamp", EPSILON, 1), target.method("clamp", EPSILON, 1)
        return call("F.kl_div", y.method("log"), target, reduction="none").method("sum", dim)
    return _elementwise(term, y, target, Reduction.NONE).method("mean", dim)


def _cross_entropy(
    term: Term, y: Expression, target: Expression, dim: int, reduction: Reduction
) -> Expression:
    """Only that on class numbers can be reduced here."""
    if term.sparse and term.takes is not Scores.LOGITS:
        y = y.method("clamp", EPSILON, 1 - expression(EPSILON)).method("log")
    if dim != 1:
        y = y.method("movedim", dim, 1)
        if not term.sparse:
            target = target.method("movedim", dim, 1)
    smoothing = omit_if_default(float(term.smoothing), 0.0)
    if not term.sparse:
        name = "categorical_crossentropy" if term.takes is Scores.LOGITS else "clipped_crossentropy"
        return call(name, y, target, label_smoothing=smoothing)
    return call(
        "F.cross_entropy",
        y,
        target,
        label_smoothing=smoothing,
        reduction=omit_if_default(reduction, Reduction.MEAN),
        ignore_index=omit_if_default(None if term.ignored is None else int(term.ignored), None),
    )


def _elementwise(term: Term, y: Expression, target: Expression, reduction: Reduction) -> Expression:
    reduced = omit_if_default(reduction, Reduction.MEAN)
    if term.kind is not LossKind.BINARY:
        delta = omit_if_default(float(term.delta), 1.0)
        return call(ELEMENTWISE[term.kind], y, target, delta=delta, reduction=reduced)
    if smoothing := float(term.smoothing):
        target = target * (1 - smoothing) + smoothing / 2
    if term.takes is Scores.LOGITS:
        return call("F.binary_cross_entropy_with_logits", y, target, reduction=reduced)
    offset = omit_if_default(term.log_offset, 0.0)
    losses = call("clipped_binary_crossentropy", y, target, offset=offset)
    return losses if reduction is Reduction.NONE else losses.method("mean")
