"""The commands. Each imports its library code when it runs, which keeps `--help` quick."""

import functools
import io
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

import typer

from ports.cli import models, preprocessing, runs
from ports.errors import Defect, ModelError, PortsError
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
        app.command()(_with_true_status(command))
    prepare()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names outside the terminal's encoding
    app(prog_name=name)


def _with_true_status(command: Callable[..., None]) -> Callable[..., None]:
    """0 means done, and 1 that a check found a difference. Whatever else happens is 2.

    This is inside Typer's own handlers, which would answer some errors with 1.
    """

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        try:
            try:
                command(**flags)
            finally:
                _flush_output()
        except typer.Exit:
            raise
        except (Exception, Defect, SystemExit) as error:
            _explain(error)
            raise typer.Exit(error.exit_status if isinstance(error, PortsError) else 2) from None

    return run


def _flush_output() -> None:
    try:
        sys.stdout.flush()
    except OSError:  # a closed pipe or a full disk, on which Python would fail again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _explain(error: BaseException) -> None:
    if isinstance(error, PortsError):
        complain(*error.args)
    elif isinstance(error, OSError):
        complain(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    elif isinstance(error, MemoryError):
        complain("There is not enough memory.")
    elif isinstance(error, ModelError):
        complain(f"The model failed: {error}")
    elif isinstance(error, SystemExit):
        complain(f"The model's code called sys.exit({error.code!r}), so nothing was checked.")
    else:
        traceback.print_exception(error)
        complain(
            "This is a fault of ports, and says nothing about the model.",
            "Please report it, with the traceback above.",
        )
