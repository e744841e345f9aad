"""Runs, as `templates/runs.html` shows them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from markupsafe import Markup
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ports.errors import PortsError
from ports.framework import Framework
from ports.report.page import FRAMEWORK_COLOURS, INK, inline_figure, new_plot
from ports.runs import curves
from ports.runs.config import RunConfig
from ports.runs.evaluation import Evaluation, evaluate
from ports.runs.folder import Metrics, RunFolder

MAX_RUNS = 20
MAX_CLASSES = 20
MAX_DOTS = 30
# The ten strong colours, then their pale twins.
PALETTE = [to_hex(colormaps["tab20"](i)) for i in (*range(0, 20, 2), *range(1, 20, 2))]


@dataclass(frozen=True)
class Run:
    name: str
    colour: str
    config: RunConfig
    history: list[Metrics]
    evaluation: Evaluation | None
    problem: str  # why there is no evaluation

    @property
    def best(self) -> Metrics:
        return curves.lowest_loss(self.history)

    @property
    def overfits_from(self) -> int | None:
        return curves.overfitting_start(self.history)


class RunsView:
    def __init__(self, paths: Sequence[Path], say: Callable[[str], None]) -> None:
        configs = [RunFolder(path).read_config()[0] for path in paths]
        histories = [RunFolder(path).read_metrics() for path in paths]
        if empty := [path for path, history in zip(paths, histories, strict=True) if not history]:
            raise PortsError(f"{empty[0]} has finished no epoch yet.")
        colours = [FRAMEWORK_COLOURS[Framework(config.framework)] for config in configs]
        colours = colours if len(set(colours)) == len(paths) else PALETTE
        root = Path(os.path.commonpath([path.resolve().parent for path in paths]))
        self.runs = [
            Run(str(path.resolve().relative_to(root)), colour, config, history, *_score(path, say))
            for path, colour, config, history in zip(
                paths, colours, configs, histories, strict=False
            )
        ]
        columns = {key: [getattr(config, key) for config in configs] for key, _ in configs[0]}
        self.differing = {key: values for key, values in columns.items() if len(set(values)) > 1}
        self.shared = {
            k: v[0] for k, v in columns.items() if k not in self.differing and v[0] is not None
        }

    def plot(self, measure: str) -> Markup:
        figure, axes = new_plot()
        for index, run in enumerate(self.runs):
            epochs = [line["epoch"] for line in run.history]
            train, held_out = (
                [line[f"{s}_{measure}"] for line in run.history] for s in ("train", "val")
            )
            # Twins' curves can coincide: the first run's is wider, so that it still shows.
            width = 3 if index == 0 and len(self.runs) == 2 else 1.5
            draw = partial(
                axes.plot, color=run.colour, marker="o" if len(epochs) <= MAX_DOTS else ""
            )
            draw(epochs, train, "--", linewidth=width * 0.7, markersize=width + 1, alpha=0.6)
            draw(epochs, held_out, linewidth=width, markersize=width + 2)
            if run.overfits_from in epochs:
                height = held_out[epochs.index(run.overfits_from)]
                draw(run.overfits_from, height, marker="o", fillstyle="none", markersize=10 + width)
        axes.set_xlabel("epoch", color=INK)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if measure == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        return inline_figure(figure, f"Training and held-out {measure} of each run, by epoch")

    @staticmethod
    def confusion(result: Evaluation) -> tuple[list[str], list[tuple[str, list[int], int]]]:
        """The classes shown, and for each its counts and its total. Of many, the most confused."""
        count, wrong = len(result.class_names), result.labels != result.predictions
        involved = np.concatenate([result.labels[wrong], result.predictions[wrong]])
        most = np.argsort(-np.bincount(involved, minlength=count), kind="stable")
        classes = np.sort(most[:MAX_CLASSES])
        names = [result.class_names[label] for label in classes]
        counts = (
            np.bincount(result.predictions[result.labels == c], minlength=count) for c in classes
        )
        rows = zip(names, counts, strict=True)
        return names, [(name, row[classes].tolist(), int(row.sum())) for name, row in rows]


def _score(path: Path, say: Callable[[str], None]) -> tuple[Evaluation | None, str]:
    """A run that came from another machine, without its data, still has its curves."""
    try:
        return evaluate(path, None, None, None, say), ""
    except PortsError as error:
        say(f"No pictures for {path}: {error.args[0]}")
        return None, error.args[0]
