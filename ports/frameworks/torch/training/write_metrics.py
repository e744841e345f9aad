"""Keras's metrics, as `make_metrics` and `logged_loss` of a PyTorch port's `training.py`."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from ports.codegen.names import Namespace, identifier
from ports.codegen.tree import (
    NONE,
    Assign,
    Conditional,
    Evaluate,
    Expression,
    Function,
    If,
    Name,
    Parameter,
    Return,
    Statement,
    Tuple,
    With,
    call,
    expression,
    omit_if_default,
)
from ports.frameworks import writing
from ports.frameworks.torch.source_file import source_file
from ports.frameworks.torch.training.write_losses import (
    TAKEN_NAMES,
    class_weights,
    inputs_in_order,
    mask_of,
    of_output,
    supplied,
)
from ports.frameworks.torch.training.write_terms import with_type
from ports.frameworks.torch.write_function import write_function
from ports.graph.core import Graph
from ports.graph.fit import Mean, Metric, Stateful, Stock
from ports.graph.orders import Order, source_order
from ports.graph.training import Setup, UnportableError

MODEL, INPUTS, OUTPUTS, TARGETS = Name("model"), Name("inputs"), Name("outputs"), Name("targets")
METRICS, SAMPLE_WEIGHT, PARTS = Name("metrics"), Name("sample_weight"), Name("parts")
CLASS_WEIGHT, MASK = Name("class_weight"), Name("mask")
BATCH_PARAMETERS = (
    Parameter("inputs"),
    Parameter("targets", default=NONE),
    Parameter("sample_weight", default=NONE),
)
OWN_NAMES = ("logged_loss", "make_callbacks", "make_metrics")


def needs_outputs(setup: Setup) -> bool:
    return bool(setup.fit.metrics or setup.fit.output_losses)


def by_keyword(required: Sequence[Parameter]) -> list[Parameter]:
    return [Parameter("*"), *required] if required else []


def passed(parameters: Sequence[Parameter]) -> dict[str, Expression]:
    return {each.name: Name(each.name) for each in parameters if each.name != "*"}


def batch_size(inputs: Expression, graph: Graph) -> Expression:
    first = inputs[0] if graph.inputs[1:] else inputs
    if graph.input_keys:
        is_dict = call("isinstance", inputs, Name("dict"))
        first = Conditional(inputs[graph.input_keys[0]], is_dict, first)
    return call("len", first)


class MetricsWriter:
    def __init__(self, setup: Setup, port: writing.Port, taken: set[str]) -> None:
        """`taken` are the names of the file's other functions."""
        self.setup, self.port, self.graph = setup, port, port.plan.graph
        self.names = Namespace({*taken, *TAKEN_NAMES, *OWN_NAMES, *source_file().taken_names})
        self.written: list[Function] = []

    def leave_out_unwritable(self) -> None:
        fit = self.setup.fit
        if not self.setup.has_loss:
            fit.output_losses = {}
        for metric in [*fit.metrics]:
            try:
                self._made(metric)
            except UnportableError as error:
                fit.leave_out(metric, str(error))

    def functions(self) -> list[Function]:
        made = {metric.name: self._made(metric) for metric in self.setup.fit.metrics}
        body = (Return(call("Metrics", made)),)
        maker = Function("make_metrics", (), body, docstring="They take tensors in Keras's layout.")
        return [*self.written, *([maker] if made else []), self._logged_loss()]

    def _made(self, metric: Metric) -> Expression:
        form = metric.form
        if isinstance(form, Stock):
            return call(form.name, **form.options)
        if isinstance(form, Mean):
            by_value = omit_if_default(form.by_value, False)
            return call("MeanMetric", self._averaged(form.function, metric), by_value=by_value)
        return self._stateful(form, metric)

    def _averaged(self, function: Stock | Graph, metric: Metric) -> Expression:
        if isinstance(function, Graph):
            return self._function(function, metric.name, metric, place=0)
        name = Name(function.name)
        return call("partial", name, **function.options) if function.options else name

    def _stateful(self, form: Stateful, metric: Metric) -> Expression:
        name, place = metric.name, len(form.state)
        result = self._function(form.result, f"{name}_result", metric)
        update = self._function(form.update, f"update_{name}", metric, place)
        options: dict[str, object] = {"names": omit_if_default(form.names, [])}
        if graph := form.weighted_update:
            weighted = self._function(graph, f"weighted_update_{name}", metric, place)
            options["weighted_update"] = weighted
            options["weight_rank"] = omit_if_default(graph.inputs[-1].rank, 1)
        return call("StatefulMetric", [*map(_tensor, form.state)], result, update, **options)

    def _function(self, graph: Graph, name: str, metric: Metric, place: int | None = None) -> Name:
        """The targets are its parameter at `place`, and the outputs the next."""
        code = write_function(graph, self.names.claim(identifier(name, "metric"))).code
        if place is not None:
            y_true, y_pred = (Name(each.name) for each in code.parameters[place : place + 2])
            fitted = Assign(y_true, _as_read(y_true, y_pred, metric, graph.inputs[place + 1].rank))
            code = dataclasses.replace(code, body=(fitted, *code.body))
        self.written.append(code)
        return Name(code.name)

    def _logged_loss(self) -> Function:
        setup, fit, loss = self.setup, self.setup.fit, supplied(self.setup)
        total = Name("total" if loss else "loss")
        batch = MODEL, INPUTS, TARGETS, SAMPLE_WEIGHT
        options = [*class_weights(setup), *by_keyword(loss)]
        if needs_outputs(setup):
            has_parts = len([term for term in setup.terms if term]) > 1
            outputs = OUTPUTS if fit.metrics else Name("_")
            results = Tuple((total, outputs, *([PARTS] if has_parts else [])))
            first = Assign(results, call("loss_and_outputs", *batch, **passed(options)))
        else:
            first = Assign(total, call("compute_loss", *batch, **passed(options)))
        size = batch_size(INPUTS, self.graph) if fit.weighs_batches else expression(1)
        body: list[Statement] = [first, Evaluate(METRICS.method("average", total, size))]
        if fit.output_losses:
            parts = {name: PARTS[place] for place, name in fit.output_losses.items()}
            weight = size if fit.weighs_output_losses else METRICS.method("traced_size", size)
            body.append(Evaluate(METRICS.method("average", parts, weight)))
        if fit.metrics:
            body.append(With(call("torch.no_grad"), tuple(self._updates())))
        parameters = Parameter("metrics"), Parameter("model"), *BATCH_PARAMETERS, *options
        about = "The loss of a batch, which is also entered in the metrics."
        return Function("logged_loss", parameters, (*body, Return(total)), None, about)

    def _updates(self) -> Iterator[Statement]:
        graph, metrics = self.graph, self.setup.fit.metrics
        if any(metric.masked for metric in metrics):
            yield from inputs_in_order(graph)
        for place in dict.fromkeys(metric.output for metric in metrics):
            own = [metric for metric in metrics if metric.output == place]
            order = self.port.output_orders[place]
            y_true = _as_in_keras(of_output(TARGETS, place, graph), own[0].target.order(order))
            y_pred = _as_in_keras(of_output(OUTPUTS, place, graph), order)
            if (y_true, y_pred) != (TARGETS, OUTPUTS):
                names = Name("y_true"), Name("y_pred")
                yield Assign(Tuple(names), Tuple((y_true, y_pred)))
                y_true, y_pred = names
            if any(metric.masked for metric in own):
                yield Assign(MASK, mask_of(self.setup, graph, place) or NONE)
            if class_weights(self.setup) and any(metric.weighted for metric in own):
                by_class = call("sample_weights", y_true, CLASS_WEIGHT)
                both = call("joint_weights", by_class, SAMPLE_WEIGHT)
                yield If(CLASS_WEIGHT, (Assign(SAMPLE_WEIGHT, both),))
            for metric in own:
                update = METRICS[metric.name].method(
                    "update", y_true, y_pred, *self._weights(metric)
                )
                yield Evaluate(update)

    def _weights(self, metric: Metric) -> list[Expression]:
        graph, weights = self.graph, expression(SAMPLE_WEIGHT)
        if len(graph.outputs) > 1:
            key = graph.output_keys[metric.output] if graph.output_keys else metric.output
            weights = call("weights_of_output", SAMPLE_WEIGHT, key)
        if metric.masked:
            return [call("joint_weights", MASK, weights) if metric.weighted else MASK]
        return [weights] if metric.weighted else []


def _as_in_keras(tensor: Expression, order: Order) -> Expression:
    if order == source_order(len(order)):
        return tensor
    return tensor.method("permute", *np.argsort(order))


def _as_read(y_true: Expression, y_pred: Expression, metric: Metric, rank: int) -> Expression:
    """Labels may come with a last axis of one, or without."""
    target = metric.target
    y_true = with_type(y_true, target.dtype)
    if metric.minds_unit_axis:  # so it gets them as they come, as it does in Keras
        return y_true
    if target.axes == source_order(rank):
        return y_true.method("reshape_as", y_pred)
    if target.axes == source_order(rank - 1):
        return y_true.method("reshape", y_pred.attribute("shape")[:-1])
    return y_true


def _tensor(array: np.ndarray) -> Expression:
    dtype = Name(f"torch.{array.dtype.name}") if array.dtype != np.float32 else None
    if array.any():
        return call("torch.tensor", array, dtype=omit_if_default(dtype, None))
    return call("torch.zeros", array.shape, dtype=omit_if_default(dtype, None))
