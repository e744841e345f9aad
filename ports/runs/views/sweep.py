"""A sweep, as `templates/sweep.html` shows it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import colormaps
from matplotlib.ticker import MaxNLocator

from ports.report.page import INK, inline_figure, new_plot
from ports.report.terminal import printable
from ports.runs.sweeps.folder import Results, TrialResult
from ports.runs.sweeps.importance import importance
from ports.runs.wording import brief

MAX_DRAWN = 200  # the best of them
MAX_TICKS = 8
MAX_LABEL = 20
PRUNED = "#c4c9cf"


@dataclass(frozen=True)
class SweepView:
    results: Results

    @property
    def rows(self) -> list[TrialResult]:
        return self.results.ranked + [t for t in self.results.trials if t.state != "complete"]

    @property
    def best_of_each_framework(self) -> list[TrialResult]:
        best: dict[object, TrialResult] = {}
        for trial in self.results.ranked:
            best.setdefault(trial.settings.get("framework"), trial)
        return list(best.values())

    @property
    def importance(self) -> dict[str, float]:
        return importance(self.results)

    def curves(self) -> Markup:
        figure, axes = new_plot()
        pruned = [(trial, PRUNED) for trial in self.results.trials if trial.state == "pruned"]
        for trial, colour in [*pruned[:MAX_DRAWN], *self._coloured()]:
            epochs = range(1, len(trial.curve) + 1)
            axes.plot(
                epochs,
                trial.curve,
                color=colour,
                linewidth=1.3,
                marker="o",
                markersize=3,
                markevery=[-1],
            )
        axes.set_xlabel("epoch", color=INK)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        return inline_figure(figure, f"{self.results.metric} of each trial, by epoch")

    def parallel_coordinates(self) -> Markup:
        trials, colours = zip(*self._coloured(), strict=True)
        columns = {name: [t.settings[name] for t in trials] for name in self.results.swept}
        columns[self.results.metric] = [trial.value for trial in trials]
        figure, axes = new_plot(max(11, 1.2 * len(columns)), 3.8)
        heights = []
        for x, (name, values) in enumerate(columns.items()):
            places, ticks = _scale(
                values, name in self.results.log_scale, name in self.results.swept
            )
            heights.append(places)
            axes.axvline(x, color=INK, linewidth=0.8)
            for y, label in ticks:
                text = axes.annotate(label, (x, y), (6, 0), textcoords="offset points", va="center")
                text.set(fontsize=9, backgroundcolor="#ffffffd0")
        # Trials that share values would hide each other.
        shifts = np.zeros((len(trials), len(columns)))
        shifts[:, :-1] = np.linspace(-0.015, 0.015, len(trials))[:, None]
        for line, colour in zip(np.transpose(heights) + shifts, colours, strict=True):
            axes.plot(line, color=colour, linewidth=1.4)
        axes.set_xticks(range(len(columns)), list(columns))
        axes.set(yticks=[], ylim=(-0.07, 1.07), frame_on=False)
        return inline_figure(figure, "Each trial as a line through its settings and its result")

    def _coloured(self) -> list[tuple[TrialResult, np.ndarray]]:
        """The complete trials, from worst to best, so that the best is drawn on top."""
        trials = self.results.ranked[:MAX_DRAWN]
        colours = colormaps["viridis"](np.linspace(0, 0.95, len(trials)))
        return list(zip(trials, colours, strict=True))[::-1]


def _scale(
    values: Sequence[Any], log: bool, setting: bool
) -> tuple[np.ndarray, list[tuple[float, str]]]:
    """Each value's height from 0 to 1, and the labels of the axis."""
    distinct = sorted(set(values))
    few = len(distinct) <= (MAX_TICKS if setting else 1)
    if few or isinstance(distinct[0], str):
        steps = np.linspace(0, 1, len(distinct)) if distinct[1:] else np.array([0.5])
        places, marks = steps[[distinct.index(value) for value in values]], distinct
    else:
        spaced, straighten = (np.geomspace, np.log) if log else (np.linspace, np.asarray)
        kind = round if isinstance(distinct[0], int) else float
        marks = [kind(mark) for mark in spaced(distinct[0], distinct[-1], 5)]
        ends = straighten([distinct[0], distinct[-1]])
        places, steps = (np.interp(straighten(each), ends, [0, 1]) for each in (values, marks))
    labels = (printable(brief(mark)) for mark in marks)
    short = (label if len(label) <= MAX_LABEL else f"…{label[-MAX_LABEL:]}" for label in labels)
    return places, list(zip(steps, short, strict=True))
