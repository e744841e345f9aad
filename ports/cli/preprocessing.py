"""The command that compares two image pipelines."""

import functools
from pathlib import Path
from typing import Annotated

from typer import Argument

from ports.cli.flags import Force, ReportFiles
from ports.cli.models import conclude, reported
from ports.cli.records import with_records
from ports.frameworks.process import silenced, use_onednn


@silenced()
@with_records
def compare_preprocessing(
    a: Annotated[
        str, Argument(metavar="FILE.py:name", help="A function from an image's path to an array.")
    ],
    b: Annotated[str, Argument(metavar="FILE.py:name", help="Its port.")],
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_FOLDER...")],
    files: ReportFiles,
    force: Force = False,
) -> None:
    """Say how two functions that load an image differ."""
    from ports.comparison import preprocessing

    use_onednn(False)
    run = functools.partial(preprocessing.compare_preprocessing, a, b, images)
    conclude(reported(run, files, force, [a, b, *images]))


COMMANDS = (compare_preprocessing,)
