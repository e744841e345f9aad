"""A compiled model's losses as Keras's own objects, and as records; and its weights' penalties."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ports.errors import users_code
from ports.frameworks.keras.layers import is_stock
from ports.frameworks.keras.run import Source
from ports.frameworks.opened import Compiled
from ports.graph.core import Graph, Weight, WeightRule
from ports.graph.training import (
    BoundedNorm,
    Constraint,
    LossKind,
    NonNegative,
    Penalty,
    Reduction,
    Scores,
    Term,
    UnportableError,
    rounded,
)

KINDS = {
    "CategoricalCrossentropy": LossKind.CROSS_ENTROPY,
    "SparseCategoricalCrossentropy": LossKind.CROSS_ENTROPY,
    "BinaryCrossentropy": LossKind.BINARY,
    "MeanSquaredError": LossKind.MSE,
    "MeanAbsoluteError": LossKind.MAE,
    "Huber": LossKind.HUBER,
    "KLDivergence": LossKind.KL,
}
# Each class by every name that it goes by, in lower case and without underscores.
BY_FUNCTION = {name.lower(): name for name in KINDS} | {
    "mse": "MeanSquaredError",
    "mae": "MeanAbsoluteError",
    "bce": "BinaryCrossentropy",
    "kld": "KLDivergence",
    "kullbackleiblerdivergence": "KLDivergence",
    "huberloss": "Huber",
}
REDUCTIONS = {
    "auto": Reduction.MEAN,
    "sum_over_batch_size": Reduction.MEAN,
    "mean": Reduction.MEAN,
    "sum": Reduction.SUM,
}


def _plain(given: Any, leaf: Callable[[Any], Any] = lambda item: item) -> Any:
    """An argument of `compile`, live or saved, in plain lists and dicts."""
    if isinstance(given, dict) and given.get("class_name") == "__tuple__":
        given = tuple(given["config"]["value"])
    if isinstance(given, dict) and "class_name" not in given:
        return {key: _plain(item, leaf) for key, item in given.items()}
    if isinstance(given, list | tuple):
        items = [_plain(item, leaf) for item in given]
        return items if isinstance(given, list) else tuple(items)
    return None if given is None else leaf(given)


def _stock_loss(source: Source, given: Any) -> Any:
    """Only by a known name, so that nothing in a file is imported or run."""
    config: dict[str, Any] = {}
    if isinstance(given, str):
        name = given
    elif not isinstance(given, dict):
        name = getattr(given, "__name__", type(given).__name__)
    elif given["class_name"] == "function":
        name = given["config"]
    else:
        name, config = given["class_name"], given["config"]
    kind = BY_FUNCTION.get(str(name).replace("_", "").lower())
    if not kind or not (isinstance(given, str) or is_stock(given)):
        raise UnportableError(f"the loss {name} has no port")
    if isinstance(given, source.keras.losses.Loss):
        return given
    # Keras would deserialise a dict, such as a dtype policy, and so import what it names.
    options = {k: v for k, v in config.items() if k != "fn" and not isinstance(v, dict)}
    with users_code():
        return getattr(source.keras.losses, kind)(**options)


def compile_arguments(source: Source, compiled: Compiled) -> dict[str, Any]:
    """The losses and their weights, as the model was given them."""
    if isinstance(compiled.optimizer, dict | str):  # from a file
        loss = _plain(compiled.loss, lambda saved: _stock_loss(source, saved))
    else:
        loss = _plain(compiled.loss)
    return {"loss": loss or None, "loss_weights": _plain(compiled.loss_weights)}


def _per_output(given: Any, source: Source, graph: Graph) -> list[Any]:
    if isinstance(given, dict):
        names = graph.output_keys or getattr(source.model, "output_names", None) or ()
        if not given.keys() <= {*names}:
            raise UnportableError(
                f"its losses are for {', '.join(given)}, which are not all outputs"
            )
        given = [given.get(name) for name in names]
    elif not isinstance(given, list | tuple):
        given = [given] * len(graph.outputs)
    if len(given) != len(graph.outputs) or any(isinstance(x, dict | list | tuple) for x in given):
        raise UnportableError("its losses do not match its outputs")
    return list(given)


def terms(
    source: Source, graph: Graph, compiled: Compiled, class_weight: tuple[float, ...] | None
) -> list[Term | None]:
    """The loss on each output."""
    if not compiled.loss:
        raise UnportableError("it was compiled without a loss")
    stock = stock_losses(source, graph, compiled)
    shares = _per_output(_plain(compiled.loss_weights), source, graph)
    if not all(isinstance(share, numbers.Real | None) for share in shares):
        raise UnportableError("its loss weights are not fixed numbers")
    weights = [1.0 if share is None else float(share) for share in shares]
    return [
        _term(loss, weight, class_weight) if loss else None
        for loss, weight in zip(stock, weights, strict=True)
    ]


def stock_losses(source: Source, graph: Graph, compiled: Compiled) -> list[Any]:
    """Keras's own object for each output, or None."""
    return _per_output(_plain(compiled.loss, lambda loss: _stock_loss(source, loss)), source, graph)


