"""Commands that work on the user's own models."""

import io
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ports.cli.flags import (
    Force,
    Logits,
    Model,
    ModelFlags,
    PairFlags,
    ReportFiles,
    SetupFlags,
    Trust,
)
from ports.cli.records import with_records
from ports.errors import PortsError
from ports.files import new_file
from ports.frameworks.process import silenced, use_onednn
from ports.report.terminal import say

if TYPE_CHECKING:
    from ports.report.result import Report


@silenced()
@with_records
def convert(
    model: Model,
    to: Annotated[str, Option(help="torch or keras.")],
    out: Annotated[Path, Option(help="The folder to write.")],
    opening: ModelFlags,
    setup: SetupFlags,
    callbacks: Annotated[
        str | None, Option(help="For Keras: file.py:name, a list of those given to fit.")
    ] = None,
    keep_layout: Annotated[
        bool, Option("--keep-layout", help="Take and give images as the source does.")
    ] = False,
    trust: Trust = False,
    force: Force = False,
) -> None:
    """Write a model as source of the other framework, and verify it."""
    use_onednn(False)
    options = opening.keywords() | asdict(setup)
    options["callbacks"] = callbacks
    from ports import conversion
    from ports.report.conversion import show_conversion

    report = conversion.convert(
        model, to=to, out=out, keep_layout=keep_layout, trust=trust, force=force, **options
    )
    show_conversion(report, out)


@silenced()
@with_records
def export(
    model: Model,
    out: Annotated[Path, Option(help="The .onnx file to write.")],
    opset: Annotated[int | None, Option(min=1, help="Default: 18.")] = None,
    *,
    opening: ModelFlags,
    trust: Trust = False,
    force: Force = False,
) -> None:
    """Export a model or a run to ONNX, and check the file."""
    use_onednn(False)
    options = opening.keywords()
    from ports.conversion.export import export_onnx
    from ports.report.conversion import show_export

    with redirect_stdout(io.StringIO()):  # where the exporters print the graphs that they fail on
        report = export_onnx(model, out, opset=opset, trust=trust, force=force, **options)
    show_export(report, out)


def reported(
    compare: Callable[[], "Report"], files: ReportFiles, force: bool, read: list[object]
) -> "Report":
    """Run a comparison and write its report's files, which replace nothing that it has `read`."""
    json_file, html = files.json_file, files.html
    if json_file and json_file == html:
        raise PortsError("--json and --html name the same file.")
    with ExitStack() as stack:
        json_draft = stack.enter_context(new_file(json_file, force, read)) if json_file else None
        html_draft = stack.enter_context(new_file(html, force, read)) if html else None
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
@with_records
def compare(
    a: Model,
    b: Annotated[str, Argument(metavar="MODEL", help="Its port. Either may be an .onnx file.")],
    *,
    opening: PairFlags,
    data: Annotated[
        Path | None, Option(help="Run both on an .npz of x, and score or train them on y.")
    ] = None,
    training: Annotated[
        bool, Option("--training", help="Fail on what differs only in training, too.")
    ] = False,
    parts: SetupFlags,
    step: Annotated[
        str | None, Option(help="For PyTorch: file.py:name, a whole step, in place of --loss.")
    ] = None,
    setup: Annotated[
        bool, Option("--setup", help="Compare the training setup that a LightningModule brings.")
    ] = False,
    carry: Annotated[
        bool | None,
        Option(help="Compare only the code, with the first model's weights lent to it."),
    ] = None,
    logits: Logits = False,
    files: ReportFiles,
    trust: Trust = False,
    force: Force = False,
) -> None:
    """Say where and why a hand-written port differs."""
    use_onednn(False)
    options = opening.keywords() | asdict(parts)
    options |= {"step": step, "setup": setup}
    from ports import comparison

    def run() -> "Report":
        return comparison.compare(
            a, b, data=data, training=training, carry=carry, logits=logits, trust=trust, **options
        )

    conclude(reported(run, files, force, read=[a, b, data, *options.values()]))


@silenced()
@with_records
def transfer(
    source: Model,
    target: Annotated[str, Argument(metavar="MODEL", help="Its twin, whose weights to write.")],
    out: Annotated[Path, Option(help=".safetensors or .pt; for Keras, .weights.h5 or .keras.")],
    opening: PairFlags,
    logits: Logits = False,
    trust: Trust = False,
    force: Force = False,
) -> None:
    """Fill a hand-written model with its twin's weights, and compare the two."""
    use_onednn(False)
    options = opening.keywords()
    from ports.comparison.transfer import transfer_weights

    report = transfer_weights(
        source, target, out=out, logits=logits, trust=trust, force=force, **options
    )
    say(f"Wrote the weights to {out}. With them:")
    conclude(report)


COMMANDS = (convert, compare, transfer, export)
