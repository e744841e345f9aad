"""A loop over steps that runs at any length, and trains, on every backend."""

from collections.abc import Callable
from typing import Any

import keras
from keras import layers, ops


def scan(
    step: Callable[..., Any],
    state: list[Any],
    sequences: list[Any],
    first: list[Any] | None = None,
    layer: layers.Layer | None = None,
) -> Any:
    """Call `step(*state, *items)` on the items of the sequences, along their first axis.

    It gives the next state, and then any outputs. The result is the last state, and then each
    output of every step, stacked. `first` has an item to begin each stack with. A step may update
    the statistics and seeds of `layer`.
    """
    count = len(state)

    def turn(before: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
        after = keras.tree.flatten(step(*before[:count], *items))
        after = [ops.convert_to_tensor(result) for result in after]
        return after, after  # on TensorFlow, `ops.scan` stacks only what it also carries

    if first is None:
        start, _ = turn(state, [sequence[0] for sequence in sequences])
        sequences = [sequence[1:] for sequence in sequences]
    else:
        start = [ops.convert_to_tensor(item) for item in (*state, *first)]
    length = ops.shape(sequences[0])[0]

    def without_turns() -> list[Any]:
        return [*start[:count], *(head[None] for head in start[count:])]

    def with_turns() -> list[Any]:
        if layer is not None and keras.backend.backend() == "jax":
            last, stacks = scan_with_variables(turn, start, sequences, layer)
        elif ops.is_tensor(length) and len(sequences) > 1:  # which `ops.scan` cannot take
            last, stacks = ops.scan(
                lambda before, t: turn(before, [sequence[t] for sequence in sequences]),
                start,
                ops.arange(length),
            )
        else:
            last, stacks = ops.scan(turn, start, sequences)
        outputs = zip(start[count:], stacks[count:], strict=True)
        return [*last[:count], *(ops.concatenate([head[None], rest]) for head, rest in outputs)]

    if ops.is_tensor(length):
        results = ops.cond(length > 0, with_turns, without_turns)
    else:
        results = with_turns() if length else without_turns()
    return results[0] if len(results) == 1 else results


def scan_with_variables(
    turn: Callable[..., Any], start: list[Any], sequences: list[Any], layer: layers.Layer
) -> tuple[list[Any], list[Any]]:
    """JAX lets a variable change in a loop only as one of the values that it carries."""
    weights = [(weight, weight.value) for weight in layer.trainable_variables]
    changing = layer.non_trainable_variables

    def carrying(carried: tuple[list[Any], list[Any]], items: list[Any]) -> tuple[Any, Any]:
        before, values = carried
        with keras.StatelessScope([*weights, *zip(changing, values, strict=True)]) as scope:
            after, outputs = turn(before, items)
        return (after, [scope.get_current_value(variable) for variable in changing]), outputs

    values = [variable.value for variable in changing]
    (last, values), stacks = ops.scan(carrying, (start, values), sequences)
    for variable, value in zip(changing, values, strict=True):
        variable.assign(value)
    return last, stacks
