"""Checking the schedules of a Keras port's `training.py` against PyTorch's own schedulers."""

import numpy as np

from ports import tolerances
from ports.checking.written_port import WrittenPort
from ports.conversion.training.sides import Sides
from ports.errors import MismatchError
from ports.graph.groups import Course, Group, Scheduler, Trial, groups_of
from ports.graph.training import SetupPart

LARGEST_RATE = 1e3  # past which a rate that keeps growing is of no use
LAST_STEP = 2**31 - 1  # that Keras counts


def group_schedules_hold(sides: Sides) -> bool:
    """Each that fails is left to the user."""
    setup = sides.setup
    groups = [] if SetupPart.OPTIMIZER in setup.missing else groups_of(setup)
    trials = {place: trial for place, group in enumerate(groups) if (trial := _trial(group))}
    if not trials:
        return True
    try:
        courses = sides.runner.ask(WrittenPort.courses, trials).result()
        faults = {groups[i].owner: why for i in trials if (why := _fault(groups[i], courses[i]))}
    except MismatchError as error:
        faults = {groups[place].owner: str(error) for place in trials}
    for group in groups:
        name = group.scheduler.name if group.scheduler else "ReduceLROnPlateau"
        if group.owner in faults:
            why = f"the scheduler {name} has no port: {faults[group.owner]}"
            setup.missing.setdefault(SetupPart.SCHEDULE, why)
            group.drop_schedule(name)
        elif group.scheduler:
            sides.not_compared.append(_not_compared(group.scheduler))
        elif group.plateau:
            sides.not_compared.append(
                f"whether ReduceLROnPlateau watches {group.plateau.monitor}; `compile_model` takes "
                "another `monitor`"
            )
    return not faults


def _trial(group: Group) -> Trial | None:
    if group.plateau:
        return Trial(np.arange(0), group.plateau.metrics)
    if not (schedule := group.scheduler):
        return None
    # The first of the optimizer's steps at each position, and then the last.
    first = schedule.positions * schedule.every
    return Trial(np.minimum(np.stack([first, first + schedule.every - 1]), LAST_STEP), [])


def _fault(group: Group, actual: Course) -> str:
    if group.plateau:
        wrong = ~np.isclose(actual.rates, group.plateau.course.rates, tolerances.UPDATES, 0)
        return f"its rate differs after {wrong.argmax() + 1} epochs" if wrong.any() else ""
    schedule = group.scheduler
    assert schedule and schedule.course.momenta is not None
    steady = group.settings.get("beta_1", group.settings.get("momentum", 0.0))
    momenta = np.full_like(actual.rates, steady) if actual.momenta is None else actual.momenta
    counted = (schedule.positions + 1) * schedule.every <= LAST_STEP
    for what, ours, theirs in (
        ("rate", actual.rates, schedule.course.rates),
        ("momentum", momenta, schedule.course.momenta),
    ):
        if (wrong := _differs(ours, theirs, schedule.positions) & counted).any():
            side, place = np.argwhere(wrong)[0]
            return (
                f"at its step {schedule.positions[place]:,} the {what} is {theirs[place]:.6g}, "
                f"and its formula gives {ours[side, place]:.6g}"
            )
    return ""


def _differs(actual: np.ndarray, expected: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """By more than float32 explains: in the value, beside the peak, and in the step's number."""
    judged = np.abs(expected) <= LARGEST_RATE
    expected = np.where(judged, expected, 0)
    moves = np.abs(np.diff(expected, prepend=expected[0], append=expected[-1]))
    limits = (
        tolerances.UPDATES * np.abs(expected)
        + tolerances.LAST_DIGIT * np.abs(expected).max()
        + tolerances.STEP_ROUNDING * positions * np.maximum(moves[:-1], moves[1:])
    )
    return judged & ~(np.abs(actual - expected) <= limits)


def _not_compared(schedule: Scheduler) -> str:
    line = f"the rates of {schedule.name} after its step {schedule.positions[-1]:,}"
    return f"{line}, where PyTorch's raises" if schedule.ends else line
