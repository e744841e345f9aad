"""A compiled model's losses as Keras's own objects, and as records."""

import dataclasses
import inspect
import numbers
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

from ports.errors import PortsError, users_code
from ports.frameworks.keras.layers import is_stock
from ports.frameworks.keras.run import Source
from ports.frameworks.keras.training import traced_losses
from ports.frameworks.opened import Compiled
from ports.frameworks.structures import flatten
from ports.graph import targets
from ports.graph.core import Graph, Value
from ports.graph.training import (
    LossKind,
    Reduction,
    Scores,
    Term,
    UnportableError,
)
from ports.ops.activation import Activation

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
    "mean_with_sample_weight": Reduction.WEIGHTED_MEAN,
}
CROSS_ENTROPIES = {"softmax": "CategoricalCrossentropy", "sigmoid": "BinaryCrossentropy"}
NOT_LOSSES = ("get", "serialize", "deserialize", "Loss", "Reduction")  # in `keras.losses`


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


def _loss_object(source: Source, compiled: Compiled, given: Any) -> Any:
    """A `Loss`, as `compile` makes of a name or a function. A file's is made again."""
    keras, options = source.keras, dict[str, Any]()
    if isinstance(given, dict):
        is_function, config = given["class_name"] == "function", given["config"]
        if not is_function:
            # Keras would deserialise a dict, such as a dtype policy, and so import what it names.
            options = {k: v for k, v in config.items() if k != "fn" and not isinstance(v, dict)}
        name = str(config if is_function else given["class_name"])
        given = _named(source, compiled, name, may_be_stock=is_stock(given))
    elif isinstance(given, str):
        given = _named(source, compiled, given, may_be_stock=True)
    elif inspect.isfunction(given) and is_stock(given):
        given = _stock_class(keras, given.__name__) or given
    if inspect.isclass(given):
        with users_code():
            given = given(**options)
    if isinstance(given, keras.losses.Loss):
        return given
    wrapper = keras.losses.MeanSquaredError.__base__  # LossFunctionWrapper, which is not public
    return wrapper(given, name="loss")


def _stock_class(keras: ModuleType, name: str) -> Any:
    """For a function that has a counterpart in PyTorch."""
    return getattr(keras.losses, BY_FUNCTION.get(name.replace("_", "").lower(), ""), None)


def _named(source: Source, compiled: Compiled, name: str, may_be_stock: bool) -> Any:
    """Among the user's objects and Keras's own losses, so that nothing in a file is imported."""
    keras = source.keras
    found = compiled.custom_objects.get(name.rpartition(">")[2])
    found = found or keras.saving.get_registered_object(name)
    if not found and may_be_stock and name not in NOT_LOSSES and not name.startswith("_"):
        found = _stock_class(keras, name) or getattr(keras.losses, name, None)
    if not callable(found):
        raise UnportableError(
            f"the file has only the name of the loss {name}; give its code with --custom-objects"
        )
    return found


def compile_arguments(source: Source, compiled: Compiled) -> dict[str, Any]:
    """The losses and their weights, as the model was given them."""
    if isinstance(compiled.optimizer, dict | str):  # from a file
        loss = _plain(compiled.loss, lambda saved: _loss_object(source, compiled, saved))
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


