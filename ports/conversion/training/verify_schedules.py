"""Checking the schedules of a PyTorch port's `training.py`, and supplying those that it lacks."""

import numpy as np

from ports import tolerances
from ports.checking.written_port import WrittenPort
from ports.conversion.training.sides import Sides
from ports.errors import MismatchError
from ports.graph.core import Graph
from ports.graph.optimizers import Optimizer
from ports.graph.training import SetupPart

SUPPLIED_STEPS = 2048  # more than any check takes, besides those that it skips
FIRST_STEPS, SPREAD_STEPS = 256, 512  # all of the first, and so many over the whole range
MIN_HORIZON, MAX_HORIZON = 10**6, 10**9
MAX_LANDMARKS = 64
ROUNDING = 1e-6  # of the largest rate nearby, where a difference of two cancels


def supply_rates(sides: Sides) -> None:
    """The rest of an optimizer is then checked at the rates of the source's own schedule."""
    tables = {}
    for name, record in sides.setup.optimizers.items():
        if record.running and record.lacks_schedule:
            steps = record.calls + np.arange(SUPPLIED_STEPS + record.period)
            rates = record.running.rates(steps)
            tables[name] = dict(zip(steps.tolist(), rates.tolist(), strict=True))
    if tables:
        sides.runner.ask(WrittenPort.supply_rates, tables).result()


def schedules_hold(sides: Sides) -> bool:
    """Each traced schedule that parts from the source's at some step is entered as missing."""
    setup, hold = sides.setup, True
    if SetupPart.OPTIMIZER in setup.missing:
        return hold
    for name, record in setup.optimizers.items():
        if (schedule := record.schedule) and schedule.function:
            record.schedule = schedule.as_missing()
            with setup.trying(SetupPart.SCHEDULE):
                steps = _steps(schedule.function, record.calls)
                _compare(sides, record, sides.port.schedules[name], steps)
                record.schedule = schedule
            hold &= not record.lacks_schedule
    return hold


def _compare(sides: Sides, record: Optimizer, function: str, steps: np.ndarray) -> None:
    assert record.running
    answer = sides.runner.ask(WrittenPort.rates, function, steps.tolist())
    expected, actual = record.running.rates(steps), np.array(answer.result())
    largest = np.maximum.accumulate(np.abs(np.nan_to_num(expected, posinf=0, neginf=0)))
    drift = tolerances.STEP_ROUNDING * steps * _slopes(record, steps)
    close = np.isclose(actual, expected, tolerances.UPDATES, ROUNDING * largest + drift, True)
    if not close.all():
        place = close.argmin()
        raise MismatchError(
            f"at step {steps[place]:,} its port gives a rate of {actual[place]:.6g}, "
            f"and Keras {expected[place]:.6g}"
        )


def _slopes(record: Optimizer, steps: np.ndarray) -> np.ndarray:
    """How far the source's rate moves in a step near each of these. One jump does not count."""
    assert record.running
    stride = 1 + (tolerances.STEP_ROUNDING * steps).astype(np.int64)  # which float32 can tell
    near = (steps[:, None] + stride[:, None] * np.arange(-2, 3)).clip(0)
    moves = np.abs(np.diff(record.running.rates(near.ravel()).reshape(near.shape)))
    return np.sort(np.nan_to_num(moves, posinf=0))[:, -2] / stride


def _steps(function: Graph, now: int) -> np.ndarray:
    """The first, the next, those around each number in it and each sum of two, and a spread."""
    values = (value for node in function.all_nodes() for value in node.inputs)
    constants = (x.constant for x in values if x.constant is not None)
    numbers = {float(n) for x in constants if x.dtype.kind in "iuf" for n in x.ravel()}
    marks = np.array([0, now, *sorted(n for n in numbers if 1 < n < MAX_HORIZON)[-MAX_LANDMARKS:]])
    marks = np.unique(marks[:, None] + marks).astype(np.int64)
    horizon = min(max(marks.max(), now, 1), MAX_HORIZON)
    parts = (
        np.arange(FIRST_STEPS),
        (marks[:, None] + np.arange(-1, 3)).ravel(),
        np.linspace(0, horizon, SPREAD_STEPS),
        np.geomspace(FIRST_STEPS, max(10 * horizon, MIN_HORIZON), SPREAD_STEPS),
    )
    return np.unique(np.concatenate(parts).clip(0).astype(np.int64))
