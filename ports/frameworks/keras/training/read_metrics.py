"""A Keras metric as a record: a helper where there is one, and else graphs over its variables."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from ports.errors import ModelError, users_code
from ports.frameworks.keras import layers
from ports.frameworks.keras.function_graph import read_function
from ports.frameworks.keras.run import Source
from ports.frameworks.keras.training import stock_metrics
from ports.frameworks.keras.training.metrics import Logged, variables_of
from ports.frameworks.structures import flatten, mapped
from ports.graph.core import Graph, Shape, Value
from ports.graph.fit import Mean, Metric, Stateful, Stock
from ports.graph.targets import PASS_TARGETS, Target, other_unit_axis
from ports.graph.training import UnportableError

WORDS = ("accuracy", "acc")  # which Keras resolves by the shape of the targets


def update(source: Source, metric: Any, y_true: Any, y_pred: Any, weights: Any = None) -> None:
    """As the container of the compiled metrics calls it."""
    if source.version == 2 and (y_true.shape.rank, y_pred.shape.rank) == (1, 2):
        y_true = y_true[:, None]
    metric.update_state(y_true, y_pred, sample_weight=weights)


class MetricReader:
    """Of one metric. Its methods raise `UnportableError`."""

    def __init__(self, source: Source, logged: Logged, output: Shape, target: Target) -> None:
        self.source, self.logged, self.metric = source, logged, logged.metric
        self.output, self.target = output, target
        self.is_wrapper = isinstance(self.metric, source.keras.metrics.MeanMetricWrapper)

    def read(
        self, y_true: Any, y_pred: Any, has_logits: bool, has_mask: bool, has_loss: bool
    ) -> Metric:
        """The tensors are of a batch. Without a loss, the form of the targets is only a guess."""
        logged = self.logged
        if logged.unread:
            raise UnportableError(logged.unread)
        try:
            with tf.device("CPU"), users_code():
                result = self._on_one_batch(y_true, y_pred)  # which may make its variables
                reads_logits = has_logits and self._reads_logits(y_true, y_pred, result)
        except ModelError as error:
            why = f"with targets {self.target.description} it raises {str(error).rstrip('.')}; "
            why += f"if it takes others, {PASS_TARGETS}"
            raise UnportableError(why) from error
        masked = has_mask and (self.is_wrapper or self.source.version == 2)
        form = (
            stock_metrics.stock_class(self.metric, self.source.version)
            or self._mean(has_loss)
            or self._stateful([*result] if isinstance(result, dict) else [], masked)
        )
        is_traced = not isinstance(getattr(form, "function", form), Stock)
        minds = is_traced and self._minds_unit_axis(y_true, y_pred, result)
        options = logged.weighted, masked, reads_logits, minds
        return Metric(logged.name, form, logged.output, self.target, *options)

    def _minds_unit_axis(self, y_true: Any, y_pred: Any, usual: Any) -> bool:
        try:
            with tf.device("CPU"), users_code():
                other = self._on_one_batch(tf.constant(other_unit_axis(y_true.numpy())), y_pred)
        except ModelError:
            return False
        return not _are_equal(other, usual)

    def _on_one_batch(self, y_true: Any, y_pred: Any) -> Any:
        self.metric.reset_state()
        update(self.source, self.metric, y_true, y_pred)
        result = mapped(np.array, self.metric.result())
        self.metric.reset_state()
        return result

    def _reads_logits(self, y_true: Any, y_pred: Any, usual: Any) -> bool:
        """A cross-entropy takes those that a softmax or a sigmoid has attached to its result."""
        if stock_metrics.stock_class(self.metric, self.source.version):
            return False
        marked = tf.constant(y_pred.numpy())
        marked._keras_logits = 5 - 10 * y_pred
        return not _are_equal(self._on_one_batch(y_true, marked), usual)

    def _mean(self, has_loss: bool) -> Mean | None:
        metric, wrapper = self.metric, self.source.keras.metrics.MeanMetricWrapper
        methods = "update_state", "result", "reset_state"
        if any(getattr(type(metric), name) is not getattr(wrapper, name) for name in methods):
            return None
        function: Stock | Graph | None = stock_metrics.stock_function(metric)
        is_word = metric.name.rpartition("_")[2].lower() in WORDS
        if function == Stock("categorical_accuracy", {}) and is_word and not has_loss:
            function = Stock("class_accuracy", {})
        if function is None:
            function = self._graph(self._values, self._batch(), metric._fn)
        return Mean(function, by_value=self.source.version == 2)

    def _values(self, y_true: Any, y_pred: Any) -> Any:
        if self.source.version == 2:
            y_true = tf.cast(y_true, y_pred.dtype)
            if (y_true.shape.rank, y_pred.shape.rank) == (1, 2):
                y_true = y_true[:, None]
        return self.metric._fn(y_true, y_pred, **self.metric._fn_kwargs)

    def _stateful(self, names: list[str], masked: bool) -> Stateful:
        metric, variables = self.metric, variables_of(self.metric)
        if not variables:
            raise UnportableError("it keeps its state in Python, and not in variables")
        count = len(variables)

        def next_state(*tensors: Any) -> list[Any]:
            with _holding(variables, tensors[:count]) as values:
                update(self.source, metric, *tensors[count:])
            return values

        def result(*tensors: Any) -> Any:
            with _holding(variables, tensors):
                found = metric.result()
                return [*map(tf.convert_to_tensor, found.values() if names else [found])]

        def read_update(*weights: Value) -> Graph:
            inputs = [*self._state(variables), *self._batch(), *weights]
            return self._graph(next_state, inputs, type(metric).update_state)

        weights = Value(self.output[:-1] if masked else self.output[:1], name="sample_weight")
        return Stateful(
            [np.array(variable.numpy()) for variable in variables],
            self._graph(result, self._state(variables), type(metric).result),
            read_update(),
            read_update(weights) if masked or self.logged.weighted else None,
            names,
        )

    def _state(self, variables: list[tf.Variable]) -> list[Value]:
        """Each under the name of the attribute that holds it."""
        names = {}
        for name, item in vars(self.metric).items():
            names[id(item)] = names[id(getattr(item, "_value", item))] = name
        return [
            Value(tuple(each.shape), each.dtype.name, names.get(id(each), _own_name(each)))
            for each in variables
        ]

    def _batch(self) -> list[Value]:
        return [self.target.value(self.output, "y_true"), Value(self.output, name="y_pred")]

    def _graph(self, function: Callable[..., Any], inputs: list[Value], written: Any) -> Graph:
        return read_function(self.source.keras, function, inputs, "it", written)


def _are_equal(a: Any, b: Any) -> bool:
    pairs = zip(flatten(a), flatten(b), strict=True)
    return all(np.array_equal(x, y, equal_nan=True) for x, y in pairs)


def _own_name(variable: tf.Variable) -> str:
    return variable.name.rpartition("/")[2].partition(":")[0]


@contextmanager
def _holding(variables: list[tf.Variable], tensors: Sequence[Any]) -> Iterator[list[Any]]:
    """Meanwhile the variables read as these tensors, and assignments go to the list instead."""
    values = list(tensors)

    def methods(place: int) -> dict[str, Callable[..., Any]]:
        def read(*_: Any, **__: Any) -> Any:
            return values[place]

        def assign(value: Any, *_: Any, **__: Any) -> Any:
            values[place] = tf.convert_to_tensor(value, variables[place].dtype)
            return values[place]

        return {
            **dict.fromkeys(("value", "read_value", "_read_variable_op"), read),
            "assign": assign,
            "assign_add": lambda delta, *_, **__: assign(read() + delta),
            "assign_sub": lambda delta, *_, **__: assign(read() - delta),
        }

    patches = [
        (variable, name, method)
        for place, variable in enumerate(variables)
        for name, method in methods(place).items()
    ]
    with layers.patched(patches):
        yield values
