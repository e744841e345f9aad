"""A PyTorch setup's losses, as the call of `compile` in a Keras port's `training.py`."""

from dataclasses import dataclass

from ports.codegen.tree import (
    NONE,
    Comment,
    Expression,
    Name,
    Starred,
    call,
    expression,
    omit_if_default,
)
from ports.frameworks import writing
from ports.graph.core import Graph, Value
from ports.graph.orders import Order
from ports.graph.training import LossKind, Reduction, Scores, Term, UnportableError
from ports.ops.activation import Activation

ELEMENTWISE = {
    LossKind.MSE: "keras.losses.MeanSquaredError",
    LossKind.MAE: "keras.losses.MeanAbsoluteError",
    LossKind.HUBER: "keras.losses.Huber",
    LossKind.BINARY: "TorchBCELoss",
    LossKind.KL: "TorchKLDivergence",
}


@dataclass(frozen=True)
class WeightedLoss:
    code: Expression
    weight: float


def compile_call(terms: list[Term | None], port: writing.Port) -> Expression:
    graph = port.plan.graph
    losses = [
        _loss(term, output, order) if term else WeightedLoss(NONE, 0.0)
        for term, output, order in zip(terms, graph.outputs, port.output_orders, strict=True)
    ]
    arguments = {"loss": _by_output([loss.code for loss in losses], graph)}
    if any(loss.weight not in (0, 1) for loss in losses):
        arguments["loss_weights"] = _by_output([expression(loss.weight) for loss in losses], graph)
    options = Starred(Name("options"))
    return Name("model").method("compile", Name("optimizer"), **arguments, options=options)


def _by_output(items: list[Expression], graph: Graph) -> Expression:
    if graph.output_keys:
        return expression(dict(zip(graph.output_keys, items, strict=True)))
    return expression(items) if len(items) > 1 else items[0]


def targets_taken(terms: list[Term | None]) -> list[Comment]:
    """Comments that say so, since PyTorch's losses also take targets that these do not."""
    comments = []
    for place, term in enumerate(terms):
        if term:
            subject = f"Output {place}" if len(terms) > 1 else "The loss"
            comments.append(Comment(f"{subject} takes {_targets(term)}."))
    return comments


def _targets(term: Term) -> str:
    if term.sparse:
        return "class numbers as targets, and not class probabilities"
    if term.kind is LossKind.CROSS_ENTROPY:
        return "class probabilities shaped as the output, and not class numbers"
    return "targets shaped as the output; (N,) is read as (N, 1), never broadcast to (N, N)"


def _loss(term: Term, output: Value, order: Order) -> WeightedLoss:
    op = output.node.op if output.node else None
    if (
        term.takes is Scores.LOGITS
        and isinstance(op, Activation)
        and op.name in ("softmax", "sigmoid")
    ):
        raise UnportableError(
            f"its model ends in a {op.name}, and its loss takes logits: a mistake that Keras would "
            "undo"
        )
    if term.kind is LossKind.CROSS_ENTROPY:
        axis = order.index(term.axis % output.rank) - output.rank
        return WeightedLoss(_cross_entropy(term, axis), term.weight)
    if term.reduction is Reduction.MEAN:
        return WeightedLoss(_elementwise(term), term.weight)
    # Keras averages the last axis even where it sums the rest.
    if term.reduction is Reduction.SUM and (width := output.shape[order[-1]]):
        return WeightedLoss(_elementwise(term, reduction="sum"), term.weight * width)
    batchmean = omit_if_default(term.reduction is Reduction.BATCHMEAN, False)
    return WeightedLoss(call("TorchSum", _elementwise(term), batchmean=batchmean), term.weight)


def _cross_entropy(term: Term, axis: int) -> Expression:
    summed = term.reduction is Reduction.SUM
    # On rows that do not sum to one, Keras's CategoricalCrossentropy has another gradient.
    if term.sparse and axis == -1 and not (term.class_weight or term.smoothing):
        return call(
            "keras.losses.SparseCategoricalCrossentropy",
            from_logits=True,
            ignore_class=term.ignored,
            reduction=omit_if_default("sum" if summed else None, None),
        )
    return call(
        "TorchCrossEntropy",
        weight=omit_if_default(term.class_weight and list(term.class_weight), None),
        label_smoothing=omit_if_default(term.smoothing, 0.0),
        ignore_index=omit_if_default(term.ignored if term.sparse else -100, -100),
        mean=omit_if_default(not summed, True),
        sparse=omit_if_default(term.sparse, True),
        axis=omit_if_default(axis, -1),
    )


def _elementwise(term: Term, **options: object) -> Expression:
    if term.kind is LossKind.BINARY and term.class_weight:
        return call("TorchBinaryCrossEntropy", list(term.class_weight), **options)
    if term.kind is LossKind.BINARY and term.takes is Scores.LOGITS:
        return call("keras.losses.BinaryCrossentropy", from_logits=True, **options)
    if term.kind is LossKind.HUBER:
        options["delta"] = omit_if_default(term.delta, 1.0)
    return call(ELEMENTWISE[term.kind], **options)
