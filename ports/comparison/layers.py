"""A Keras model against a PyTorch model: layer by layer, on whose weights, and then in training."""

from dataclasses import replace

import numpy as np

from ports import sources, tolerances
from ports.comparison.models.both import BothModels
from ports.comparison.models.findings import Findings, Mismatch
from ports.comparison.models.matching import Matching
from ports.comparison.models.outputs import (
    Counterexample,
    OutputComparison,
    best_adapters,
    explains_outputs,
)
from ports.comparison.models.padding import Padding
from ports.comparison.models.sides import Sides
from ports.comparison.models.walk import Walk
from ports.comparison.options import Options
from ports.comparison.training.initial_scales import compare_initial_scales
from ports.comparison.training.mode import TrainingMode
from ports.comparison.training.opening import compare_setups
from ports.errors import ModelError, PortsError
from ports.framework import Framework
from ports.graph.core import Graph, Op, Unsupported
from ports.ops.noise import ALWAYS_DROPS, Noise
from ports.ops.norm import BatchNorm
from ports.report.causes import Cause, Scope
from ports.report.result import Endpoint, Finding, Report
from ports.sources.given import Given


def compare_layers(
    original: sources.Opened, port: sources.Opened, given: Given, options: Options
) -> Report:
    models = BothModels(original, port, given, options.layer_map)
    if options.training and models.noisy_in_training:
        raise PortsError(
            f"In training {models.noisy_in_training[0]} draws random numbers in its own code, so "
            "training cannot be compared.",
            "Turn that noise off in both models.",
        )
    if options.data and original.framework is Framework.TORCH:
        for_keras = models.follower.adapters[0].undo_layout(options.data.x)
        options = replace(options, data=replace(options.data, x=for_keras))
    matching = models.match(models.sample.arrays)
    if options.setup:
        return _compare_training(models, matching, options)
    if matching.weights_differ:
        return _compare_with_unlike_weights(models, matching, options)
    return diagnose(models, matching, options)


def _compare_with_unlike_weights(
    models: BothModels, matching: Matching, options: Options
) -> Report:
    """Lend one model the other's weights where that is wanted, and else report the weights too."""
    sides = (models.port, models.port.other)
    untrained = [side for side in sides if not models.opened.of(side).trained]
    borrower = untrained[0] if untrained else models.port
    may_lend = bool(untrained) if options.carry is None else options.carry
    if may_lend and not _outputs_are_close(models):
        return _diagnose_with_lent_weights(models, matching, options, borrower)
    report = diagnose(models, matching, options)
    if report.agrees:  # a layer is folded into its neighbour
        return report
    if may_lend:
        return _diagnose_with_lent_weights(models, matching, options, borrower)

    # Only our copy of the PyTorch model takes other weights, to tell whether its code is right.
    code_only = replace(options, data=None, training=False)
    lent = _diagnose_with_lent_weights(models, matching, code_only, Framework.TORCH)
    known = {(finding.cause, finding.keras, finding.torch) for finding in report.findings}
    for finding in lent.findings:
        if (finding.cause, finding.keras, finding.torch) not in known:
            report.findings.append(finding)
    report.only_weights_differ = lent.agrees
    return report


def _outputs_are_close(models: BothModels) -> bool:
    sample = models.sample
    try:
        outputs = models.follower(sample.arrays)
    except ModelError:
        return False
    return all(
        best_adapters(expected, actual).error(expected, actual) <= tolerances.UNSTEADY_OUTPUTS
        for expected, actual in zip(sample.outputs, outputs, strict=False)
    )


def _diagnose_with_lent_weights(
    models: BothModels, matching: Matching, options: Options, borrower: Framework
) -> Report:
    with models.lending(matching.copy_weights(borrower), borrower):
        report = diagnose(models, matching, options)
    report.carried = _describe_loan(borrower)
    return report


def _describe_loan(borrower: Framework) -> str:
    lender = borrower.other
    return f"the {borrower.label} model was lent {lender.label}'s, so only its code was compared."


def _compare_training(models: BothModels, matching: Matching, options: Options) -> Report:
    """Both start from Keras's weights."""
    weights_differ = matching.weights_differ
    initial_findings = []
    if weights_differ and _torch_has_initial_weights(models):
        initial_findings = compare_initial_scales(matching)
    with models.lending(matching.copy_weights(Framework.TORCH), Framework.TORCH):
        report = diagnose(models, matching, replace(options, accept_logits=True))
        report.findings += initial_findings
        assert options.setup
        compare_setups(models, matching, options.setup, report)
    if weights_differ:
        report.carried = _describe_loan(Framework.TORCH)
    return report


def _torch_has_initial_weights(models: BothModels) -> bool:
    """That is taken to be so if it was given none, or if Keras has yet to take a step."""
    if not models.opened.torch.trained:
        return True
    compiled = models.opened.keras.compiled
    return compiled is not None and not (compiled.state and compiled.state[0].any())