def as_applied(term: Term, loss: Any, output: Any, source: Source) -> Term:
    """With what the loss reads of this output of the real model.

    Whether Keras finds the logits depends on the layers, the loss's options and the version. Where
    it does, no gradient of the loss passes through the output itself.
    """
    targets = tf.zeros_like(output)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(output)
        value = loss(tf.reduce_sum(targets, term.axis) if term.sparse else targets, output)
    if tape.gradient(value, output) is None:
        return dataclasses.replace(term, skips_head=True)
    if source.version == 2 and term.kind is LossKind.BINARY:
        return dataclasses.replace(term, log_offset=source.keras.backend.epsilon())
    return term


def _term(loss: Any, weight: float, class_weight: tuple[float, ...] | None) -> Term:
    name = type(loss).__name__
    config, kind = loss.get_config(), KINDS[name]
    if config["reduction"] not in REDUCTIONS:
        raise UnportableError(f"its loss has the reduction {config['reduction']}")
    scores = Scores.LOGITS if config.get("from_logits") else Scores.PROBABILITIES
    return Term(
        kind,
        scores if kind.classifies else None,
        weight,
        sparse=name.startswith("Sparse"),
        axis=config.get("axis", -1),
        reduction=REDUCTIONS[config["reduction"]],
        smoothing=config.get("label_smoothing", 0.0),
        delta=config.get("delta", 1.0),
        ignored=config.get("ignore_class"),
        class_weight=class_weight,
    )


def _settings(rule: WeightRule, what: str) -> dict[str, Any]:
    if rule.settings is None:
        raise UnportableError(f"the {what} {rule.kind} has no port")
    return {key: rounded(value) for key, value in rule.settings.items()}


def penalties(weights: list[Weight]) -> dict[Weight, Penalty]:
    return {w: _penalty(w.regularizer) for w in weights if w.regularizer}


def _penalty(regularizer: WeightRule) -> Penalty:
    config = _settings(regularizer, "regulariser")
    return Penalty(config.get("l1", 0.0), config.get("l2", 0.0))


def constraints(weights: list[Weight]) -> dict[Weight, Constraint]:
    return {
        weight: _constraint(weight.constraint, weight.array.ndim)
        for weight in weights
        if weight.trainable and weight.constraint
    }


def _constraint(rule: WeightRule, rank: int) -> Constraint:
    config = _settings(rule, "constraint")
    if rule.kind == "NonNeg":
        return NonNegative()
    axes = tuple(range(rank))
    if config["axis"] is not None:
        axes = tuple(int(axis) for axis in np.atleast_1d(config["axis"]) % rank)
    if rule.kind == "UnitNorm":
        return BoundedNorm(1.0, 1.0, 1.0, axes)
    low, high = float(config.get("min_value", 0)), float(config["max_value"])
    return BoundedNorm(low, high, float(config.get("rate", 1)), axes)
