"""Keras's own training step, in two halves: the gradients, and the update from given ones."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np
import tensorflow as tf

from ports.errors import our_code, users_code
from ports.frameworks.keras import layers, state
from ports.frameworks.keras.steady import Draws, steady
from ports.frameworks.learner import shares_of
from ports.graph.training import Gradients

Arrays = dict[Any, np.ndarray]
Pairs = list[tuple[Any, Any]]  # gradients and their variables
Receiver = Callable[[Any, Pairs], None]  # of an optimizer, and what it was given


class Learner:
    """Takes the steps of a compiled model. Arrays have the keys of `variables`."""

    def __init__(
        self,
        model: Any,
        variables: dict[Any, Any],
        pack: Callable[[list[np.ndarray], list[np.ndarray]], tuple[Any, Any]],
        class_weight: dict[int, float] | None = None,
    ) -> None:
        """`pack` nests flat inputs and targets as the model takes them."""
        self.model, self.variables, self.pack = model, variables, pack
        self.class_weight, self.optimizer = class_weight, model.optimizer
        self.keys = {id(variable.handle): key for key, variable in variables.items()}
        trainable = {id(variable) for variable in model.trainable_weights}
        self.trained = {key: v for key, v in variables.items() if id(v) in trainable}
        self.own_methods = state.own_methods(model)
        self.optimizers = list(filter(state.is_optimizer, state.reachable(model)))
        self.steps_other_optimizer = False
        self.replays = False  # Dropout layers then drop, by masks that are entered in `draws`
        self.sample_weight: np.ndarray | None = None
        # What the last batch left.
        self.batch: tuple[Any, Any] = None, None
        self.draws: Draws = []
        self.logs: dict[str, float] = {}
        self.received: Arrays = {}
        self.rows: Arrays = {}  # the ids of each sparse gradient

    def gradients(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> Gradients:
        """What the optimizer is given in training mode, with nothing random. It stays idle."""
        self.batch, self.received, self.rows = self.pack(inputs, targets), {}, {}
        loss = self._train_on_batch(self._record)
        found = {
            key: self.received[key] if key in self.received else np.zeros(v.shape, np.float32)
            for key, v in self.trained.items()
        }
        return Gradients(loss, found, sparse=bool(self.rows))

    def weigh(self, sample_weight: np.ndarray | None) -> None:
        self.sample_weight = sample_weight

    def drop_terms(self) -> None:
        """From now on, the loss is only what the layers and their weights add to it."""
        attributes = vars(self.model)
        if "_compile_loss" in attributes:
            attributes["_compile_loss"] = None
        else:  # Keras 2
            attributes["compiled_loss"] = type(attributes["compiled_loss"])(None)
        attributes["train_function"], self.class_weight = None, None

    def penalty(self) -> Gradients:
        """The share of the loss that the weights alone decide, and the gradients that it has."""
        with tf.GradientTape() as tape, users_code():
            total = tf.add_n([0.0, *map(tf.reduce_sum, penalties_of(self.model))])
        pairs = zip(self.trained, tape.gradient(total, [*self.trained.values()]), strict=True)
        found = {key: tf.convert_to_tensor(g).numpy() for key, g in pairs if g is not None}
        return Gradients(float(total), found)

    def apply(self, gradients: Arrays) -> Arrays:
        """Update the weights that the last batch reached, and give all weights."""
        return self._update({key: tf.constant(array) for key, array in gradients.items()})

    def apply_sparse(self, gradients: Arrays) -> Arrays:
        """The same, with each gradient shared out among the ids that the last batch looked up."""
        given = {key: tf.constant(array) for key, array in gradients.items()}
        for key, ids in self.rows.items():
            shares = (gradients[key][ids].T * shares_of(ids)).T.astype(np.float32)
            given[key] = tf.IndexedSlices(*map(tf.constant, (shares, ids, gradients[key].shape)))
        return self._update(given)

    def weights(self) -> Arrays:
        return {key: np.array(variable.numpy()) for key, variable in self.variables.items()}

    def assign(self, arrays: Arrays) -> None:
        for key, array in arrays.items():
            self.variables[key].assign(array)

    def skip_ahead(self, steps: int) -> None:
        """Advance the optimizer's count, and each other count that the last batch advances."""
        scalars = [x for x in state.reachable(self.model) if isinstance(x, tf.Variable)]
        before = [(variable, variable.numpy()) for variable in scalars if not variable.shape.rank]
        self._train_on_batch(self._record)
        for variable, value in before:
            if variable.dtype.is_numeric and variable.numpy() == value + 1:
                variable.assign_add(steps)
        self.optimizer.iterations.assign_add(steps)

    def restoring(self) -> AbstractContextManager[object]:
        return state.restoring(self.model)

    def _update(self, given: dict[Any, Any]) -> Arrays:
        if "train_step" not in self.own_methods:
            reached = self.received or given  # all, before any batch
            pairs = [(given[key], v) for key, v in self.trained.items() if key in reached]
            with users_code():
                self.optimizer.apply_gradients(pairs)
            return self.weights()

        # Such a step may do more around the update, so it runs whole, with these gradients.
        methods = [
            (self.optimizer, n, getattr(self.optimizer, n)) for n in _entry_points(self.optimizer)
        ]

        def substitute(optimizer: Any, pairs: Pairs) -> None:
            if optimizer is self.optimizer:
                swapped = [(given.get(self.keys.get(id(v.handle)), g), v) for g, v in pairs]
                with layers.patched(methods):
                    optimizer.apply_gradients(swapped)

        self._train_on_batch(substitute)
        return self.weights()

    def _train_on_batch(self, receive: Receiver) -> float:
        """The loss that Keras reports. What an optimizer is given goes to `receive` instead."""
        self.draws = []
        patches = [patch for item in self.optimizers for patch in diverted(item, receive)]
        if "train_step" in self.own_methods:
            patches.append(_fed_as_by_fit(self.model))
        with ExitStack() as stack:
            stack.enter_context(steady(self.model, self.draws if self.replays else None))
            stack.enter_context(layers.patched(patches))
            if self.own_methods:  # or a `tf.function` among them would keep its trace of this
                stack.enter_context(layers.as_one_graph(self.model))
            with tf.device("CPU"), users_code():
                logs = self.model.train_on_batch(
                    *self.batch, self.sample_weight, self.class_weight, return_dict=True
                )
        logs = logs if isinstance(logs, dict) else {}
        self.logs = {key: float(np.mean(x)) for key, x in logs.items() if not isinstance(x, dict)}
        return self.logs.get("loss", math.nan)

    def _record(self, optimizer: Any, pairs: Pairs) -> None:
        def keep(key: Hashable, dense: np.ndarray, ids: np.ndarray | None = None) -> None:
            self.received[key] = self.received.get(key, 0) + dense
            if ids is not None:
                self.rows[key] = ids.copy()

        with our_code():
            self.steps_other_optimizer |= optimizer is not self.optimizer
            for gradient, variable in pairs:
                if (key := self.keys.get(id(variable.handle))) is not None:
                    tensors = [tf.convert_to_tensor(gradient)]
                    if isinstance(gradient, tf.IndexedSlices):
                        tensors.append(gradient.indices)
                    tf.numpy_function(functools.partial(keep, key), tensors, [])  # in a graph too


