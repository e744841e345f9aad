"""The loss on one output of a Keras model, as code of PyTorch."""

import dataclasses

from ports.codegen.tree import (
    NONE,
    Assign,
    Expression,
    If,
    Name,
    Statement,
    call,
    expression,
    omit_if_default,
    one_or_tuple,
    operation,
)
from ports.graph.core import Graph, Value
from ports.graph.orders import Order
from ports.graph.training import LossKind, Reduction, Scores, Term
from ports.ops.activation import Activation

EPSILON = 1e-7  # at which Keras clips probabilities
ELEMENTWISE = {
    LossKind.MSE: "F.mse_loss",
    LossKind.MAE: "F.l1_loss",
    LossKind.HUBER: "F.huber_loss",
}
INPUTS, LOSSES = Name("inputs"), Name("losses")


def inputs_in_order(graph: Graph) -> list[Statement]:
    """For a source that takes a dict: its batches then suit the port too."""
    if not graph.input_keys:
        return []
    ordered = Assign(INPUTS, one_or_tuple([INPUTS[key] for key in graph.input_keys]))
    return [If(call("isinstance", INPUTS, Name("dict")), (ordered,))]


def with_type(target: Expression, dtype: str) -> Expression:
    return target.method("float") if dtype.startswith("float") else call("as_labels", target)


def as_read(target: Expression, value: Value, order: Order, strict: bool) -> Expression:
    """With the type and the shape that a traced function was read for."""
    sizes = [value.shape[axis] for axis in order[1:]]
    target = with_type(target, value.dtype)
    return call("fitted", target, *sizes, strict=omit_if_default(strict, False))


def as_taken(term: Term, y: Expression, head: Activation | None, order: Order) -> Expression:
    """What the loss reads, from the scores before the output's softmax or sigmoid."""
    return head.code(y, order) if head and not term.skips_head else y


def fitted_target(term: Term, target: Expression, y: Expression, order: Order) -> Expression:
    """With the type and the axes that a stock loss takes."""
    target = target.method("long" if term.sparse else "float")
    if term.sparse and len(order) == 2:
        return target.method("reshape", -1)
    if term.sparse:  # which may come with an axis of one for the classes
        return target.method(
            "reshape_as", y.method("select", order.index(term.axis % len(order)), 0)
        )
    return target if term.kind is LossKind.CROSS_ENTROPY else target.method("view_as", y)


def for_each_position(term: Term, y: Expression, target: Expression, order: Order) -> Expression:
    """Keras takes one loss for each position, over the last axis, and then reduces those."""
    dim = order.index(term.axis % len(order))
    if term.skips_head:
        term = dataclasses.replace(term, takes=Scores.LOGITS)
    if term.kind is LossKind.CROSS_ENTROPY:
        return _cross_entropy(term, y, target, dim)
    if term.kind is LossKind.KL:
        y, target = y.method("clamp", EPSILON, 1), target.method("clamp", EPSILON, 1)
        return call("F.kl_div", y.method("log"), target, reduction="none").method("sum", dim)
    losses = _elementwise(term, y, target)
    return losses.method("mean", dim) if len(order) > 1 else losses


def with_class_weights(
    term: Term, losses: Expression, target: Expression, order: Order
) -> Expression:
    if not term.class_weight:
        return losses
    dim = order.index(term.axis % len(order))
    has_classes_last = term.target_order(order) != order or dim == len(order) - 1
    labels = target if has_classes_last else target.method("movedim", dim, -1)
    return losses * call("sample_weights", labels, Name("class_weight"))


def reduced(
    reduction: Reduction, losses: Expression, weights: Expression, mask: Expression | None
) -> Expression:
    """`weights` are the sample weights, which may be None when the code runs."""
    if reduction is Reduction.WEIGHTED_MEAN:
        return call("mean_with_sample_weight", losses, weights, mask=omit_if_default(mask, None))
    if weights != NONE:
        losses = call("weighted", losses, weights)
    if mask is None:
        return losses.method(reduction.value)
    if reduction is Reduction.MEAN:
        return call("masked_mean", losses, mask)
    return call("weighted", losses, mask).method("sum")


def weighing_each_sample(losses: Expression, weights: Expression) -> list[Statement]:
    """The usual case, which needs no helper. It leaves them in LOSSES."""
    weighted = Assign(LOSSES, LOSSES * weights.method("view_as", LOSSES))
    return [Assign(LOSSES, losses), If(operation("is not", weights, NONE), (weighted,))]


def _cross_entropy(term: Term, y: Expression, target: Expression, dim: int) -> Expression:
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
        reduction="none",
        ignore_index=omit_if_default(None if term.ignored is None else int(term.ignored), None),
    )


def _elementwise(term: Term, y: Expression, target: Expression) -> Expression:
    if term.kind is not LossKind.BINARY:
        delta = omit_if_default(float(term.delta), 1.0)
        return call(ELEMENTWISE[term.kind], y, target, delta=delta, reduction="none")
    if smoothing := float(term.smoothing):
        target = target * (1 - smoothing) + smoothing / 2
    if term.takes is Scores.LOGITS:
        return call("F.binary_cross_entropy_with_logits", y, target, reduction="none")
    offset = omit_if_default(term.log_offset, 0.0)
    return call("clipped_binary_crossentropy", y, target, offset=offset)
