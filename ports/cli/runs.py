"""Commands that make and use run folders."""

from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ports.cli.flags import Force
from ports.cli.records import with_records
from ports.files import new_file
from ports.frameworks.process import use_onednn
from ports.report.terminal import say
from ports.runs.recipes import DEFAULT_MODEL, RECIPES
from ports.runs.views.terminal import (
    TrainingProgress,
    show_evaluations,
    show_predictions,
    show_sweep,
)

Run = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
Data = Annotated[
    str | None, Option(help="sample, mnist, cifar10, an .npz file or an image folder.")
]
DataDir = Annotated[
    Path | None, Option(help="Read mnist or cifar10 from this folder, and download nothing.")
]
Device = Annotated[str | None, Option(help="auto (a GPU if there is one), cpu or cuda.")]
Track = Annotated[list[str] | None, Option(help="Also log to wandb or tensorboard. Repeatable.")]
ByModel = Annotated[int | None, Option(help="Default: the model's own.")]


@dataclass(frozen=True)
class SettingFlags:
    framework: Annotated[str | None, Option(help="torch or keras.")] = None
    model: Annotated[
        str | None, Option(help=f"{', '.join(RECIPES)}. Default: {DEFAULT_MODEL}.")
    ] = None
    data: Data = None
    data_dir: DataDir = None
    epochs: ByModel = None
    batch_size: ByModel = None
    lr: Annotated[float | None, Option(help="Learning rate. Default: the model's own.")] = None
    seed: Annotated[int | None, Option(help="Default: 0.")] = None
    device: Device = None
    loader: Annotated[str | None, Option(help="cached (the default) or stock.")] = None


@dataclass(frozen=True)
class DestinationFlags:
    out: Annotated[Path | None, Option(help="The run folder. Default: a new one in runs/.")] = None
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run in --out, or the newest in runs/.")
    ] = False
    track: Track = None
    force: Force = False


@with_records
def train(
    *,
    settings: SettingFlags,
    config: Annotated[Path | None, Option(help="A YAML file of settings; flags win.")] = None,
    destination: DestinationFlags,
) -> None:
    """Train a reference model, then export it to ONNX."""
    flags = asdict(settings) | asdict(destination)
    # A switch that is off is a flag not given, and leaves the config file's value.
    flags = {key: value for key, value in flags.items() if value is not False}
    from ports.runs import training

    use_onednn(True)
    training.train(flags, config, TrainingProgress())


def evaluate(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders.")],
    data: Data = None,
    data_dir: DataDir = None,
    epoch: Annotated[int | None, Option(help="Use this epoch's checkpoint.")] = None,
) -> None:
    """Score runs on held-out images, side by side."""
    from ports.runs import evaluation

    say_once = cache(say)
    show_evaluations([evaluation.evaluate(run, data, data_dir, epoch, say_once) for run in runs])


def predict(
    run: Run,
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_FOLDER...")],
    labels: Annotated[Path | None, Option(help='Score against JSON like {"1.png": 1}.')] = None,
    invert: Annotated[bool, Option("--invert", help="For dark digits on white.")] = False,
    json: Annotated[Path | None, Option(help="Also write every probability to this file.")] = None,
    force: Force = False,
) -> None:
    """Classify your own images with a run."""
    from ports.runs import prediction

    with new_file(json, force, [run, labels, *images]) if json else nullcontext() as draft:
        result = prediction.predict(run, images, labels, invert)
        if draft:
            result.write_json(draft)
    show_predictions(result)


@dataclass(frozen=True)
class WorkerFlags:
    """The settings that are one worker's own, in a sweep."""

    data: Data = None
    data_dir: DataDir = None
    device: Device = None
    track: Track = None


@with_records
def sweep(
    file: Annotated[Path, Argument(metavar="SWEEP.yaml", help="A sweep file in W&B's format.")],
    out: Annotated[Path, Option(help="The sweep's folder. A sweep that is in it goes on.")],
    storage: Annotated[
        str | None,
        Option(metavar="URL", help="A database that workers share. Default: SQLite in --out."),
    ] = None,
    *,
    worker: WorkerFlags,
    force: Force = False,
) -> None:
    """Search over run settings, in either framework or both."""
    from ports.runs.sweeps.worker import run_sweep
    from ports.runs.views.page import write_report

    use_onednn(True)
    folder = run_sweep(file, out, storage, force, asdict(worker), TrainingProgress())
    show_sweep(folder.read())
    write_report([folder.path], folder.report_file, say)
    say(f"Wrote {folder.report_file}.")


def report(
    folders: Annotated[list[Path], Argument(metavar="RUN_OR_SWEEP...", help="Their folders.")],
    out: Annotated[Path, Option(help="The .html file to write.")],
    force: Force = False,
) -> None:
    """Lay runs over each other, or show a sweep, on one HTML page."""
    from ports.runs.views.page import write_report

    with new_file(out, force, folders) as draft:
        write_report(folders, draft, say)
    say(f"Wrote {out}.")


COMMANDS = (train, evaluate, predict, sweep, report)
