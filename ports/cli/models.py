"""Commands that work on the user's own models."""

import functools
import io
import json
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from ports.errors import PortsError, explained
from ports.files import new_file
from ports.frameworks.process import silenced, use_onednn
from ports.report.terminal import say

if TYPE_CHECKING:
    from ports.report.result import Report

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
Map = Annotated[Path | None, Option("--map", help='JSON like {"keras_layer": "torch.module"}.')]
Logits = Annotated[
    bool, Option("--logits", help="Compare before a final softmax or sigmoid that one model lacks.")
]
Optimizer = Annotated[
    str | None, Option(help="For PyTorch: file.py:name, a function of the model.")
]
Loss = Annotated[str | None, Option(help="For PyTorch: file.py:name, of outputs and targets.")]
OptimizerState = Annotated[Path | None, Option(help="A file with the optimizer's state dict.")]
Scheduler = Annotated[str | None, Option(help="file.py:name, a function of the optimizer.")]
StepsPerEpoch = Annotated[int, Option(min=1, help="Batches to each step of the scheduler.")]
Clip = Annotated[str | None, Option(help="file.py:name, which clips the model's gradients.")]
ClassWeight = Annotated[str | None, Option(help='For Keras: as in fit, like {"0": 1, "1": 5}.')]
Trust = Annotated[bool, Option("--trust", help="Allow a file that carries code.")]
Force = Annotated[bool, Option("--force", help="Replace what exists.")]


def _keywords(flags: dict[str, Any], but: tuple[str, ...] = ()) -> dict[str, Any]:
    """A command's flags as the library takes them."""
    use_onednn(False)
    for name in (name for name in flags if name.endswith("args") and flags[name]):
        with explained("--args is not JSON"):
            flags[name] = json.loads(flags[name])
        if not isinstance(flags[name], dict):
            raise PortsError("""--args must be a JSON object, such as '{"classes": 4}'.""")
    return {name: value for name, value in flags.items() if name not in but}


@silenced()
def convert(
    model: Model,
    to: Annotated[str, Option(help="torch or keras.")],
    out: Annotated[Path, Option(help="The folder to write.")],
    weights: Weights = None,
    args: Args = None,
    input_shape: InputShape = None,
    example: Example = None,
    custom_objects: CustomObjects = None,
    optimizer: Optimizer = None,
    loss: Loss = None,
    optimizer_state: OptimizerState = None,
    scheduler: Scheduler = None,
    steps_per_epoch: StepsPerEpoch = 1,
    clip: Clip = None,
    class_weight: ClassWeight = None,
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


@silenced()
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

    with redirect_stdout(io.StringIO()):  # where the exporters print the graphs that they fail on
        report = export_onnx(**options)
    show_export(report, out)


def reported(
    compare: Callable[[], "Report"],
    json_file: Path | None,
    html: Path | None,
    force: bool,
    read: list[object],
) -> "Report":
    """Run a comparison and write its report's files, which replace nothing that it has `read`."""
    if json_file and json_file == html:
        raise PortsError("--json and --html name the same file.")
    with ExitStack() as stack:
        json_draft = json_file and stack.enter_context(new_file(json_file, force, read))
        html_draft = html and stack.enter_context(new_file(html, force, read))
        report = compare()
        if json_draft:
            json_draft.write_text(report.to_json(), encoding="utf-8")
        if html_draft:
            from ports.report.comparison_page import write_comparison

            write_comparison(report, html_draft)
    return report


def conclude(report: "Report") -> None:
    from ports.report.comparison import comparison_lines

    print(*comparison_lines(report), sep="\n")
    if not report.ok:
        raise Exit(1)


@silenced()
def compare(
    a: Model,
    b: Annotated[str, Argument(metavar="MODEL", help="Its port. Either may be an .onnx file.")],
    keras_weights: Weights = None,
    torch_weights: Weights = None,
    keras_args: Args = None,
    torch_args: Args = None,
    input_shape: InputShape = None,
    example: Example = None,
    custom_objects: CustomObjects = None,
    mapping: Map = None,
    data: Annotated[
        Path | None, Option(help="Run both on an .npz of x, and score them on y.")
    ] = None,
    training: Annotated[
        bool, Option("--training", help="Fail on what differs only in training, too.")
    ] = False,
    optimizer: Optimizer = None,
    loss: Loss = None,
    optimizer_state: OptimizerState = None,
    scheduler: Scheduler = None,
    steps_per_epoch: StepsPerEpoch = 1,
    clip: Clip = None,
    class_weight: ClassWeight = None,
    carry: Annotated[
        bool | None,
        Option(help="Compare only the code, with the first model's weights lent to it."),
    ] = None,
    logits: Logits = False,
    json_file: Annotated[Path | None, Option("--json", help="Write the report here.")] = None,
    html: Annotated[Path | None, Option(help="Write the report as a page.")] = None,
    trust: Trust = False,
    force: Force = False,
) -> None:
    """Say where and why a hand-written port differs."""
    options = _keywords(dict(locals()), but=("json_file", "html", "force"))
    from ports import comparison

    run = functools.partial(comparison.compare, **options)
    conclude(reported(run, json_file, html, force, [*options.values()]))


@silenced()
def transfer(
    source: Model,
    target: Annotated[str, Argument(metavar="MODEL", help="Its twin, whose weights to write.")],
    out: Annotated[Path, Option(help=".safetensors or .pt; for Keras, .weights.h5 or .keras.")],
    keras_weights: Weights = None,
    torch_weights: Weights = None,
    keras_args: Args = None,
    torch_args: Args = None,
    input_shape: InputShape = None,
    example: Example = None,
    custom_objects: CustomObjects = None,
    mapping: Map = None,
    logits: Logits = False,
    trust: Trust = False,
    force: Force = False,
) -> None:
    """Fill a hand-written model with its twin's weights, and compare the two."""
    options = _keywords(dict(locals()))
    from ports.comparison.transfer import transfer_weights

    report = transfer_weights(**options)
    say(f"Wrote the weights to {out}. With them:")
    conclude(report)


COMMANDS = (convert, compare, transfer, export)
