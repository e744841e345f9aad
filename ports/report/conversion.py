"""A conversion's report, in the terminal."""

from pathlib import Path

from ports.report.result import Finding, Report
from ports.report.terminal import say

MAX_NAMES = 4


def _shape(sizes: list[int | None] | list[int]) -> str:
    return f"({', '.join(str(size or '?') for size in sizes)})"


def show_conversion(report: Report, out: Path) -> None:
    count = f"{report.trainable_parameters:,}"
    say(f"Wrote {out / 'model.py'} and its weights: {count} trainable parameters.")
    for word, ends in (("takes", report.inputs), ("gives", report.outputs)):
        for end in ends:
            shapes = [_shape(end.keras_shape), _shape(end.torch_shape)]
            theirs, ours = shapes if report.is_from_keras else shapes[::-1]
            moved = f", where {report.source} has {theirs}" * (end.axes != sorted(end.axes))
            say(f"  {word} {end.name} {ours}{moved}")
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
    for line in report.not_compared:
        say(f"Not compared: {line}.")

    if training := report.training:
        say(f"Wrote {out / 'training.py'}: {training.optimizer}, at step {training.step:,}.")
        say(
            f"  losses differ by {training.loss_error:.1e}, gradients by "
            f"{training.gradient_error:.1e}, and updates by {training.update_error:.1e}"
        )
        for line in training.not_in_the_file:
            say(f"  A saved model does not hold {line}.")

    alike: dict[tuple[str, str], list[Finding]] = {}
    for finding in report.findings:
        alike.setdefault((finding.message, finding.fix), []).append(finding)
    if alike:
        say("Not the same in training:")
    for (message, fix), findings in alike.items():
        names = [n for f in findings if (n := f.keras if report.is_from_keras else f.torch)]
        more = f" and {len(names) - MAX_NAMES} more" * (len(names) > MAX_NAMES)
        size = max(finding.error or 0 for finding in findings)
        place = ", ".join(names[:MAX_NAMES]) + more + f", by up to {size:.2%}" * bool(size)
        say(f"  {place}{': ' * bool(place)}{message} {fix}")


def show_export(report: Report, out: Path) -> None:
    say(f"Wrote {out}; in onnxruntime it matches the model within {report.error:.1e}.")
    for line in report.not_compared:
        say(f"Not compared: {line}.")
