"""For the comparer: a model's whole step, of which one optimizer's share is looked at."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

from ports.frameworks.keras import layers, state
from ports.frameworks.keras.training import optimizer_state
from ports.frameworks.keras.training.learner import Arrays, Pairs
from ports.frameworks.keras.training.optimizer import copy_of
from ports.frameworks.keras.training.own_step import StepLearner, Updater
from ports.frameworks.keras.training.setup import Training
from ports.frameworks.structures import flatten
from ports.graph.core import Weight
from ports.graph.training import Gradients

CLIPPING_METHODS = ("_clip_gradients", "_transform_gradients")  # the latter is a legacy optimizer's


@dataclass
class Share:
    """An optimizer that the step uses, and the weights that it updates."""

    optimizer: Any
    weights: dict[Weight, Any] = field(default_factory=dict)


class ShareLearner(StepLearner):
    # Clipping and constraints count as part of the step, where a PyTorch loop has them.
    inlines = False
    focus: Any = None  # the optimizer whose gradients count; None is all
    shares: dict[int, Share]  # of the last trial, by the optimizer's id
    unknown: list[str]  # the variables that it updated, and that are not among `variables`

    def look_at(self, share: Share, optimizer: Any) -> None:
        """`optimizer` is a copy, which then takes the updates."""
        self.focus, self.trained = share.optimizer, share.weights
        self.updaters = [Updater(optimizer, share.weights, lost="")]

    def gradients(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> Gradients:
        self.shares, self.unknown = {}, []
        with _amplified(self.trial.gain):
            found = super().gradients(inputs, targets)
        self.steps_other_optimizer = False
        return found

    def restoring(self) -> ExitStack:
        stack = ExitStack()
        for item in (self.model, *(updater.optimizer for updater in self.updaters)):
            stack.enter_context(state.restoring(item))
        return stack

    def _record(self, optimizer: Any, pairs: Pairs) -> None:
        share = self.shares.setdefault(id(optimizer), Share(optimizer))
        for _, variable in pairs:
            if (key := self.keys.get(id(variable.handle))) is None:
                self.unknown.append(layers.weight_name(variable))
            else:
                share.weights[key] = self.variables[key]
        if self.inlines:
            pairs = _clipped(optimizer, pairs)
        if self.focus in (None, optimizer):
            super()._record(optimizer, pairs)
        else:
            self._move(pairs)
        for _, variable in pairs:
            if self.inlines and variable.constraint:
                variable.assign(variable.constraint(variable))

    def _update(self, given: dict[Any, Any]) -> Arrays:
        [updater] = self.updaters
        patches: list[layers.Patch] = [(updater.optimizer, n, list) for n in CLIPPING_METHODS]
        patches += [(variable, "_constraint", None) for variable in updater.variables.values()]
        with layers.patched(patches if self.inlines else []):
            return super()._update(given)


def _clipped(optimizer: Any, pairs: Pairs) -> Pairs:
    if not hasattr(optimizer, "_clip_gradients"):
        return list(optimizer._transform_gradients(pairs))
    gradients = optimizer._clip_gradients([gradient for gradient, _ in pairs])
    return [(gradient, variable) for gradient, (_, variable) in zip(gradients, pairs, strict=True)]


@contextmanager
def _amplified(gain: float) -> Iterator[None]:
    original = tf.GradientTape.gradient

    def gradient(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if gain != 1 and not args and all(hasattr(x, "assign") for x in flatten(sources)):
            gains = tf.nest.map_structure(lambda y: gain * tf.ones_like(y), target)
            kwargs.setdefault("output_gradients", gains)
        return original(tape, target, sources, *args, **kwargs)

    with mock.patch.object(tf.GradientTape, "gradient", gradient):
        yield


def narrowed(training: Training, share: Share) -> Training:
    """The setup of one optimizer, with a copy of that in its present state."""
    own = copy.copy(training)
    own.weights, own.variables = [*share.weights], share.weights
    if share.optimizer is not training.optimizer:  # which stands for the compiled one
        saved = optimizer_state.of_live(share.optimizer)
        own.compiled = replace(training.compiled, optimizer=saved.optimizer, state=saved.state)
    given = own.compiled.optimizer
    built = optimizer_state.built_on(given, own.model.weights) if state.is_optimizer(given) else []
    own.optimizer = copy_of(own.source, own.compiled)
    optimizer_state.start(own.optimizer, own.source, own.compiled, built)
    return own
