"""A Keras model's training setup: compiled anew so that it can be run, and as a record."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ports.errors import users_code
from ports.frameworks.keras import layers, state
from ports.frameworks.keras.run import Source
from ports.frameworks.keras.training import (
    compiling,
    losses,
    optimizer_state,
    read_optimizer,
    weight_rules,
)
from ports.frameworks.keras.training import optimizer as optimizers
from ports.frameworks.keras.training.learner import Learner
from ports.frameworks.opened import Compiled
from ports.frameworks.structures import as_one, flatten, mapped
from ports.graph.core import Graph
from ports.graph.training import Setup, Term, UnportableError
from ports.ops.activation import Activation
from ports.ops.augmentation import Augmentation
from ports.ops.noise import Noise
from ports.report.causes import Cause


class Surprise(NamedTuple):
    """Where `fit` does not do what the layers say."""

    cause: Cause
    clause: str


class BatchKeys(NamedTuple):
    """Those of a dict of inputs, and of a dict of targets, in the order of the flat lists."""

    inputs: list[str]
    targets: list[str]


class Training:
    """The source's losses, and a copy of its optimizer."""

    def __init__(
        self,
        source: Source,
        graph: Graph,
        compiled: Compiled,
        class_weight: tuple[float, ...] | None,
        inputs: list[np.ndarray],
        in_parts: bool = False,
    ) -> None:
        """With `in_parts`, an optimizer or a schedule that has no port is entered as missing."""
        self.source, self.graph, self.compiled = source, graph, compiled
        self.class_weight, self.model = class_weight, source.model
        weights = [*graph.weights(), *(graph.step.weights() if graph.step else ())]
        self.weights = list(dict.fromkeys(weight.root for weight in weights))
        self.variables = {weight: source.variable_of(weight) for weight in self.weights}
        self.optimizer = optimizers.copy_of(source, compiled, stand_in=in_parts)
        # Why its saved state is lost, if it is.
        self.lost = optimizer_state.start(self.optimizer, source, compiled)
        self.inputs, self.outputs = inputs, _outputs(source, inputs)
        self.holds_parts = False
        self.was_traced = (
            bool(vars(self.model).get("train_function")) and not self.model.run_eagerly
        )

    def train_whole(self, model: Any) -> None:
        """Take the steps of this model, whose parts the source holds side by side."""
        self.source, self.holds_parts = copy.copy(self.source), True
        self.source.model = self.model = model

    @property
    def step(self) -> int:
        return int(self.optimizer.iterations.numpy())

    @property
    def is_stock(self) -> bool:
        return layers.is_stock(type(self.optimizer))

    @property
    def averages(self) -> bool:
        """Whether the optimizer keeps a moving average, which `fit` puts in the weights' place."""
        return bool(getattr(self.optimizer, "use_ema", False))

    @property
    def period(self) -> int:
        """The updates after which the optimizer has done all that its settings ask for."""
        period = getattr(self.optimizer, "gradient_accumulation_steps", None) or 1
        if self.averages and self.optimizer.ema_overwrite_frequency:
            period *= self.optimizer.ema_overwrite_frequency
        return period

    def reset(self) -> None:
        self.optimizer = optimizers.copy_of(self.source, self.compiled)
        optimizer_state.start(self.optimizer, self.source, None)

    def terms(self) -> list[Term | None]:
        return losses.TermReader(self.source, self.graph, self.compiled, self.class_weight).stock()

    def applied_terms(self, examples: list[np.ndarray]) -> list[Term | None]:
        """With what each loss reads in `fit`: the logits, or the output itself.

        `examples` are the user's, of each output's targets.
        """
        reading = losses.TermReader(self.source, self.graph, self.compiled, self.class_weight)
        arrays = [np.asarray(y) for y in flatten(self.outputs) if y is not None]
        with warnings.catch_warnings(action="ignore"), tf.device("CPU"), users_code():
            if self._needs_graph():
                look = tf.autograph.experimental.do_not_convert(reading.look_at)
                traced = tf.function(lambda tensors: look(self.source.call(tensors)))
                traced.get_concrete_function([tf.constant(x) for x in self.inputs])
            else:
                reading.look_at(self.outputs)
        return reading.applied_terms(arrays, examples)

    def describe_optimizers(self, setup: Setup) -> None:
        read_optimizer.enter(setup, "optimizer", self.source, self.optimizer, self.variables)
        setup.constraints = weight_rules.constraints(self.weights)

    def describe(self) -> Setup:
        """For the comparer, which knows the stock losses."""
        setup = Setup(self.terms(), penalties=weight_rules.penalties(self.weights))
        self.describe_optimizers(setup)
        if setup.missing:
            raise UnportableError(next(iter(setup.missing.values())))
        return setup

    def keys(self) -> BatchKeys:
        structure, inputs = self.source.structure, self.source.inputs
        keys = {}
        if isinstance(structure, dict):
            keys = {id(value): key for key, value in structure.items()}
        outputs = self.graph.output_keys or getattr(self.model, "output_names", None) or ()
        return BatchKeys([keys.get(id(value), value.name) for value in inputs], list(outputs))

    def masked(self) -> list[bool]:
        """For each output, whether Keras leaves its masked steps out of the loss."""
        return [getattr(y, "_keras_mask", None) is not None for y in flatten(self.outputs)]

    def surprises(self) -> Iterator[Surprise]:
        model = self.model
        if getattr(model, "_is_compiled", False):  # only Keras 2 has this
            then = model._compiled_trainable_state
            if changed := [layer.name for layer, was in then.items() if layer.trainable != was]:
                clause = f"`fit` ignores that {changed[0]}.trainable was set after `compile`"
                yield Surprise(Cause.FROZEN, clause)
        elif changed := self._frozen_since_fit():
            clause = f"`fit` ignores that {changed[0]} was frozen or thawed after `compile`"
            yield Surprise(Cause.FROZEN, clause)
        is_random = any(
            isinstance(node.op, Noise | Augmentation) for node in self.graph.all_nodes()
        )
        fit_calls_it = "train_step" not in state.own_methods(model)
        if is_random and fit_calls_it and not getattr(model, "_call_has_training_arg", True):
            clause = "`fit` leaves dropout off, as the model's `call` takes no `training`"
            yield Surprise(Cause.DROPOUT, clause)

    def _frozen_since_fit(self) -> list[str]:
        """Keras 3 goes on with the step that it traced for the weights that trained then."""
        model, optimizer = self.model, self.compiled.optimizer
        if not self.was_traced or state.own_methods(model) or not state.is_optimizer(optimizer):
            return []
        then = {*map(id, optimizer_state.built_on(optimizer, model.weights))}
        changed = then ^ {*map(id, model.trainable_weights)} if then else set()
        return [layers.weight_name(weight) for weight in model.weights if id(weight) in changed]

    @contextmanager
    def running(
        self,
        eagerly: bool = False,
        in_graph: bool = False,
        with_loss: bool = True,
        kind: type[Learner] = Learner,
    ) -> Iterator[Learner]:
        """Meanwhile the model is compiled with our optimizer. It then ends as it began."""
        eagerly = eagerly or not (in_graph or self._needs_graph())
        class_weight = dict(enumerate(self.class_weight)) if self.class_weight else None
        compiled = self.compiled if with_loss else None
        with compiling.compiled_anew(self.source, compiled, self.optimizer, eagerly):
            yield kind(self.model, self.variables, self.pack, class_weight)

    def _needs_graph(self) -> bool:
        """A loss finds the logits behind some softmaxes only in a graph, which `fit` builds."""
        if getattr(self.model, "run_eagerly", False):
            return False
        for value, output in zip(self.graph.outputs, flatten(self.outputs), strict=True):
            op = value.node.op if value.node else None
            has_head = isinstance(op, Activation) and op.name in ("softmax", "sigmoid")
            if has_head and not hasattr(output, "_keras_logits"):
                return True
        return False

    def pack(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> tuple[Any, Any]:
        if self.holds_parts:
            return as_one([*map(tf.constant, inputs)]), as_one([*map(tf.constant, targets)])
        x, remaining = self.source.packed([*map(tf.constant, inputs)]), map(tf.constant, targets)
        if self.graph.step or not targets:
            return x, as_one([*remaining], self.graph.output_keys)
        return x, mapped(lambda _: next(remaining, None), self.outputs)


def _outputs(source: Source, inputs: list[np.ndarray]) -> Any:
    """As the model nests them, with what Keras attaches to each."""
    tensors = [tf.constant(x) for x in inputs]
    with layers.keeping(source.state_variables), tf.device("CPU"), users_code():
        return source.call(tensors)