def diagnose(models: BothModels, matching: Matching, options: Options) -> Report:
    """Compare the models with the weights that they now have. `matching` is of their sample."""
    walk = _walk(models, matching, models.sample.arrays, options.accept_logits, models.padding)
    report = Report(
        ok=False,
        findings=walk.findings.found,
        layers=walk.layers,
        not_compared=_left_out_by(walk, models),
        inputs=_describe_inputs(models, matching.graphs),
        paired=models.roles.renamed if models.roles else {},
    )

    outputs = OutputComparison(models.cases, models.follower, report, models.padding)
    outputs.run(options.data, titles=(Framework.KERAS.label, Framework.TORCH.label))
    if outputs.counterexample and not any(map(explains_outputs, report.findings)):
        report.findings += _locate(models, outputs.counterexample)
    walked_everything = not (models.unread_glue or walk.not_compared)
    outputs.conclude(accept_logits=options.accept_logits, layers_agree=walked_everything)

    if options.training and all(finding.worked_around for finding in report.findings):
        training_mode = TrainingMode(models, matching, outputs.adapters, report)
        # With an optimizer, the gradients are compared later, step by step.
        training_mode.compare(with_gradients=not options.setup)
    return report


def _describe_inputs(models: BothModels, graphs: Sides[Graph]) -> list[Endpoint]:
    inputs = zip(graphs.keras.inputs, graphs.torch.inputs, models.follower.adapters, strict=True)
    return [
        Endpoint(keras.name, torch.dtype, list(keras.shape), list(torch.shape), list(adapter.order))
        for keras, torch, adapter in inputs
    ]


def _left_out_by(walk: Walk, models: BothModels) -> list[str]:
    lines = walk.not_compared + walk.matching.alignment.doubts
    lines += [f"the steps between layers. {why.rstrip('.')}" for why in models.unread_glue]
    if models.roles and models.roles.left_out:
        lines.append(f"PyTorch's inputs {', '.join(models.roles.left_out)}, which Keras lacks")
    if models.unread_glue and walk.unpaired:
        names = sorted({node.origin.name for node in walk.unpaired})
        lines.append(f"{', '.join(names)}, for which no partner was found")
    return lines


def _locate(models: BothModels, counterexample: Counterexample) -> list[Finding]:
    """Go down the layers again, on inputs that show a difference which the sample did not."""
    arrays = counterexample.arrays
    if not models.keras_graph.signature.admits([array.shape for array in arrays]):
        return []
    matching = models.match(arrays)
    remark = f" That shows on inputs {counterexample.about}." if counterexample.about else ""
    # A difference at padded positions matters after all, if a later step reads them.
    for padding in dict.fromkeys([models.padding, None]):
        walk = _walk(models, matching, arrays, accept_logits=True, padding=padding)
        if found := [
            replace(finding, message=finding.message + remark)
            for finding in walk.findings.found
            if finding.scope is Scope.INFERENCE and not finding.worked_around
        ]:
            return found
    return []


def _walk(
    models: BothModels,
    matching: Matching,
    arrays: list[np.ndarray],
    accept_logits: bool,
    padding: Padding | None,
) -> Walk:
    findings = Findings(models.port, matching.layouts)
    for mismatch in _training_mode_mismatches(models.opened.torch, matching.graphs.torch):
        findings.add(mismatch, near=mismatch.nodes)
    inputs = Sides(arrays, models.follower.adapt_inputs(arrays))
    try:
        walk = Walk(matching, inputs, findings, not models.unread_glue, padding)
    except ModelError as error:
        walk = Walk(matching, inputs, findings, compares_glue=False, padding=padding)
        walk.not_compared.append(f"the steps between layers, which cannot be run alone: {error}")
    walk.run(accept_logits)
    return walk


def _training_mode_mismatches(torch: sources.Opened, graph: Graph) -> list[Mismatch]:
    """Where the PyTorch model, as the user has it, acts as in training."""
    in_training_mode = set()
    if torch.live:
        in_training_mode = {name for name, module in torch.model.named_modules() if module.training}
    mismatches = []
    for node in graph.nodes:
        nodes = Sides(None, node)
        module_name = node.origin.name if node.origin.layer else ""
        if node.op == Unsupported(ALWAYS_DROPS) or (isinstance(node.op, Noise) and node.op.always):
            message = "This dropout is active under eval() too."
            fix = "Pass training=self.training."
            mismatches.append(Mismatch(Cause.TRAINING_MODE, message, nodes, fix))
        elif module_name in in_training_mode and _depends_on_mode(node.op):
            message = "The PyTorch model is in training mode, in which this layer acts otherwise."
            fix = "Call model.eval()."
            mismatches.append(
                Mismatch(Cause.TRAINING_MODE, message, nodes, fix, worked_around=True)
            )
            in_training_mode.clear()  # once is enough
    return mismatches


def _depends_on_mode(op: Op) -> bool:
    return isinstance(op, Noise) or (isinstance(op, BatchNorm) and op.trains)
