"""A Keras source's metrics and callbacks: read into its setup, and run for the check of a port."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from ports.errors import ModelError, users_code
from ports.frameworks.evaluator import Batch, Epoch, Logs, Scored
from ports.frameworks.keras import layers
from ports.frameworks.keras.training import callbacks, metrics, read_metrics
from ports.frameworks.keras.training.setup import Training
from ports.frameworks.structures import flatten
from ports.graph.targets import Target, candidates, probe_rows
from ports.graph.training import Setup, UnportableError


@contextmanager
def evaluating(
    training: Training, setup: Setup, given_callbacks: Any, runs_eagerly: bool
) -> Iterator["Evaluator"]:
    """Fills `setup.fit`, while `training` is running. `runs_eagerly` is as the user compiled it."""
    with ExitStack() as stack:
        evaluator = Evaluator(training, setup)
        with warnings.catch_warnings(action="ignore"):
            evaluator.read_output_losses(runs_eagerly)
            evaluator.read_metrics(stack)
        with layers.patched(evaluator.container):
            evaluator.callbacks = callbacks.read_callbacks(training.source, setup, given_callbacks)
        yield evaluator


class Evaluator:
    def __init__(self, training: Training, setup: Setup) -> None:
        self.training, self.source, self.model = training, training.source, training.model
        self.setup, self.fit = setup, setup.fit
        self.fit.weighs_batches = self.source.version == 3 or bool(training.compiled.loss)
        self.container: list[layers.Patch] = []  # of the compiled metrics, for the model
        self.logged: dict[str, metrics.Logged] = {}
        self.callbacks: dict[str, Any] = {}  # Keras's own, by their titles
        self.outputs = [np.asarray(y) for y in flatten(training.outputs) if y is not None]
        self.forms = [*map(self._form, range(len(self.outputs)))]

    def read_output_losses(self, runs_eagerly: bool) -> None:
        """Keras 3 weighs them by the batch's size, which only the first trace of a step knows."""
        if len([term for term in self.setup.terms if term]) < 2:
            return
        outputs = self.training.outputs
        try:
            self.fit.output_losses = metrics.output_losses(self.model, self._targets(), outputs)
        except ModelError:
            return  # so the loss fails its own check
        self.fit.weighs_output_losses = self.source.version == 2 or runs_eagerly

    def read_metrics(self, stack: ExitStack) -> None:
        training, compiled = self.training, self.training.compiled
        if not (compiled.metrics or compiled.weighted_metrics):
            return
        batch = self._targets(), training.outputs
        try:
            patch, logged = stack.enter_context(metrics.container(self.source, compiled, *batch))
        except ModelError as error:
            self.fit.left_out["the metrics"] = f"Keras cannot build them: {error}"
            return
        self.container, self.logged = [patch], {each.name: each for each in logged}
        for each in logged:
            try:
                self._read_metric(each)
            except UnportableError as error:
                self.fit.left_out[f"the metric {each.name}"] = str(error)

    def _read_metric(self, logged: metrics.Logged) -> None:
        setup, place = self.setup, logged.output
        if not setup.has_stock_step:
            raise UnportableError("it is computed in the training step")
        shape, form = self.training.graph.outputs[place].shape, self.forms[place]
        y_pred = probe_rows(self.outputs[place])
        y_true = form.made_up(y_pred, np.random.default_rng(0))
        real = [y for y in flatten(self.training.outputs) if y is not None][place]
        batch = tf.constant(y_true), tf.constant(y_pred), hasattr(real, "_keras_logits")
        reader = read_metrics.MetricReader(self.source, logged, shape, form)
        self.fit.metrics.append(reader.read(*batch, place in setup.masks, bool(setup.terms[place])))

    def _form(self, place: int) -> Target:
        """That of the targets of an output, which its loss decides where it has one."""
        term, shape = self.setup.terms[place], self.training.graph.outputs[place].shape
        if term and term.target:
            return term.target
        dense, *others = candidates(shape, term.axis if term else -1)
        is_sparse = term.sparse if term else metrics.is_sparse(self.training.compiled)
        labels = (form for form in others if form.classes and None not in form.axes)
        return next(labels, dense) if is_sparse else dense

    def _targets(self) -> Any:
        random = np.random.default_rng(0)
        made_up = [
            form.made_up(y, random) for form, y in zip(self.forms, self.outputs, strict=True)
        ]
        return self.training.pack(self.training.inputs, made_up)[1]

    def evaluate(self, batches: list[Batch]) -> Logs:
        carried = {metric.name for metric in self.fit.metrics}
        patches = [*self.container, (self.model, "test_function", None)]
        for name in self.logged.keys() - carried:
            patches += metrics.silenced(self.logged[name].metric)
        if not self.setup.has_loss:
            patches.append((self.model, "compute_loss", lambda *_, **__: tf.zeros(())))
        elif self.fit.output_losses and not self.fit.weighs_output_losses:
            patches.append((self.model, "_run_eagerly", False))
        with tf.device("CPU"), layers.patched(patches), warnings.catch_warnings(action="ignore"):
            first, *others = map(self._dataset, batches)
            for other in others:
                first = first.concatenate(other)
            with users_code():
                return _arrays(self.model.evaluate(first, return_dict=True, verbose=0))

    def _dataset(self, batch: Batch) -> Any:
        weights = () if batch.weights is None else (batch.weights,)
        x, y = self.training.pack(batch.inputs, batch.targets)
        return tf.data.Dataset.from_tensors((_with_tuples(x), _with_tuples(y), *weights))

    def measure(self, name: str, batches: list[Scored]) -> Logs:
        metric = self.logged[name].metric
        with tf.device("CPU"), warnings.catch_warnings(action="ignore"), users_code():
            metric.reset_state()
            for batch in batches:
                tensors = (tf.constant(x) for x in batch if x is not None)
                read_metrics.update(self.source, metric, *tensors)
            return _arrays({name: metric.result()})

    def rehearse(self, place: int, rate: float, history: list[dict[str, float]]) -> list[Epoch]:
        callback = self.callbacks[self.fit.callbacks[place].title]
        return callbacks.rehearse(callback, rate, history)


def _with_tuples(structure: Any) -> Any:
    """`tf.data` would stack a list."""
    if isinstance(structure, dict):
        return {key: _with_tuples(item) for key, item in structure.items()}
    return tuple(map(_with_tuples, structure)) if isinstance(structure, list | tuple) else structure


def _arrays(logs: dict[str, Any]) -> Logs:
    """A metric may give a dict, whose items Keras logs by their own names."""
    found: Logs = {}
    for name, value in logs.items():
        found |= _arrays(value) if isinstance(value, dict) else {name: np.array(value, np.float64)}
    return found
