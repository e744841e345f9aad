"""A Keras model against a PyTorch model, layer by layer."""

from dataclasses import replace

import numpy as np

from ports import sources, tolerances
from ports.comparison.models.findings import Findings, Mismatch
from ports.comparison.models.outputs import Outputs, closest, is_unexplained
from ports.comparison.models.twins import Reading, Twins
from ports.comparison.models.walk import Walk
from ports.comparison.options import Options
from ports.comparison.training.causes import initial_scales
from ports.comparison.training.mode import TrainingMode
from ports.comparison.training.setups import compare_steps
from ports.errors import ModelError
from ports.framework import Framework
from ports.graph.core import Unsupported
from ports.ops.noise import ALWAYS_DROPS, Noise
from ports.report.causes import Cause, Scope
from ports.report.result import Endpoint, Report
from ports.sources.given import Given


def twins_of(
    first: sources.Opened, second: sources.Opened, given: Given, names: dict[str, str]
) -> Twins:
    torch_first = first.framework is Framework.TORCH
    keras, torch = (second, first) if torch_first else (first, second)
    return Twins(keras, torch, given, torch_first, names)


def compare_layers(twins: Twins, port: Framework, options: Options) -> Report:
    """`port` is the framework of the second model."""
    reading = twins.read(twins.cases[1].arrays)
    if options.parts.optimizer:
        return _compare_training(twins, reading, port, options)
    if not reading.weights_differ:
        return diagnose(twins, reading, port, options)

    without_weights = [side for side in (port, port.other) if not twins.opened[side].trained]
    may_lend = bool(without_weights) if options.carry is None else options.carry
    if may_lend and not _outputs_are_close(twins):
        return _with_lent_weights(twins, reading, port, options, [*without_weights, port][0])
    own = diagnose(twins, reading, port, options)
    if own.agrees:  # a layer is folded into its neighbour
        return own
    if may_lend:
        return _with_lent_weights(twins, reading, port, options, [*without_weights, port][0])
    # Only our copy of the PyTorch model takes other weights, to tell whether its code is right.
    lent = _with_lent_weights(
        twins, reading, port, replace(options, data=None, training=False), Framework.TORCH
    )
    said = {(finding.cause, finding.keras, finding.torch) for finding in own.findings}
    own.findings += (f for f in lent.findings if (f.cause, f.keras, f.torch) not in said)
    own.only_weights_differ = lent.agrees
    return own


def _outputs_are_close(twins: Twins) -> bool:
    case = twins.cases[1]
    try:
        pairs = zip(case.outputs, twins.follower(case.arrays), strict=False)
    except ModelError:
        return False
    return all(closest(*pair)[0] <= tolerances.UNSTEADY_OUTPUTS for pair in pairs)


def _with_lent_weights(
    twins: Twins, reading: Reading, port: Framework, options: Options, borrower: Framework
) -> Report:
    with twins.holding(twins.carry(reading, borrower), borrower):
        report = diagnose(twins, reading, port, options)
    report.carried = _lent(borrower)
    return report


def _lent(borrower: Framework) -> str:
    titles = borrower.label, borrower.other.label
    return f"the {titles[0]} model was lent {titles[1]}'s, so only its code was compared."


def _compare_training(twins: Twins, reading: Reading, port: Framework, options: Options) -> Report:
    """Both start from Keras's weights."""
    carried = _lent(Framework.TORCH) if reading.weights_differ else None
    # Left to themselves, two models that have yet to take a step start from their own weights.
    compiled = twins.opened[Framework.KERAS].compiled
    at_the_start = compiled is not None and not (compiled.state and compiled.state[0].any())
    without_weights = not twins.opened[Framework.TORCH].trained
    initial = list(initial_scales(reading)) if carried and (at_the_start or without_weights) else []
    with twins.holding(twins.carry(reading, Framework.TORCH), Framework.TORCH):
        report = diagnose(twins, reading, port, replace(options, logits=True))
        report.findings += initial
        compare_steps(twins, reading, options.parts, options.batches, report)
    report.carried = carried
    return report


def diagnose(twins: Twins, reading: Reading, port: Framework, options: Options) -> Report:
    """`reading` is of the second case. Inputs on which the outputs differ get one of their own."""
    report = Report(False)
    report.inputs = [
        Endpoint(ours.name, theirs.dtype, list(ours.shape), list(theirs.shape), list(feed.order))
        for ours, theirs, feed in zip(
            twins.graph.inputs, reading.graph.inputs, twins.feeds, strict=True
        )
    ]
    walk = _walk(twins, reading, twins.cases[1].arrays, port, options.logits)
    report.layers, report.findings = walk.layers, walk.findings.found
    report.not_compared += [*walk.not_compared, *reading.alignment.doubts]
    report.not_compared += (f"the steps between layers. {why.rstrip('.')}" for why in twins.unread)
    if twins.unread and walk.lone:
        names = sorted({node.origin.name for node in walk.lone})
        report.not_compared.append(f"{', '.join(names)}, for which no partner was found")

    outputs = Outputs(twins.cases, twins.follower, report)
    outputs.compare(options.data, ("Keras", "PyTorch"))
    if is_unexplained(report) and outputs.arrays:
        _locate(twins, outputs, port, report)
    outputs.conclude(options.logits, layers_agree=not (twins.unread or walk.not_compared))
    if options.training and all(finding.worked_around for finding in report.findings):
        # With an optimizer, the gradients are compared step by step.
        with_gradients = not options.parts.optimizer
        TrainingMode(twins, reading, outputs.forms, report).compare(with_gradients)
    return report


def _locate(twins: Twins, outputs: Outputs, port: Framework, report: Report) -> None:
    """Go down the layers again, on the row where the outputs differ most."""
    arrays = outputs.arrays
    if not twins.graph.signature.admits([array.shape for array in arrays]):
        return
    walk = _walk(twins, twins.read(arrays), arrays, port, logits=True)
    seen = f" That shows on inputs {outputs.about}." if outputs.about else ""
    found = [finding for finding in walk.findings.found if finding.scope == Scope.INFERENCE]
    found = [finding for finding in found if not finding.worked_around]
    report.findings += (replace(finding, message=finding.message + seen) for finding in found)


def _walk(
    twins: Twins, reading: Reading, arrays: list[np.ndarray], port: Framework, logits: bool
) -> Walk:
    findings = Findings(port, reading.layouts)
    _check_modes(twins, reading, findings)
    graphs, both = (twins.graph, reading.graph), (arrays, twins.follower.fed(arrays))
    try:
        walk = Walk(graphs, reading.alignment, both, findings, not twins.unread)
    except ModelError as error:
        walk = Walk(graphs, reading.alignment, both, findings, glue_is_read=False)
        walk.not_compared.append(f"the steps between layers, which cannot be run alone: {error}")
    walk.run(reading.pairs, logits)
    return walk


def _check_modes(twins: Twins, reading: Reading, findings: Findings) -> None:
    opened = twins.opened[Framework.TORCH]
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
            findings.add(Mismatch(Cause.TRAINING_MODE, message, None, node, fix), (None, node))
        elif modal and (node.origin.name if node.origin.layer else "") in training:
            message = "The PyTorch model is in training mode, in which this layer acts otherwise."
            findings.add(
                Mismatch(
                    Cause.TRAINING_MODE,
                    message,
                    None,
                    node,
                    "Call model.eval().",
                    worked_around=True,
                ),
                (None, node),
            )
            training = set()  # once is enough
