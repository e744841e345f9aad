"""A branch on the size of an open axis, and one with a side that must not be taken."""

from collections.abc import Callable
from typing import Any

import keras
from keras import layers, ops


def cond_on_size(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Where the size is known only one side is traced, so the other need not run at that size."""
    if isinstance(condition, bool):
        return if_true() if condition else if_false()
    return ops.cond(condition, if_true, if_false)


def cond_with_state(
    condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any], layer: layers.Layer
) -> Any:
    """For sides that update the layer's statistics or seeds, which JAX lets out only as results."""
    if keras.backend.backend() != "jax":
        return ops.cond(condition, if_true, if_false)
    state = layer.non_trainable_variables

    def run(side: Callable[[], Any]) -> tuple[Any, list[Any]]:
        with keras.StatelessScope([(each, each.value) for each in layer.variables]) as scope:
            return side(), [scope.get_current_value(each) for each in state]

    result, values = ops.cond(condition, lambda: run(if_true), lambda: run(if_false))
    for variable, value in zip(state, values, strict=True):
        variable.assign(value)
    return result


class Always(layers.Layer):
    """Gives back a condition, and raises unless it has the only outcome that was verified."""

    def __init__(self, outcome: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.outcome = outcome
        self.supports_jit = False  # compiled code cannot raise

    def call(self, condition: Any) -> Any:
        message = "No input was found for this side of the branch, so it was not verified."
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            tf.debugging.Assert(condition == self.outcome, [message])
        elif bool(condition) != self.outcome:
            raise ValueError(message)
        return condition
