"""The parameter groups of PyTorch's optimizers, with what their schedulers do to them."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ports.graph.core import Weight
from ports.graph.optimizers import Optimizer, Schedule, ScheduleKind
from ports.graph.step_formulas import Number
from ports.graph.training import Setup

# An optimizer whose schedule is left to the user is checked at this rate.
HELD_RATE = 0.01


class Course(NamedTuple):
    """What a group is set to, as its scheduler moves on."""

    rates: np.ndarray
    momenta: np.ndarray | None = None  # where the scheduler sets those too


class Trial(NamedTuple):
    """Where a port's course is wanted: at these steps, or after epochs with these metrics."""

    steps: np.ndarray
    metrics: list[float]


@dataclass(frozen=True)
class Scheduler(Schedule):
    """Its `settings` are the formulas' arguments, in which the groups differ."""

    rate: Number = 0.0
    momentum: Number | None = None
    # The source's own values at these steps of the scheduler, to check a port against.
    positions: np.ndarray = field(default_factory=lambda: np.arange(0), compare=False)
    course: Course = field(default=Course(np.zeros(0)), compare=False)
    ends: bool = False  # the source raises after the last of them


@dataclass(frozen=True)
class Plateau:
    """A `ReduceLROnPlateau`, as it acts on one group."""

    settings: dict[str, Any]  # PyTorch's arguments, where they are not the defaults
    min_lr: float
    monitor: str  # the key in Keras's logs
    progress: tuple[float, int, int] | None  # the best value, the bad epochs, the cooldown left
    # Made-up values of the metric, and the source's own rates after each.
    metrics: list[float] = field(compare=False)
    course: Course = field(compare=False)


@dataclass
class Group(Optimizer):
    owner: str = ""  # the name of its optimizer
    places: list[int] = field(default_factory=list)  # among that one's groups, which it stands for
    share: float = 1.0  # of the largest rate in that, before any schedule
    counts: dict[Weight, int] = field(default_factory=dict)  # the steps that each weight has taken
    plateau: Plateau | None = None
    by_epochs: Scheduler | None = None  # in place of a schedule, where epochs have no known length
    clips_all: bool = False  # the gradients of weights in no group count in the clipping

    @property
    def position(self) -> int:
        """The optimizer's steps since its schedule began."""
        return self.step - self.schedule.start if self.schedule else self.step

    @property
    def epoch(self) -> int:
        """How far `by_epochs` has come."""
        return self.step - self.by_epochs.start if self.by_epochs else 0

    @property
    def scheduler(self) -> Scheduler | None:
        return self.schedule if isinstance(self.schedule, Scheduler) else self.by_epochs

    def drop_schedule(self, name: str) -> None:
        """It is left to the user, who continues from the same position."""
        start = self.step - self.position
        self.schedule = Schedule(ScheduleKind.OTHER, {}, start=start, other_name=name)
        self.plateau = self.by_epochs = None


def groups_of(setup: Setup) -> list[Group]:
    """Empty for a setup of Keras's."""
    return [record for record in setup.optimizers.values() if isinstance(record, Group)]
