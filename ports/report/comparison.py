"""A comparison's report, as lines of text."""

import textwrap
from collections.abc import Iterator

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
    many = {id(f): group for group in groups.values() if len(group) > MAX_ALIKE for f in group}
    return [many.get(id(f), [f]) for f in findings if f is many.get(id(f), [f])[0]]


def causes_by_layer(report: Report) -> dict[object, str]:
    causes: dict[object, dict[str, None]] = {}
    for finding in report.findings:
        causes.setdefault(finding.layer, {})[finding.cause] = None
    return {layer: ", ".join(found) for layer, found in causes.items()}


def place_of(group: list[Finding]) -> str:
    first = group[0]
    names = [
        f"{side} {name}"
        for side, name in (("Keras", first.keras), ("PyTorch", first.torch))
        if name
    ]
    more = f", and {len(group) - 1} more layers" * (len(group) > 1)
    return ", ".join(names) + f" ({first.line})" * bool(first.line) + more


def verdict(report: Report) -> str:
    count = len(report.findings)
    in_training = sum(finding.scope == Scope.TRAINING for finding in report.findings)
    if not report.ok:
        share = f", {in_training} of them only in training" * bool(in_training)
        findings = f"{count} finding{'s' * (count != 1)}{share}"
        if report.only_weights_differ:
            advice = "Load or transfer them, or compare only the code with --carry (carry=True)."
            return f"Different: the code is equal, the weights are not ({findings}). {advice}"
        return f"Different: {findings}."
    covered = [
        "at the outputs",
        *[f"at {len(report.layers)} layers with weights"] * bool(report.layers),
    ]
    covered += [f"in {len(losses)} training steps" for losses in report.losses.values()][:1]
    subject = "The code is equal" if report.carried else "Equal"
    equal = f"{subject} within {report.tolerance:.0e} of the scale, {' and '.join(covered)}."
    return equal + f" Not equal in training: {in_training} of the findings." * bool(in_training)


def caveats(report: Report) -> Iterator[str]:
    for end in (end for end in report.inputs if end.axes != sorted(end.axes)):
        yield f"PyTorch was given Keras's input with its axes in the order {tuple(end.axes)}."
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
        stage = f", at the {first.stage}" * bool(first.stage)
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
