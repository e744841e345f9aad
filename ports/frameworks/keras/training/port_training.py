"""Taking steps with a written Keras port's `training.py`."""

import inspect
from collections import defaultdict
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ports.errors import users_code
from ports.frameworks.keras import layers
from ports.frameworks.keras.port_inputs import packed
from ports.frameworks.keras.training.learner import Learner
from ports.frameworks.loaded import LoadedPort, execute
from ports.frameworks.structures import mapped
from ports.graph import objective
from ports.graph.groups import HELD_RATE, Course, Trial


def _compiled(port: LoadedPort) -> Any:
    """With a stand-in for each part that the user must supply."""
    with users_code():
        compile_model = execute(port.folder / "training.py").compile_model
    parameters = inspect.signature(compile_model).parameters
    is_by_name = parameters["lr"].annotation is not Any
    stand_ins = {
        "loss": "mse",
        "optimizer": keras.optimizers.SGD(),
        "lr": defaultdict(lambda: HELD_RATE) if is_by_name else HELD_RATE,
    }
    required = {name: stand_ins[name] for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
    with users_code():
        return compile_model(port.model, run_eagerly=True, **required)


def learner_of(port: LoadedPort) -> Learner:
    model = _compiled(port)

    def pack(inputs: list[np.ndarray], targets: list[np.ndarray]) -> tuple[Any, Any]:
        x, remaining = [*map(keras.ops.array, inputs)], map(keras.ops.array, targets)
        if model is not port.model:  # a trainer around it
            return packed(port.model, x), objective.packed([*model.target_keys], [*remaining])
        return packed(model, x), mapped(lambda _: next(remaining), model.output)

    return Learner(model, layers.port_variables(model), pack)


def courses(port: LoadedPort, trials: dict[int, Trial]) -> dict[int, Course]:
    """Of the groups at these places."""
    found: dict[int, Course] = {}
    for place, trial in trials.items():
        if not found or trial.metrics:  # which moves the rates
            model = _compiled(port)
        optimizer = model.optimizer
        group = getattr(optimizer, "groups", [optimizer])[place]
        with users_code():
            if trial.metrics:
                found[place] = _after_epochs(model, group, trial.metrics)
            elif callable(group._learning_rate):
                found[place] = _at_steps(group._learning_rate, trial.steps)
            else:
                _, [callback] = model.fit.args
                found[place] = _at_steps(callback.schedules[place], trial.steps)
    return found


def _at_steps(schedule: Any, steps: np.ndarray) -> Course:
    def values(function: Any) -> np.ndarray:
        return np.broadcast_to(function(tf.constant(steps, tf.int32)), steps.shape)

    return Course(
        values(schedule), values(schedule.momentum) if "momentum" in dir(schedule) else None
    )


def _after_epochs(model: Any, group: Any, metrics: list[float]) -> Course:
    _, callbacks = model.fit.args
    rates = []
    for epoch, metric in enumerate(metrics):
        for callback in callbacks:
            callback.set_model(model)
            callback.on_epoch_end(epoch, {callback.monitor: metric})
        rates.append(float(group.learning_rate))
    return Course(np.array(rates))