def penalties_of(model: Any) -> list[Any]:
    """Those of `model.losses` that no call has left."""
    if hasattr(model, "_get_regularization_losses"):
        return model._get_regularization_losses()
    functions = (f for layer in model._flatten_layers() for f in layer._callable_losses)  # Keras 2
    return [term for term in (function() for function in functions) if term is not None]


def _fed_as_by_fit(model: Any) -> layers.Patch:
    """`train_on_batch` adds None for the sample weights, which a step need not expect."""
    train_step = model.train_step

    def fed(data: tuple[Any, ...]) -> Any:
        x, *rest = (item for item in data if item is not None)
        return train_step((x, *rest) if rest else x)

    return model, "train_step", fed


def _entry_points(optimizer: Any) -> list[str]:
    """The methods through which it takes gradients."""
    return [name for name in ("apply_gradients", "apply") if hasattr(optimizer, name)]


def diverted(optimizer: Any, receive: Receiver) -> list[layers.Patch]:
    @tf.autograph.experimental.do_not_convert
    def apply_gradients(grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any) -> None:
        receive(optimizer, [(g, variable) for g, variable in grads_and_vars if g is not None])

    def apply(grads: Any, trainable_variables: Any = None) -> None:
        variables = trainable_variables or optimizer._trainable_variables
        apply_gradients(zip(grads, variables, strict=True))

    stand_ins = {"apply_gradients": apply_gradients, "apply": apply}
    return [(optimizer, name, stand_ins[name]) for name in _entry_points(optimizer)]
