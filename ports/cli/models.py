"""Commands that work on the user's own models."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ports.errors import PortsError, explained
from ports.frameworks.process import use_onednn

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A Keras file, a SavedModel, a run or converted folder, or file.py:name.",
    ),
]
Weights = Annotated[Path | None, Option(help="The model's weights.")]
Args = Annotated[str | None, Option(help="For file.py:name, its arguments as JSON.")]
InputShape = Annotated[
    list[str] | None,
    Option(help="Such as 3,224,224 or ?,16:int64, without the batch. One for each input."),
]
Example = Annotated[Path | None, Option(help="Real inputs to check on: .npy or .npz.")]
CustomObjects = Annotated[
    Path | None, Option(help="A .py file of custom Keras layers, Lambda replacements and ports.")
]
Trust = Annotated[bool, Option("--trust", help="Allow a file that carries code.")]
Force = Annotated[bool, Option("--force", help="Replace what exists.")]


def _keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """A command's flags as the library takes them."""
    use_onednn(False)
    for name in (name for name in flags if name.endswith("args") and flags[name]):
        with explained("--args is not JSON"):
            flags[name] = json.loads(flags[name])
        if not isinstance(flags[name], dict):
            raise PortsError("""--args must be a JSON object, such as '{"classes": 4}'.""")
    return flags


def convert(
    model: Model,
    to: Annotated[str, Option(help="torch or keras.")],
    out: Annotated[Path, Option(help="The folder to write.")],
    weights: Weights = None,
    args: Args = None,
    input_shape: InputShape = None,
    example: Example = None,
    custom_objects: CustomObjects = None,
    keep_layout: Annotated[
        bool, Option("--keep-layout", help="Take and give images as the source does.")
    ] = False,
    trust: Trust = False,
    force: Force = False,
) -> None:
    """Write a model as source of the other framework, and verify it."""
    options = _keywords(dict(locals()))
    from ports import conversion
    from ports.report.conversion import show_conversion

    show_conversion(conversion.convert(**options), out)


def export(
    model: Model,
    out: Annotated[Path, Option(help="The .onnx file to write.")],
    opset: Annotated[int | None, Option(min=1, help="Default: 18.")] = None,
    weights: Weights = None,
    args: Args = None,
    input_shape: InputShape = None,
    example: Example = None,
    custom_objects: CustomObjects = None,
    trust: Trust = False,
    force: Force = False,
) -> None:
    """Export a model or a run to ONNX, and check the file."""
    options = _keywords(dict(locals()))
    from ports.conversion.export import export_onnx
    from ports.report.conversion import show_export

    show_export(export_onnx(**options), out)


COMMANDS = (convert, export)
