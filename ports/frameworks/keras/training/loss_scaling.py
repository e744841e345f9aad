"""An optimizer without its loss scale, which changes no step that is taken in float32."""

import dataclasses
from typing import Any

import numpy as np

from ports.frameworks.keras.layers import is_stock
from ports.frameworks.keras.run import Source
from ports.frameworks.opened import Compiled
from ports.graph.optimizers import LossScale

WRAPPERS = ("LossScaleOptimizer", "LossScaleOptimizerV3")
NEVER = 2**31 - 1  # steps, after which a fixed scale would grow
DEFAULTS: dict[str, Any] = {"initial_scale": 2.0**15, "dynamic_growth_steps": 2000}
# Keras 3's wrapper holds a count and a rate of its own, and once it is built, these two.
GOOD_STEPS, SCALE = 2, 3


def unwrapped(source: Source, compiled: Compiled) -> tuple[Compiled, LossScale | None]:
    """With the inner optimizer and its state, where that is wrapped."""
    given, state = compiled.optimizer, compiled.state
    is_saved = isinstance(given, dict)
    name = given["class_name"].rpartition(">")[2] if is_saved else type(given).__name__
    if name in WRAPPERS and is_stock(given if is_saved else type(given)):
        settings = given["config"] if is_saved else _settings(given)
    elif compiled.is_float16 and (source.version == 2 or _begins_with_a_wrapper(state)):
        settings = DEFAULTS | {"inner_optimizer": given}  # `compile` wrapped it, and saved it bare
    else:
        return compiled, None
    scale, good_steps = settings["initial_scale"], 0
    if source.version == 3:
        is_built = len(state) > SCALE + 1
        if is_built:
            scale, good_steps = state[SCALE], int(state[GOOD_STEPS])
        state = state[SCALE + 1 :] if is_built else []
    elif not is_saved:  # Keras 2 saves neither
        scale, good_steps = (
            given.loss_scale,
            0 if given.dynamic_counter is None else given.dynamic_counter,
        )
    inner = dataclasses.replace(compiled, optimizer=settings["inner_optimizer"], state=state)
    interval = int(settings["dynamic_growth_steps"] or NEVER)
    return inner, LossScale(
        float(scale), interval, int(good_steps), float(settings["initial_scale"])
    )


def _begins_with_a_wrapper(state: list[np.ndarray]) -> bool:
    """Whose own rate is zero. Without any state, the model's policy decides."""
    return not state or (len(state) > GOOD_STEPS and not state[1].shape and state[1] == 0)


def _settings(wrapper: Any) -> dict[str, Any]:
    """Not by `get_config`, which needs that of the schedule."""
    names = "inner_optimizer", "initial_scale", "dynamic_growth_steps"
    return {name: getattr(wrapper, name) for name in names}


def take_fixed_scale(optimizer: Any) -> LossScale | None:
    """Keras 3's `loss_scale_factor`, which the optimizer then goes without."""
    if not (factor := getattr(optimizer, "loss_scale_factor", None)):
        return None
    optimizer.loss_scale_factor = None
    return LossScale(float(factor), NEVER, 0, float(factor))
