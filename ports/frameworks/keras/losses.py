"""A compiled model's losses as Keras's own objects, and as records; and its weights' penalties."""

from typing import Any

import numpy as np

from ports.frameworks.keras.compiled import Compiled
from ports.frameworks.keras.run import Source
from ports.graph.core import Graph, Weight
from ports.graph.training import Term, UnportableError, rounded

KINDS = {
    "CategoricalCrossentropy": "cross_entropy",
    "SparseCategoricalCrossentropy": "cross_entropy",
    "BinaryCrossentropy": "binary",
    "MeanSquaredError": "mse",
    "MeanAbsoluteError": "mae",
    "Huber": "huber",
    "KLDivergence": "kl",
}
BY_FUNCTION = {name.lower(): name for name in KINDS}
BY_FUNCTION |= {"mse": "MeanSquaredError", "mae": "MeanAbsoluteError", "bce": "BinaryCrossentropy"}
BY_FUNCTION |= dict.fromkeys(("kld", "kullbackleiblerdivergence"), "KLDivergence")
BY_FUNCTION |= {"huberloss": "Huber"}


def _is_one(item: Any) -> bool:
    return not isinstance(item, list | tuple | dict) or "class_name" in item


def _per_output(given: Any, source: Source, graph: Graph) -> list[Any]:
    if isinstance(given, dict) and given.get("class_name") == "__tuple__":
        given = given["config"]["value"]
    if _is_one(given):
        return [given] * len(graph.outputs)
    if not isinstance(given, dict):
        return list(given)
    names = graph.output_keys or getattr(source.model, "output_names", None) or ()
    if not given.keys() <= {*names}:
        raise UnportableError(f"its losses are for {', '.join(given)}, which are not all outputs")
    return [given.get(name) for name in names]


def _loss_object(source: Source, given: Any) -> Any:
    """Only by a known name, so that nothing in a file is imported or run."""
    config = {}
    if isinstance(given, dict) and given["class_name"] != "function":
        given, config = given["class_name"], given["config"]
    elif isinstance(given, dict):
        given = given["config"]
    if not isinstance(given, str):
        if not getattr(given, "__module__", "").startswith(("keras.", "tf_keras.")):
            return given
        if not hasattr(given, "__name__"):
            return given
        given = given.__name__
    if not (name := BY_FUNCTION.get(given.replace("_", "").lower())):
        raise UnportableError(f"the loss {given} has no port")
    return getattr(source.keras.losses, name)(**{k: v for k, v in config.items() if k != "fn"})


def weighted_losses(source: Source, graph: Graph, compiled: Compiled) -> list[tuple[Any, float]]:
    """For each output, its loss or None, and its weight."""
    losses, weights = (
        _per_output(x, source, graph) for x in (compiled.loss, compiled.loss_weights)
    )
    if not len(losses) == len(weights) == len(graph.outputs):
        raise UnportableError("its losses do not match its outputs")
    return [
        (loss and _loss_object(source, loss), 1.0 if weight is None else float(weight))
        for loss, weight in zip(losses, weights, strict=True)
    ]


def describe(loss: Any, weight: float, class_weight: tuple[float, ...] | None) -> Term:
    name = type(loss).__name__
    if name not in KINDS or not type(loss).__module__.startswith(("keras.", "tf_keras.")):
        raise UnportableError(f"the loss {getattr(loss, '__name__', name)} has no port")
    config, kind = loss.get_config(), KINDS[name]
    if config["reduction"] not in ("auto", "sum_over_batch_size", "mean", "sum"):
        raise UnportableError(f"its loss has the reduction {config['reduction']}")
    scores = "logits" if config.get("from_logits") else "probabilities"
    return Term(
        kind,
        scores if kind in ("cross_entropy", "binary", "kl") else "",
        weight,
        sparse=name.startswith("Sparse"),
        axis=config.get("axis", -1),
        reduction="sum" if config["reduction"] == "sum" else "mean",
        smoothing=config.get("label_smoothing", 0.0),
        delta=config.get("delta", 1.0),
        ignored=config.get("ignore_class"),
        class_weight=class_weight,
    )


def _stock(item: Any, what: str, names: tuple[str, ...]) -> dict[str, Any]:
    name = type(item).__name__
    if name not in names or not type(item).__module__.startswith(("keras.", "tf_keras.")):
        raise UnportableError(f"the {what} {getattr(item, '__name__', name)} has no port")
    return {key: rounded(value) for key, value in item.get_config().items()}


def penalties(weights: list[Weight]) -> dict[Weight, tuple[float, float]]:
    found = (
        (w, _stock(w.regularizer, "regulariser", ("L1", "L2", "L1L2")))
        for w in weights
        if w.regularizer
    )
    return {w: (config.get("l1", 0.0), config.get("l2", 0.0)) for w, config in found}


def constraints(weights: list[Weight]) -> dict[Weight, tuple[str, dict[str, Any]]]:
    names = "MaxNorm", "MinMaxNorm", "UnitNorm", "NonNeg"
    given = ((w, w.variable.constraint) for w in weights if w.trainable and w.variable.constraint)
    return {w: (type(item).__name__, _stock(item, "constraint", names)) for w, item in given}


def sample_weights(class_weight: tuple[float, ...], targets: np.ndarray) -> np.ndarray:
    """As `fit` makes them."""
    one_hot = targets.ndim > 1 and targets.shape[-1] > 1 and targets.dtype.kind == "f"
    labels = targets.argmax(-1) if one_hot else targets.round().astype(int)
    labels = labels[..., 0] if labels.ndim > 1 and labels.shape[-1] == 1 else labels
    return np.array(class_weight, np.float32)[labels]
