"""A loop over steps that runs at any length, and trains, on every backend."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops


def scan(
    step: Callable[..., Any],
    state: list[Any],
    sequences: list[Any],
    first: list[Any] | None = None,
    updates_variables: bool = False,
) -> Any:
    """Call `step(*state, *items)` on the items of the sequences, along their first axis.

    It gives the next state, and then any outputs. The result is the last state, and then each
    output of every step, stacked. `first` has an item to begin each stack with.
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

    def unrolled(turns: int = 0) -> list[Any]:
        rows = [start]
        for t in range(turns):
            rows.append(turn(rows[-1], [sequence[t] for sequence in sequences])[0])
        outputs = zip(*(row[count:] for row in rows), strict=True)
        return [*rows[-1][:count], *(ops.stack(list(items)) for items in outputs)]

    def scanned() -> list[Any]:
        if not ops.is_tensor(length) or len(sequences) == 1:
            last, stacks = ops.scan(turn, start, sequences)
        else:  # in a `tf.function`, it takes only one sequence of an open length
            last, stacks = ops.scan(
                lambda before, t: turn(before, [sequence[t] for sequence in sequences]),
                start,
                ops.arange(length),
            )
        outputs = zip(start[count:], stacks[count:], strict=True)
        return [*last[:count], *(ops.concatenate([head[None], rest]) for head, rest in outputs)]

    if ops.is_tensor(length):
        results = ops.cond(length > 0, scanned, unrolled)
    elif length == 0 or (updates_variables and keras.backend.backend() == "jax"):
        results = unrolled(length)  # JAX's scan lets no random seed or statistic change
    else:
        results = scanned()
    return results[0] if len(results) == 1 else results