class TermReader:
    """The loss on each output."""

    def __init__(
        self,
        source: Source,
        graph: Graph,
        compiled: Compiled,
        class_weight: tuple[float, ...] | None,
    ) -> None:
        self.source, self.graph, self.class_weight = source, graph, class_weight
        objects = _plain(compiled.loss or None, lambda x: _loss_object(source, compiled, x))
        self.losses = _per_output(objects, source, graph)
        shares = _per_output(_plain(compiled.loss_weights), source, graph)
        if not all(isinstance(share, numbers.Real | None) for share in shares):
            raise UnportableError("its loss weights are not fixed numbers")
        self.weights = [1.0 if share is None else float(share) for share in shares]
        self.reads_logits: dict[int, bool] = {}  # by the output's place

    def stock(self) -> list[Term | None]:
        """Raises unless each loss has a counterpart in PyTorch."""
        if not any(self.losses):
            raise UnportableError("it was compiled without a loss")
        for loss in filter(None, self.losses):
            if not _has_counterpart(loss):
                raise UnportableError(f"the loss {traced_losses.name_of(loss)} has no port")
        return [
            self._completed(_stock_term(loss), place) if loss else None
            for place, loss in enumerate(self.losses)
        ]

    def look_at(self, outputs: Any) -> None:
        """At the real model's. Whether Keras finds the logits depends on layers and options."""
        present = [y for y in flatten(outputs) if y is not None]
        for place, (loss, y) in enumerate(zip(self.losses, present, strict=True)):
            op = getattr(self.graph.outputs[place].node, "op", None)
            if loss and _has_counterpart(loss):
                if _stock_term(loss).kind in (LossKind.CROSS_ENTROPY, LossKind.BINARY):
                    self.reads_logits[place] = _reads_logits(loss, y)
            elif loss and isinstance(op, Activation) and op.name in CROSS_ENTROPIES:
                usual = getattr(self.source.keras.losses, CROSS_ENTROPIES[op.name])
                self.reads_logits[place] = _reads_logits(usual(), y)

    def applied_terms(
        self, outputs: list[np.ndarray], examples: list[np.ndarray]
    ) -> list[Term | None]:
        """After `look_at`. `examples` are of the targets."""
        if examples and len(examples) != len(outputs):
            raise PortsError(f"The model has {len(outputs)} outputs: give targets for each.")
        return [
            self._applied(place, outputs[place], examples) if loss else None
            for place, loss in enumerate(self.losses)
        ]

    def _applied(self, place: int, output: np.ndarray, examples: list[np.ndarray]) -> Term:
        loss, value = self.losses[place], self.graph.outputs[place]
        reads_logits = self.reads_logits.get(place, False)
        if _has_counterpart(loss) and not _reads_both(loss, reads_logits, value):
            term = dataclasses.replace(_stock_term(loss), skips_head=reads_logits)
            if self.source.version == 2 and term.kind is LossKind.BINARY and not reads_logits:
                term = dataclasses.replace(term, log_offset=self.source.keras.backend.epsilon())
            return self._completed(term, place)
        forms = targets.candidates(value.shape, class_axis=getattr(loss, "axis", None) or -1)
        if examples:
            forms = iter([targets.like_example(examples[place], value.shape)])
        has_logits = reads_logits or _reads_both(loss, reads_logits, value)
        given = traced_losses.Output(value, output, has_logits)
        return self._completed(traced_losses.traced_term(self.source, loss, given, forms), place)

    def _completed(self, term: Term, place: int) -> Term:
        reduction = self.losses[place].reduction
        if reduction not in REDUCTIONS:
            raise UnportableError(f"its loss has the reduction {reduction}")
        return dataclasses.replace(
            term,
            weight=self.weights[place],
            reduction=REDUCTIONS[reduction],
            class_weight=self.class_weight,
        )


def _has_counterpart(loss: Any) -> bool:
    return type(loss).__name__ in KINDS and is_stock(loss)


def _reads_both(loss: Any, reads_logits: bool, output: Value) -> bool:
    """Keras 3's smoothing of class numbers takes the probabilities, beside the logits."""
    if not _has_counterpart(loss) or reads_logits:
        return False
    term = _stock_term(loss)
    is_softmax = getattr(getattr(output.node, "op", None), "name", "") == "softmax"
    smooths = term.sparse and term.smoothing and term.takes is Scores.PROBABILITIES
    return bool(smooths and is_softmax and term.ignored is None)


def _reads_logits(loss: Any, output: Any) -> bool:
    """Where a stock cross-entropy does, none of its gradient passes through the output itself."""
    term, labels = _stock_term(loss), tf.zeros_like(output)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(output)
        value = loss(tf.reduce_sum(labels, term.axis) if term.sparse else labels, output)
    return tape.gradient(value, output) is None


def _stock_term(loss: Any) -> Term:
    name = type(loss).__name__
    config, kind = loss.get_config(), KINDS[name]
    scores = Scores.LOGITS if config.get("from_logits") else Scores.PROBABILITIES
    return Term(
        kind,
        scores if kind.classifies else None,
        sparse=name.startswith("Sparse"),
        axis=config.get("axis", -1),
        smoothing=config.get("label_smoothing", 0.0),
        delta=config.get("delta", 1.0),
        ignored=config.get("ignore_class"),
    )
