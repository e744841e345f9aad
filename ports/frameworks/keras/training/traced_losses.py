"""A loss that has no counterpart in PyTorch, and the mask of an output, read as graphs."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from ports.errors import ModelError, users_code
from ports.frameworks.keras import function_graph
from ports.frameworks.keras.run import Source
from ports.frameworks.structures import flatten
from ports.graph.core import Graph, Value
from ports.graph.targets import PASS_TARGETS, Target, probe_rows
from ports.graph.text import has_text
from ports.graph.training import LossKind, Term, UnportableError
from ports.ops.activation import Activation
from ports.ops.noise import Noise
from ports.ops.sampling import draws


@dataclasses.dataclass
class Output:
    """One of the model's, as its loss gets it."""

    value: Value
    example: np.ndarray
    has_logits: bool  # Keras finds those behind its softmax or sigmoid


def name_of(loss: Any) -> str:
    """Of the user's function or class, where there is one."""
    function = getattr(loss, "fn", loss)
    function = getattr(function, "func", function)
    name = getattr(function, "__name__", type(function).__name__)
    return "custom_loss" if name == "<lambda>" else name


def traced_term(source: Source, loss: Any, output: Output, forms: Iterable[Target]) -> Term:
    """`loss` is a `Loss`. It is read for the first form of target that it takes."""
    title = f"the loss {name_of(loss)}"
    target = _first_taken(source, loss, output.example, forms, title)
    y_true = target.value(output.value.shape, "y_true")
    y_true.dtype = _dtype(source, target)

    def read(name: str, finish: Callable[[Any], Any]) -> Graph:
        def function(targets: Any, scores: Any) -> Any:
            return _with_mask(_unreduced(source, loss, targets, finish(scores)))

        inputs = [dataclasses.replace(y_true), Value(output.value.shape, name=name)]
        written = getattr(loss, "fn", loss.call)
        graph = function_graph.read_function(source.keras, function, inputs, title, written)
        graph.name = name_of(loss)
        _refuse_chance(graph, title)
        return graph

    if output.has_logits:
        graph = read("logits", _head(source, output.value))
        readers = graph.consumers().get(graph.inputs[1], [])
        if not all(isinstance(node.op, Activation) for node in readers):
            return Term(LossKind.TRACED, function=graph, target=target, skips_head=True)
    return Term(LossKind.TRACED, function=read("y_pred", lambda y: y), target=target)


def mask_function(source: Source, place: int) -> Graph:
    """Keras's mask of an output, from the model's inputs."""
    title = "the mask of its output"

    def mask(*tensors: Any) -> Any:
        return flatten(source.call([*tensors]))[place]._keras_mask

    if has_text(source.inputs):
        raise UnportableError(f"{title} comes from text")
    inputs = [Value(value.shape, value.dtype, value.name) for value in source.inputs]
    for value in inputs if len(inputs) == 1 else ():
        value.name = "x"
    graph = function_graph.read_function(source.keras, mask, inputs, title, model=source.model)
    _refuse_chance(graph, title)
    return graph


def _refuse_chance(graph: Graph, title: str) -> None:
    if any(draws(node.op) or isinstance(node.op, Noise) for node in graph.all_nodes()):
        raise UnportableError(f"{title} depends on random numbers")


def _dtype(source: Source, target: Target) -> str:
    """Keras 3 gives every loss floats."""
    is_whole = np.dtype(target.dtype).kind in "iu"
    return "int64" if source.version == 2 and is_whole else "float32"


def _unreduced(source: Source, loss: Any, y_true: Any, y_pred: Any) -> Any:
    if source.version == 2 and (y_true.shape.rank, y_pred.shape.rank) == (1, 2):
        y_true = y_true[:, None]  # as its `compile` does
    return loss.call(y_true, y_pred)


def _with_mask(losses: Any) -> Any:
    """A cross-entropy with `ignore_class` attaches one."""
    mask = getattr(losses, "_keras_mask", None)
    return losses if mask is None else [losses, mask]


def _head(source: Source, output: Value) -> Callable[[Any], Any]:
    op = output.node.op if output.node else None
    assert isinstance(op, Activation)
    if op.name == "sigmoid":
        return source.keras.activations.sigmoid
    return lambda logits: source.keras.activations.softmax(logits, axis=op.axis)


def _first_taken(
    source: Source, loss: Any, example: np.ndarray, forms: Iterable[Target], title: str
) -> Target:
    y_pred, failure = probe_rows(example), None
    for target in forms:
        y_true = target.made_up(y_pred, np.random.default_rng(0)).astype(_dtype(source, target))
        try:
            with tf.device("CPU"), users_code():
                _unreduced(source, loss, tf.constant(y_true), tf.constant(y_pred))
        except ModelError as error:
            failure = failure or f"with targets {target.description} it raises {error}"
        else:
            return target
    raise UnportableError(f"{title} takes none of the usual targets; {PASS_TARGETS}: {failure}")
