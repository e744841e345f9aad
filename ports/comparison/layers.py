"""A Keras model against a PyTorch model, layer by layer."""

from typing import Any

import numpy as np

from ports import sources
from ports.comparison import outputs
from ports.comparison.findings import CALL_EVAL, Cause, Findings
from ports.comparison.training import compare_steps
from ports.comparison.training_causes import initial_scales
from ports.comparison.twins import Reading, Twins
from ports.comparison.walk import Walk
from ports.graph.core import Unsupported
from ports.graph.training import Parts
from ports.ops.noise import ALWAYS_DROPS, Noise
from ports.report.result import Endpoint, Report
from ports.sources.given import Given


def twins_of(
    first: sources.Opened, second: sources.Opened, given: Given, names: dict[str, str]
) -> Twins:
    torch_first = first.framework == "torch"
    keras, torch = (second, first) if torch_first else (first, second)
    return Twins(keras, torch, given, torch_first, names)


def compare_layers(
    first: sources.Opened,
    second: sources.Opened,
    given: Given,
    names: dict[str, str],
    report: Report,
    logits: bool,
    carry: bool,
    labelled: Any,
    parts: Parts,
    batches: Any,
) -> None:
    twins = twins_of(first, second, given, names)
    reading = twins.read(twins.cases[1].arrays)
    target = twins.untrained(reading, second.framework) if carry else None
    if target:
        other = sources.TITLES["torch" if target == "keras" else "keras"]
        report.carried = (
            f"the {sources.TITLES[target]} model has no trained weights, and was lent {other}'s."
        )
    initial = list(initial_scales(reading)) if parts.optimizer and target == "torch" else []
    with twins.holding(twins.carry(reading, target) if target else [], target):
        diagnose(twins, reading, second.framework, report, logits or bool(parts.optimizer))
        if parts.optimizer:
            report.findings += initial
            compare_steps(twins, reading, parts, batches, report)
        if labelled:
            x, labels = labelled
            if first.framework == "torch":
                x = x.transpose(np.argsort(twins.feeds[0].order))
            runs = outputs.runner(twins.keras), twins.run_torch
            x = x.astype(twins.graph.inputs[0].dtype)
            x = x[..., None] if x.ndim == twins.graph.inputs[0].rank - 1 else x
            report.accuracy = outputs.score(runs, ("Keras", "PyTorch"), x, labels)


def diagnose(twins: Twins, reading: Reading, port: str, report: Report, logits: bool) -> None:
    """`reading` is of the second case. Another size of the open axes gets one of its own."""
    report.inputs = [
        Endpoint(ours.name, theirs.dtype, list(ours.shape), list(theirs.shape), list(feed.order))
        for ours, theirs, feed in zip(
            twins.graph.inputs, reading.graph.inputs, twins.feeds, strict=True
        )
    ]
    findings = Findings(port, reading.layouts)
    _check_modes(twins, reading, findings)
    cases = [twins.cases[1], *[twins.cases[0]] * twins.graph.has_open_axes]
    for case in cases:
        if case is not cases[0]:
            if any(finding.scope == "inference" for finding in findings.found):
                break
            try:
                twins.run_torch(case.arrays)
            except Exception:  # the comparison of the outputs reports it
                break
            reading, findings = twins.read(case.arrays), Findings(port, reading.layouts)
            _check_modes(twins, reading, findings)
        both = case.arrays, outputs.fed(twins.feeds, case.arrays)
        walk = Walk(
            (twins.graph, reading.graph), reading.alignment, both, findings, not twins.unread
        )
        walk.run(reading.pairs, logits)
        report.layers, report.findings = walk.layers, findings.found
        report.not_compared += [*walk.not_compared, *reading.alignment.doubts]
    report.not_compared += (f"the steps between layers. {why.rstrip('.')}" for why in twins.unread)
    if twins.unread and walk.lone:
        names = sorted({node.origin.name for node in walk.lone})
        report.not_compared.append(f"{', '.join(names)}, for which no partner was found")
    outputs.compare_outputs(twins.cases, twins.run_torch, report, logits)


def _check_modes(twins: Twins, reading: Reading, findings: Findings) -> None:
    opened = twins.opened["torch"]
    training = {
        name for name, module in opened.model.named_modules() if module.training and opened.live
    }
    for node in reading.graph.nodes:
        modal = isinstance(node.op, Noise) or getattr(node.op, "trains", False)
        if node.op == Unsupported(ALWAYS_DROPS):
            message, fix = (
                "This dropout is active under eval() too.",
                "Pass training=self.training.",
            )
            findings.add(Cause("training_mode", message, None, node, fix), (None, node))
        elif modal and (node.origin.name if node.origin.layer else "") in training:
            message = "The PyTorch model is in training mode, in which this layer acts otherwise."
            findings.add(Cause("training_mode", message, None, node, CALL_EVAL), (None, node))
            training = set()  # once is enough
