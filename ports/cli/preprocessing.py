"""The command that compares two image pipelines."""

import functools
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ports.cli.models import Force, conclude, reported
from ports.frameworks.process import silenced, use_onednn


@silenced()
def compare_preprocessing(
    a: Annotated[
        str, Argument(metavar="FILE.py:name", help="A function from an image's path to an array.")
    ],
    b: Annotated[str, Argument(metavar="FILE.py:name", help="Its port.")],
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_FOLDER...")],
    json_file: Annotated[Path | None, Option("--json", help="Write the report here.")] = None,
    html: Annotated[Path | None, Option(help="Write the report as a page.")] = None,
    force: Force = False,
) -> None:
    """Say how two functions that load an image differ."""
    from ports.comparison import preprocessing

    use_onednn(False)
    run = functools.partial(preprocessing.compare_preprocessing, a, b, images)
    conclude(reported(run, json_file, html, force, [a, b, *images]))


COMMANDS = (compare_preprocessing,)
