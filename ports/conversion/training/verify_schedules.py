"""Checking the schedules of a PyTorch port's `training.py`, and supplying those that it lacks."""

import numpy as np

from ports.checking.written_port import WrittenPort
from ports.conversion.training.sides import Sides

SUPPLIED_STEPS = 2048  # more than any check takes


def supply_rates(sides: Sides) -> None:
    """The rest of an optimizer is then checked at the rates of the source's own schedule."""
    tables = {}
    for name, record in sides.setup.optimizers.items():
        if record.schedule and record.schedule.rates and record.lacks_schedule:
            steps = record.step + np.arange(SUPPLIED_STEPS)
            rates = record.schedule.rates(steps)
            tables[name] = dict(zip(steps.tolist(), rates.tolist(), strict=True))
    if tables:
        sides.runner.ask(WrittenPort.supply_rates, tables).result()
