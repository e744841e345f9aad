"""The commands. Each imports its library code when it runs, which keeps `--help` quick."""

import io
import sys
from collections.abc import Callable

import typer

from ports.cli import models, preprocessing, runs
from ports.errors import PortsError
from ports.frameworks.process import prepare
from ports.report.terminal import complain


def main() -> None:
    _run("ports", *runs.COMMANDS, *models.COMMANDS, *preprocessing.COMMANDS)


def train_main() -> None:
    _run("python -m ports.train", runs.train)


def _run(name: str, *commands: Callable[..., None]) -> None:
    app = typer.Typer(
        help="Move models between Keras and PyTorch, and prove that the two agree.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in commands:
        app.command()(command)
    prepare()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names outside the terminal's encoding
    try:
        app(prog_name=name)
    except PortsError as error:
        complain(*error.args)
        sys.exit(error.exit_status)
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}." if error.filename else str(error))
        sys.exit(2)
