"""Commands that work on the user's own models."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ports.errors import PortsError, explained
from ports.frameworks.process import use_onednn


def convert(
    model: Annotated[
        str,
        Argument(help="A .keras, .h5 or .json file, a SavedModel, a run folder, or file.py:name."),
    ],
    to: Annotated[str, Option(help="torch.")],
    out: Annotated[Path, Option(help="The folder to write.")],
    weights: Annotated[Path | None, Option(help="The model's weights.")] = None,
    args: Annotated[str | None, Option(help="For file.py:name, its arguments as JSON.")] = None,
    input_shape: Annotated[
        list[str] | None,
        Option(help="Such as 224,224,3 or ?,16:int32, without the batch. One for each input."),
    ] = None,
    example: Annotated[Path | None, Option(help="Real inputs to verify on: .npy or .npz.")] = None,
    custom_objects: Annotated[
        Path | None, Option(help="A .py file of custom layers, Lambda replacements and ports.")
    ] = None,
    keep_layout: Annotated[
        bool, Option("--keep-layout", help="Take and give images as the source does.")
    ] = False,
    trust: Annotated[bool, Option("--trust", help="Allow a file that carries code.")] = False,
    force: Annotated[bool, Option("--force", help="Write into a folder that has files.")] = False,
) -> None:
    """Write a Keras model as PyTorch source, and verify it."""
    options = dict(locals())
    from ports import conversion
    from ports.report.conversion import show_conversion

    use_onednn(False)
    with explained("--args is not JSON"):
        options["args"] = json.loads(args or "{}")
    if not isinstance(options["args"], dict):
        raise PortsError("""--args must be a JSON object, such as '{"classes": 4}'.""")
    show_conversion(conversion.convert(**options), out)


def export(
    run: Path,
    out: Annotated[Path, Option(help="The .onnx file to write.")],
    opset: Annotated[int | None, Option(min=1, help="Default: 18.")] = None,
    force: bool = False,
) -> None:
    """Export a run to ONNX, and check the file."""
    from ports.report.terminal import say
    from ports.runs.export import export_run

    error = export_run(run, out, opset, force)
    say(f"Wrote {out}; in onnxruntime it matches the model within {error:.1e}.")


COMMANDS = (convert, export)
