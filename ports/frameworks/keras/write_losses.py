"""A PyTorch setup's losses, as the call of `compile` in a Keras port's `training.py`."""

from typing import Any

from ports.codegen.program import invoke
from ports.codegen.tree import omit_if_default
from ports.frameworks import writing
from ports.graph.core import Value
from ports.graph.orders import Order
from ports.graph.training import Term, UnportableError

ELEMENTWISE = {
    "mse": "keras.losses.MeanSquaredError",
    "mae": "keras.losses.MeanAbsoluteError",
    "huber": "keras.losses.Huber",
    "binary": "TorchBCELoss",
    "kl": "TorchKLDivergence",
}


def compile_call(terms: list[Term | None], port: writing.Port) -> str:
    graph = port.plan.graph
    rows = zip(terms, graph.outputs, port.output_orders, strict=True)
    pairs = (_loss(term, y, order) if term else ("None", 0.0) for term, y, order in rows)
    losses, shares = zip(*pairs, strict=True)

    def packed(items: tuple[Any, ...]) -> str:
        code = writing.packed([*map(str, items)], graph.output_keys)
        return f"[{code}]" if len(items) > 1 and not graph.output_keys else code

    arguments = ["optimizer", f"loss={packed(losses)}"]
    if {*shares} - {0.0, 1.0}:
        arguments.append(f"loss_weights={packed(shares)}")
    return invoke("model.compile", *arguments, "**options")


def targets_taken(terms: list[Term | None]) -> list[str]:
    """Comments that say so, since PyTorch's losses also take targets that these do not."""
    return [
        f"# {f'Output {place} takes' if terms[1:] else 'The loss takes'} {_targets(term)}."
        for place, term in enumerate(terms)
        if term
    ]


def _targets(term: Term) -> str:
    if term.sparse:
        return "class numbers as targets, and not class probabilities"
    if term.kind == "cross_entropy":
        return "class probabilities shaped as the output, and not class numbers"
    return "targets shaped as the output; (N,) is read as (N, 1), never broadcast to (N, N)"


def _loss(term: Term, output: Value, order: Order) -> tuple[str, float]:
    """Its code and its weight."""
    head = getattr(output.node and output.node.op, "name", "")
    if term.takes == "logits" and head in ("softmax", "sigmoid"):
        raise UnportableError(
            f"its model ends in a {head}, and its loss takes logits: a mistake that Keras would "
            "undo"
        )
    if term.kind == "cross_entropy":
        return _cross_entropy(term, order.index(term.axis % output.rank) - output.rank), term.weight
    if term.reduction == "mean":
        return _elementwise(term), term.weight
    # Keras averages the last axis even where it sums the rest.
    if term.reduction == "sum" and (width := output.shape[order[-1]]):
        return _elementwise(term, reduction="sum"), term.weight * width
    batchmean = omit_if_default(term.reduction == "batchmean", False)
    return invoke("TorchSum", _elementwise(term), batchmean=batchmean), term.weight


def _cross_entropy(term: Term, axis: int) -> str:
    summed = term.reduction == "sum"
    # On rows that do not sum to one, Keras's CategoricalCrossentropy has another gradient.
    if term.sparse and axis == -1 and not (term.class_weight or term.smoothing):
        return invoke(
            "keras.losses.SparseCategoricalCrossentropy",
            from_logits=True,
            ignore_class=term.ignored,
            reduction=omit_if_default("sum" if summed else None, None),
        )
    return invoke(
        "TorchCrossEntropy",
        weight=omit_if_default(term.class_weight and list(term.class_weight), None),
        label_smoothing=omit_if_default(term.smoothing, 0.0),
        ignore_index=omit_if_default(term.ignored if term.sparse else -100, -100),
        mean=omit_if_default(not summed, True),
        sparse=omit_if_default(term.sparse, True),
        axis=omit_if_default(axis, -1),
    )


def _elementwise(term: Term, **options: Any) -> str:
    if term.kind == "binary" and term.class_weight:
        return invoke("TorchBinaryCrossEntropy", list(term.class_weight), **options)
    if term.kind == "binary" and term.takes == "logits":
        return invoke("keras.losses.BinaryCrossentropy", from_logits=True, **options)
    if term.kind == "huber":
        options["delta"] = omit_if_default(term.delta, 1.0)
    return invoke(ELEMENTWISE[term.kind], **options)
