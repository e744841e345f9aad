"""Comparing updates that the first steps do not reach: as a schedule moves, or in a long run."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ports.comparison.training.schedules import NO_RATE, SAME_RATE
from ports.comparison.training.steps import Arrays, Steps
from ports.errors import ModelError
from ports.frameworks.keras import optimizer as keras_optimizer
from ports.frameworks.keras import setup as keras_setup
from ports.frameworks.torch import setup as torch_setup

GRADIENT_SIZE = 1.0
# The bounds of a long run, in updates and in the values that all of them move.
LONG_RUN, SHORTEST_RUN, LONGEST_RUN, MAX_VALUES = 64, 12, 1000, 1 << 26


def across_changes(
    steps: Steps, keras: keras_setup.Training, like: Arrays, stretches: dict[int, np.ndarray]
) -> Iterator[str]:
    """Equal rates can give unlike steps, as a momentum may hold the rate. Yields what is left."""
    for start, rates in stretches.items():
        with steps.restoring(), keras_optimizer.moved_on(keras.source, keras.optimizer, start):
            if not _moved_on(steps.torch, start, rates[0]):
                yield f"the updates after {start:,} steps, where the schedule changes most"
                continue
            for taken in range(start, start + len(rates)):
                steps.compare_later_update("scheduled", like, GRADIENT_SIZE, taken)


def _moved_on(torch: torch_setup.Training, steps: int, rates: np.ndarray) -> bool:
    """Whether it arrived at these rates. A hook may need gradients, or count only real steps."""
    with suppress(ModelError):
        torch.move_on(steps)
        arrived = torch.plan(1).rates
        return len(arrived) == 1 and np.allclose(arrived[0], rates, SAME_RATE, NO_RATE)
    return False


def in_a_long_run(
    steps: Steps, keras: keras_setup.Training, like: Arrays, most: int
) -> Iterator[str]:
    """An optimizer of the user's may act only now and then. Yields what is left."""
    if keras.is_stock and steps.torch.is_stock:
        return
    affordable = MAX_VALUES // max(sum(array.size for array in like.values()), 1)
    count = min(max(LONG_RUN, keras.period), LONGEST_RUN, max(affordable, SHORTEST_RUN), most)
    with steps.restoring():
        for taken in range(count):
            steps.compare_later_update("later", like, GRADIENT_SIZE, taken)
    yield f"what a hand-written optimizer or hook does after {count:,} updates"
