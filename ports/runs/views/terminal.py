"""Training, predictions, evaluations and sweeps, in the terminal."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ports.report.terminal import say, table
from ports.runs.wording import brief

if TYPE_CHECKING:
    from ports.frameworks.trainer import OnBatch
    from ports.runs.evaluation import Evaluation
    from ports.runs.prediction import Predictions
    from ports.runs.sweeps.folder import Results

MAX_CLASS_ROWS = 20
BEST_TRIALS = 5


def show_predictions(result: "Predictions") -> None:
    marks = result.marks
    rows = [["image", "prediction", "probability", "label" if marks else ""]]
    columns = result.images, result.labels, result.probabilities.max(1), result.expected
    for image, label, probability, expected in zip(*columns, strict=True):
        mark = ""
        if expected is not None:
            mark = expected if expected == label else f"{expected} (wrong)"
        rows.append([str(image), label, f"{probability:.1%}", mark])
    table(rows)
    if marks:
        say(f"Accuracy: {sum(marks) / len(marks):.1%} ({sum(marks)} of {len(marks)})")
        if unlabelled := len(result.images) - len(marks):
            say(f"Not scored: {unlabelled} image(s) that the labels file does not name.")


def show_evaluations(results: Sequence["Evaluation"]) -> None:
    """A column for each run."""
    names = list(dict.fromkeys(name for result in results for name in result.class_names))
    names = names if len(names) <= MAX_CLASS_ROWS else []
    headings = ["run", "framework", "model", "epoch", "training time", "images", "loss", "accuracy"]
    columns = [
        [
            str(result.run),
            result.config.framework,
            result.config.model,
            str(result.epoch),
            f"{result.train_seconds:.1f} s",
            f"{len(result.labels):,}",
            f"{result.loss:.4f}",
            *(_share(result.accuracy(name)) for name in (None, *names)),
        ]
        for result in results
    ]
    table(list(zip([*headings, *(f"  class {name}" for name in names)], *columns, strict=True)))
    first, *others = results
    for other in others:
        if (share := first.agreement(other)) is not None:
            say(
                f"{first.run} and {other.run} predict the same class for {share:.2%} of the images."
            )


def show_sweep(results: "Results") -> None:
    say(f"{results.tally}. The best:")
    rows = [
        [str(trial.number), *map(brief, [trial.value, *trial.settings.values()])]
        for trial in results.ranked[:BEST_TRIALS]
    ]
    table([["trial", results.metric, *results.swept], *rows])


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.2%}"


class TrainingProgress:
    """A bar on a terminal; in a log, a line every `log_interval` batches."""

    say = staticmethod(say)

    @contextmanager
    def epoch(self, title: str, batches: int, log_interval: int) -> Iterator["OnBatch"]:
        if sys.stdout.isatty():
            from rich.progress import Progress

            with Progress(transient=True) as bar:
                task = bar.add_task(title, total=batches)
                yield lambda done, loss: bar.update(
                    task, completed=done, description=f"{title}  loss {loss:.4f}"
                )
            return

        logged = 0

        def log(done: int, loss: float) -> None:
            nonlocal logged
            if done // log_interval > logged and done < batches:
                logged = done // log_interval
                say(f"{title}  batch {done}/{batches}  loss {loss:.4f}")

        yield log
