"""A comparison's report, as lines of text."""

import textwrap
from collections.abc import Iterator

from ports.framework import Framework
from ports.report.causes import Scope
from ports.report.result import Finding, Report
from ports.report.terminal import aligned, printable

WIDTH = 100
MAX_ALIKE = 4  # findings with one message that are shown before the rest are counted


def grouped(findings: list[Finding]) -> list[list[Finding]]:
    """Findings that say the same of many layers, together, where the first of them stands."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.cause, finding.message), []).append(finding)
    shown = []
    for finding in findings:
        group = groups[finding.cause, finding.message]
        if len(group) <= MAX_ALIKE:
            shown.append([finding])
        elif finding is group[0]:
            shown.append(group)
    return shown


def causes_by_layer(report: Report) -> dict[object, str]:
    causes: dict[object, dict[str, None]] = {}
    for finding in report.findings:
        causes.setdefault(finding.layer, {})[finding.cause] = None
    return {layer: ", ".join(found) for layer, found in causes.items()}


def place_of(group: list[Finding]) -> str:
    first = group[0]
    sides = {Framework.KERAS: first.keras, Framework.TORCH: first.torch}
    place = ", ".join(f"{side.label} {name}" for side, name in sides.items() if name)
    if first.line:
        place += f" ({first.line})"
    if len(group) > 1:
        place += f", and {len(group) - 1} more layers"
    return place


def verdict(report: Report) -> str:
    in_training = sum(finding.scope == Scope.TRAINING for finding in report.findings)
    return _equal(report, in_training) if report.ok else _different(report, in_training)


def _different(report: Report, in_training: int) -> str:
    count = len(report.findings)
    findings = "1 finding" if count == 1 else f"{count} findings"
    if in_training:
        findings += f", {in_training} of them only in training"
    if report.only_weights_differ:
        advice = "Load or transfer them, or compare only the code with --carry (carry=True)."
        return f"Different: the code is equal, the weights are not ({findings}). {advice}"
    return f"Different: {findings}."


def _equal(report: Report, in_training: int) -> str:
    covered = ["at the outputs"]
    if report.layers:
        covered.append(f"at {len(report.layers)} layers with weights")
    if report.losses:
        covered.append(f"in {len(report.losses[Framework.KERAS])} training steps")
    subject = "The code is equal" if report.carried else "Equal"
    said = f"{subject} within {report.tolerance:.0e} of the scale, {' and '.join(covered)}."
    if in_training:
        said += f" Not equal in training: {in_training} of the findings."
    return said


def caveats(report: Report) -> Iterator[str]:
    for end in (end for end in report.inputs if end.is_transposed):
        yield f"PyTorch was given Keras's input with its axes in the order {tuple(end.axes)}."
    if report.paired:
        pairs = (f"{keras} with {torch}" for keras, torch in report.paired.items())
        yield f"Keras's inputs and outputs were paired so: {', '.join(pairs)}."
    if report.error is not None:
        yield f"The outputs differ by at most {report.error:.1e} of their scale."
    if report.carried:
        yield f"Weights were carried over: {report.carried}"
    yield from (f"Not compared: {line}." for line in report.not_compared)
    if data := report.accuracy:
        scores = " and ".join(f"{share:.1%} ({name})" for name, share in data.accuracies.items())
        yield (
            f"On {data.samples:,} samples the accuracy is {scores}; {data.agreement:.1%} of "
            "predictions agree."
        )


def comparison_lines(report: Report) -> Iterator[str]:
    if report.layers:
        causes = causes_by_layer(report)
        rows = [
            [
                layer.keras or "",
                layer.torch or "",
                layer.kind or "",
                "-" if layer.error is None else f"{layer.error:.1e}",
                causes.get((layer.keras, layer.torch), ""),
            ]
            for layer in report.layers
        ]
        yield from aligned([["Keras", "PyTorch", "layer", "error", "findings"], *rows])
        yield ""
    for number, group in enumerate(grouped(report.findings), start=1):
        first = group[0]
        stage = f", at the {first.stage}" if first.stage else ""
        size = f", error {first.error:.1e}" if first.error else ""
        yield printable(
            f"{number}. {first.cause} ({first.scope}{stage}{size}) {place_of(group)}".rstrip()
        )
        for text in (first.message, f"{first.fix} See {first.guide}"):
            yield from textwrap.wrap(
                printable(text),
                WIDTH,
                initial_indent="   ",
                subsequent_indent="   ",
                break_long_words=False,
                break_on_hyphens=False,
            )
        yield ""
    yield from map(printable, caveats(report))
    yield verdict(report)
