"""A conversion's report, in the terminal."""

from pathlib import Path

from ports.report.result import Endpoint, Finding, Report, Training
from ports.report.terminal import say

MAX_NAMES = 4


def _shape(sizes: list[int | None] | list[int]) -> str:
    return f"({', '.join(str(size or '?') for size in sizes)})"


def show_conversion(report: Report, out: Path) -> None:
    count = f"{report.trainable_parameters:,}"
    say(f"Wrote {out / 'model.py'} and its weights: {count} trainable parameters.")
    for end in report.inputs:
        say(f"  takes {_endpoint(report, end)}")
    for end in report.outputs:
        say(f"  gives {_endpoint(report, end)}")
    if report.state:
        say(f"  keeps {', '.join(report.state)} between calls, until `reset_state()`")
    if report.hyperparameters:
        arguments = (f"{each.name}={each.value}" for each in report.hyperparameters)
        say(f"  build({', '.join(arguments)}) gives a new model")
    if report.generates:
        say("  generate(model, input_ids, max_new_tokens) decodes with a cache")
    if report.fixed_arguments:
        say(f"  the code has the source's {', '.join(report.fixed_arguments)} built in")
    _show_checks(report)
    if report.training:
        _show_training(report.training, out)
    _show_findings(report)


def _endpoint(report: Report, end: Endpoint) -> str:
    if report.is_from_keras:
        in_source, in_port = end.keras_shape, end.torch_shape
    else:
        in_source, in_port = end.torch_shape, end.keras_shape
    text = f"{end.name} {_shape(in_port)}"
    if end.is_transposed:
        text += f", where {report.source} has {_shape(in_source)}"
    return text


def _show_checks(report: Report) -> None:
    inner = [layer.error for layer in report.layers if layer.error is not None]
    checked = " and ".join(", ".join(map(_shape, case)) for case in report.checked_shapes)
    say(
        f"Verified against {report.source} on inputs of {checked}, "
        f"within {report.tolerance:.0e} of the scale:"
    )
    worst = max(inner, default=0)
    say(f"  outputs differ by {report.error:.1e}, and {len(inner)} layers by at most {worst:.1e}")
    say(f"  {report.checked_rows:,} rows in all, some at other scales and sizes")
    if report.gradient_error is not None:
        say(
            f"  in training, outputs differ by {report.training_error or 0:.1e}, "
            f"and gradients by {report.gradient_error:.1e}"
        )
    if half := report.half_precision:
        outcome = "are not finite" if half.error is None else f"differ by {half.error:.1e}"
        say(f'That is in float32. With load(dtype="{half.dtype}"), outputs {outcome}.')
    for line in report.not_compared:
        say(f"Not compared: {line}.")


def _show_training(training: Training, out: Path) -> None:
    holds = f": {training.optimizer}, at step {training.step:,}" if training.optimizer else ""
    lacks = f", without the {' and the '.join(training.missing)}" if training.missing else ""
    say(f"Wrote {out / 'training.py'}{holds}{lacks}.")
    errors = {
        "losses": training.loss_error,
        "gradients": training.gradient_error,
        "updates": training.update_error,
    }
    measured = (f"{what} differ by {e:.1e}" for what, e in errors.items() if e is not None)
    say(f"  {', '.join(measured)}")
    for what, names in ("metrics", training.metrics), ("callbacks", training.callbacks):
        if names:
            say(f"  with the {what} {', '.join(names)}")
    for line in training.not_in_the_file:
        say(f"  A saved model does not hold {line}.")


def _show_findings(report: Report) -> None:
    alike: dict[tuple[str, str], list[Finding]] = {}
    for finding in report.findings:
        alike.setdefault((finding.message, finding.fix), []).append(finding)
    if alike:
        say("Not the same in training:")
    for (message, fix), findings in alike.items():
        if place := _place(report, findings):
            say(f"  {place}: {message} {fix}")
        else:
            say(f"  {message} {fix}")


def _place(report: Report, findings: list[Finding]) -> str:
    """The source's layers that these are at, and the size of the largest."""
    layers = [finding.keras if report.is_from_keras else finding.torch for finding in findings]
    names = [name for name in layers if name]
    place = ", ".join(names[:MAX_NAMES])
    if len(names) > MAX_NAMES:
        place += f" and {len(names) - MAX_NAMES} more"
    if size := max(finding.error or 0 for finding in findings):
        place += f", by up to {size:.2%}"
    return place


def show_export(report: Report, out: Path) -> None:
    say(f"Wrote {out}; in onnxruntime it matches the model within {report.error:.1e}.")
    for line in report.not_compared:
        say(f"Not compared: {line}.")
