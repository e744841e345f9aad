"""The optimizers of a model that has its own `train_step`, and taking that step."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from ports.errors import users_code
from ports.frameworks.keras import state
from ports.frameworks.keras.run import Source
from ports.frameworks.keras.training import optimizer_state, read_optimizer
from ports.frameworks.keras.training.learner import Arrays, Learner, Pairs
from ports.frameworks.keras.training.optimizer import copy_of
from ports.frameworks.learner import Trial
from ports.frameworks.opened import Compiled
from ports.graph.core import Weight
from ports.graph.step import StepGraph
from ports.graph.training import Gradients, Setup, UnportableError


@dataclasses.dataclass
class Updater:
    optimizer: Any  # a copy, in the state of the user's
    variables: dict[Weight, Any]
    lost: str  # why that state is, if it is


def updaters(
    source: Source,
    compiled: Compiled,
    variables: dict[Weight, Any],
    step: StepGraph | None,
    setup: Setup,
) -> list[Updater]:
    """They are entered in the setup too. Without a `step`, their state tells what each trains."""
    model, found = source.model, []
    live = {name: item for name, item in vars(model).items() if state.is_optimizer(item)}
    if (
        live.keys() - {"optimizer"}
        and "optimizer" in live
        and not live["optimizer"].iterations.numpy()
    ):
        names = [name for name in live if name != "optimizer"]  # which `compile` makes by default
    else:
        names = [*live] or ["optimizer"]
    for name in step.updated if step else names:
        saved = optimizer_state.of_live(live[name]) if name in live else compiled
        built = optimizer_state.built_on(live[name], model.weights) if name in live else []
        if step:
            trained = {weight: variables[weight] for weight in step.updated[name]}
        elif built or len(names) == 1:
            held = {*map(id, built or model.trainable_weights)}
            trained = {weight: v for weight, v in variables.items() if id(v) in held}
        else:
            raise UnportableError(f"{name} has taken no step, so what it trains is unknown")
        optimizer = copy_of(source, saved, stand_in=True)
        order = built or ([*trained.values()] if name in live else None)
        lost = optimizer_state.start(optimizer, source, saved, order)
        read_optimizer.enter(setup, name, source, optimizer, trained)
        found.append(Updater(optimizer, trained, lost))
    return found


class StepLearner(Learner):
    """Its gradients come from a trial of the model's whole step."""

    updaters: list[Updater]
    trial = Trial()
    after: Arrays  # the weights that the last trial ended with

    def gradients(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> Gradients:
        before = self.weights()
        try:
            found = super().gradients(inputs, targets)
            self.after = self.weights()
        finally:
            self.assign(before)
        return dataclasses.replace(found, loss=0.0, logs=self.logs)

    def _record(self, optimizer: Any, pairs: Pairs) -> None:
        super()._record(optimizer, pairs)
        self._move(pairs)

    def _move(self, pairs: Pairs) -> None:
        for gradient, variable in pairs:
            arrays = variable.numpy(), tf.convert_to_tensor(gradient).numpy()
            variable.assign(self.trial.move(*map(np.asarray, arrays)))

    def _update(self, given: dict[Any, Any]) -> Arrays:
        reached = self.received or given  # all, before any batch
        with users_code():
            for updater in self.updaters:
                keys = [key for key in updater.variables if key in reached and key in given]
                updater.optimizer.apply_gradients([(given[k], updater.variables[k]) for k in keys])
        return self.weights()
