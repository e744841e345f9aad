"""Commands that make and use run folders."""

from functools import cache
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ports.files import refuse_overwrite
from ports.frameworks.process import use_onednn
from ports.report.runs import show_evaluations, show_predictions
from ports.report.terminal import TrainingProgress, say
from ports.runs.recipes import DEFAULT_MODEL, RECIPES

Run = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
Data = Annotated[
    str | None, Option(help="sample, mnist, cifar10, an .npz file or an image folder.")
]
DataDir = Annotated[
    Path | None, Option(help="Read mnist or cifar10 from this folder, and download nothing.")
]
Force = Annotated[bool, Option("--force", help="Replace what exists.")]
ByModel = Annotated[int | None, Option(help="Default: the model's own.")]


def train(
    framework: Annotated[str | None, Option(help="torch or keras.")] = None,
    model: Annotated[
        str | None, Option(help=f"{', '.join(RECIPES)}. Default: {DEFAULT_MODEL}.")
    ] = None,
    data: Data = None,
    data_dir: DataDir = None,
    epochs: ByModel = None,
    batch_size: ByModel = None,
    lr: Annotated[float | None, Option(help="Learning rate. Default: the model's own.")] = None,
    seed: Annotated[int | None, Option(help="Default: 0.")] = None,
    device: Annotated[str | None, Option(help="auto (a GPU if there is one), cpu or cuda.")] = None,
    loader: Annotated[str | None, Option(help="cached (the default) or stock.")] = None,
    config: Annotated[Path | None, Option(help="A YAML file of settings; flags win.")] = None,
    out: Annotated[Path | None, Option(help="The run folder. Default: a new one in runs/.")] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run in --out, or the newest in runs/.")
    ] = False,
    force: Force = False,
) -> None:
    """Train a reference model, then export it to ONNX."""
    # A switch that is off is a flag not given, and leaves the config file's value.
    flags = {
        key: value for key, value in locals().items() if key != "config" and value is not False
    }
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

    if json:
        refuse_overwrite(json, force)
    result = prediction.predict(run, images, labels, invert)
    if json:
        result.write_json(json)
    show_predictions(result)


COMMANDS = (train, evaluate, predict)
