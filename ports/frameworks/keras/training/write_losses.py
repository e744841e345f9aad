"""A PyTorch setup's losses, as the call of `compile` in a Keras port's `training.py`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ports.codegen.names import Namespace, class_name, identifier, snake_case
from ports.codegen.tree import (
    NONE,
    Assign,
    Class,
    Comment,
    Evaluate,
    Expression,
    Function,
    Name,
    Return,
    Starred,
    Statement,
    call,
    expression,
    omit_if_default,
)
from ports.errors import PortsError
from ports.frameworks import writing
from ports.frameworks.keras import classes
from ports.frameworks.keras.source_file import source_file
from ports.frameworks.keras.training.taps import checked, held_shape
from ports.frameworks.keras.training.write_trainer import MODEL, write_trainer
from ports.frameworks.keras.write_function import write_function
from ports.graph.core import Graph, Value
from ports.graph.objective import LossTarget, Objective
from ports.graph.orders import Order
from ports.graph.training import (
    LossKind,
    Reduction,
    Scores,
    Setup,
    SetupPart,
    Term,
    UnportableError,
)

OTHER_NAMES = ("compile_model", "Schedule")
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


@dataclass(frozen=True)
class WrittenLoss:
    definitions: list[Statement]
    preparing: list[Statement]  # they leave `model` with all the weights that train
    compiling: list[Statement]  # they take `optimizer` and `options`


def write_loss(setup: Setup, port: writing.Port, folder: Path) -> WrittenLoss:
    """Its statements are for `compile_model`. One that cannot be written is entered as missing."""
    if setup.has_loss:
        with setup.trying(SetupPart.LOSS):
            try:
                return _written(setup, port, folder)
            except PortsError as error:
                raise UnportableError(f"it cannot be written: {error.args[0]}") from error
    for weight in setup.objective.own_weights if setup.objective else ():
        port.locations.pop(weight, None)  # its layer goes with the loss
    return WrittenLoss([], [], [_compile(loss=Name("loss"))])


def _written(setup: Setup, port: writing.Port, folder: Path) -> WrittenLoss:
    if objective := setup.objective:
        trainer, made = write_trainer(objective, port, folder)
        compiling = [*_targets_of(objective, port), _compile()]
        return WrittenLoss([trainer], [Assign(MODEL, made)], compiling)
    (term, *_), order = setup.terms, port.output_orders[0]
    if term and term.function and isinstance(term.target, LossTarget):
        function, loss = _traced(term.function, term.target, order)
        comment = Comment(f"The loss takes {_form(term.target, term.function.inputs[1], order)}.")
        return WrittenLoss([function, loss], [], [comment, _compile(loss=call(loss.name))])
    return WrittenLoss([], [], [*_targets_taken(setup.terms), _with_terms(setup.terms, port)])


def _compile(**arguments: Expression) -> Statement:
    options = Starred(Name("options"))
    return Evaluate(MODEL.method("compile", Name("optimizer"), **arguments, options=options))


def _traced(graph: Graph, target: LossTarget, order: Order) -> tuple[Function, Class]:
    """Of a model with one output."""
    names = Namespace({*source_file("").taken_names, *OTHER_NAMES})
    stem = snake_case(identifier(graph.name, "loss"))
    stem = stem if stem.endswith("loss") else f"{stem}_loss"
    stem = "ported_loss" if stem == "loss" else stem
    name, kind = names.claim(stem), names.claim(class_name(stem, "Loss"))
    orders = order, target.order(order)
    function = write_function(graph, name, orders, {name, kind})
    outputs = checked(Name("y_pred"), graph.inputs[0], orders[0])
    targets = checked(Name("y_true"), graph.inputs[1], orders[1], target.any_unit_axes)
    method = classes.method("call", ("y_true", "y_pred"), [Return(call(name, outputs, targets))])
    return function, Class(kind, Name("TorchLoss"), (method,))


def _form(target: LossTarget, value: Value, output: Order) -> str:
    shape = held_shape(value, target.order(output))
    sizes = ", ".join(str(size or ("?" if axis else "batch")) for axis, size in enumerate(shape))
    kind = {"f": "floats", "b": "booleans"}.get(np.dtype(target.dtype).kind, "integers")
    return f"{kind} of shape ({sizes}{',' * (len(shape) == 1)})"


def _targets_of(objective: Objective, port: writing.Port) -> list[Comment]:
    comments = []
    for value, target in objective.takes.items():
        if isinstance(target, LossTarget):
            subject = "The targets" if target.key is None else f"targets[{target.key!r}]"
            form = _form(target, value, port.output_orders[target.output])
            comments.append(Comment(f"{subject} are {form}."))
    return comments or [Comment("The loss takes no targets.")]


def _with_terms(terms: list[Term | None], port: writing.Port) -> Statement:
    graph = port.plan.graph
    losses = [
        _loss(term, output, order) if term else WeightedLoss(NONE, 0.0)
        for term, output, order in zip(terms, graph.outputs, port.output_orders, strict=True)
    ]
    arguments = {"loss": _by_output([loss.code for loss in losses], graph)}
    if any(loss.weight not in (0, 1) for loss in losses):
        arguments["loss_weights"] = _by_output([expression(loss.weight) for loss in losses], graph)
    return _compile(**arguments)


def _by_output(items: list[Expression], graph: Graph) -> Expression:
    if graph.output_keys:
        return expression(dict(zip(graph.output_keys, items, strict=True)))
    return expression(items) if len(items) > 1 else items[0]


def _targets_taken(terms: list[Term | None]) -> list[Comment]:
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
