"""Comparing updates that the first steps do not reach: as a schedule moves, or in a long run."""

import numpy as np

from ports.comparison.training.paired_weights import KerasArrays
from ports.comparison.training.schedules import NO_RATE, SAME_RATE
from ports.comparison.training.steps import Check, Steps
from ports.errors import ModelError
from ports.frameworks.keras.training import optimizer as keras_optimizer
from ports.frameworks.keras.training import setup as keras_setup
from ports.frameworks.torch.training import setup as torch_setup

SHORTEST_RUN, USUAL_RUN, LONGEST_RUN = 12, 64, 1000  # in updates
MAX_VALUES = 1 << 26  # that all the updates of a run move


def compare_where_schedule_changes(
    steps: Steps, keras: keras_setup.Training, like: KerasArrays, stretches: dict[int, np.ndarray]
) -> None:
    """Equal rates can still give unlike steps, as a momentum may hold the earlier rates."""
    for start, rates in stretches.items():
        with steps.restoring(), keras_optimizer.moved_on(keras.source, keras.optimizer, start):
            if _move_on(steps.torch, start, expected_rates=rates[0]):
                for steps_taken in range(start, start + len(rates)):
                    steps.compare_later_update(Check.SCHEDULED_UPDATE, like, steps_taken)
            else:
                steps.observed.not_compared.append(
                    f"the updates after {start:,} steps, where the schedule changes most"
                )


def _move_on(torch: torch_setup.Training, steps: int, expected_rates: np.ndarray) -> bool:
    """Whether it arrived at those rates. A hook may need gradients, or count only real steps."""
    try:
        torch.move_on(steps)
        rates = torch.plan(1).rates
    except ModelError:
        return False
    return len(rates) == 1 and np.allclose(rates[0], expected_rates, SAME_RATE, NO_RATE)


def compare_long_run(
    steps: Steps, keras: keras_setup.Training, like: KerasArrays, max_steps: int
) -> None:
    """An optimizer or a hook of the user's own may act only now and then."""
    if keras.is_stock and steps.torch.is_stock:
        return
    values = sum(array.size for array in like.values())
    affordable = max(MAX_VALUES // max(values, 1), SHORTEST_RUN)
    wanted = max(USUAL_RUN, keras.period)
    count = min(wanted, affordable, LONGEST_RUN, max_steps)
    with steps.restoring():
        for steps_taken in range(count):
            steps.compare_later_update(Check.LATE_UPDATE, like, steps_taken)
    steps.observed.not_compared.append(
        f"what a hand-written optimizer or hook does after {count:,} updates"
    )
