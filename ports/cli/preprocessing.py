"""The command that compares two image pipelines."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ports.cli.models import Force, conclude
from ports.files import refuse_overwrite
from ports.frameworks.process import silenced, use_onednn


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

    for path in filter(None, (json_file, html)):
        refuse_overwrite(path, force)
    use_onednn(False)
    with silenced():
        report = preprocessing.compare_preprocessing(a, b, images)
    conclude(report, json_file, html)


COMMANDS = (compare_preprocessing,)
