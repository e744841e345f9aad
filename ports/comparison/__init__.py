"""Comparing two models that were written apart: where they differ, and why."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

from ports import sources, tolerances
from ports.checking.cases import Cases
from ports.comparison import outputs
from ports.errors import PortsError, explained
from ports.frameworks.host import borrowed
from ports.graph.layout import Plan
from ports.graph.training import Parts
from ports.report.comparison import comparison_lines
from ports.report.result import Report
from ports.sources.given import Given
from ports.sources.reading import outline_of


def compare(
    a: Any,
    b: Any,
    *,
    example: Any = None,
    input_shape: Any = None,
    mapping: dict[str, str] | str | os.PathLike[str] | None = None,
    training: bool = False,
    logits: bool = False,
    carry: bool = True,
    data: Any = None,
    batches: Any = None,
    **options: Any,
) -> Report:
    """Compare a model with its port, which is the second. The report's `ok` is the verdict.

    `options` are `keras_weights`, `torch_weights`, `keras_args`, `torch_args`, `custom_objects`
    and `trust`, and those of `compare_training`. With `carry`, a model that has no trained weights
    is lent the other's.
    """
    given, labelled = Given(input_shape, example), data and outputs.read_data(data)
    parts = Parts(**{key: options.pop(key) for key in vars(Parts()) if key in options})
    if parts != Parts() and not (parts.optimizer and parts.loss):
        raise PortsError("To compare training, give PyTorch's --optimizer and --loss.")
    report = Report(False, tolerance=tolerances.OUTPUTS, models=[title_of(a), title_of(b)])
    with borrowed():
        first, second = sources.open_two(a, b, options)
        report.not_compared += [
            line
            for side in (first, second)
            for line in side.not_compared
            if line != sources.UNTRAINED
        ]
        if {first.framework, second.framework} == {"keras", "torch"}:
            from ports.comparison.layers import compare_layers

            compare_layers(
                first,
                second,
                given,
                read_map(mapping),
                report,
                logits,
                carry,
                labelled,
                parts,
                batches,
            )
        elif parts.optimizer:
            raise PortsError("Training is compared between a Keras model and a PyTorch model.")
        else:
            _compare_whole(first, second, given, report, logits, labelled)
    return judged(report, training or bool(parts.optimizer))


def compare_training(
    keras_model: Any,
    torch_model: Any,
    *,
    optimizer: Any,
    loss: Any,
    batches: Any = None,
    **options: Any,
) -> Report:
    """Compare a compiled Keras model with a PyTorch model and its setup, step by step.

    `optimizer` is live, or a function of the model; `loss` takes outputs and targets; `batches` are
    pairs of inputs and targets as Keras takes them. `scheduler`, `clip` and `class_weight` may
    follow. Both models and the optimizer end as they began.
    """
    return compare(
        keras_model, torch_model, optimizer=optimizer, loss=loss, batches=batches, **options
    )


def assert_parity(a: Any, b: Any, **options: Any) -> None:
    """As `compare`, for a test: a difference raises an `AssertionError` with the diagnosis."""
    __tracebackhide__ = True
    report = compare(a, b, **options)
    if not report.ok:
        raise AssertionError("\n".join(comparison_lines(report)))
    if report.carried:
        warnings.warn(f"Only the code was compared: {report.carried}", stacklevel=2)


def judged(report: Report, training: bool) -> Report:
    report.ok = not any(training or finding.scope == "inference" for finding in report.findings)
    report.not_compared = list(dict.fromkeys(report.not_compared))
    return report


def read_map(mapping: Any) -> dict[str, str]:
    if isinstance(mapping, str | os.PathLike):
        with explained(f"{mapping} is not JSON"):
            mapping = json.loads(Path(mapping).read_bytes())
    mapping = {} if mapping is None else mapping
    if not (isinstance(mapping, dict) and all(isinstance(name, str) for name in mapping.values())):
        raise PortsError('The map must be like {"keras_layer": "torch.module"}.')
    return mapping


def title_of(model: Any) -> str:
    return str(model) if isinstance(model, str | os.PathLike) else type(model).__name__


def _compare_whole(
    first: sources.Opened,
    second: sources.Opened,
    given: Given,
    report: Report,
    logits: bool,
    labelled: Any,
) -> None:
    if not (first.trained and second.trained):
        raise PortsError("Only these models' outputs can be compared, so both need their weights.")
    # Inputs are chosen for the model that knows its own, which a PyTorch module may not.
    swap = first.framework == "torch" and not (given.specs or first.input_shapes)
    leader, follower = (second, first) if swap else (first, second)
    source = sources.source_of(leader, given)
    cases = Cases(source, Plan(outline_of(source, given)), given)
    arrays, blank = cases[0].arrays, Given(None, None)
    blank.specs = None if follower.framework != "torch" else source.inputs
    run = outputs.runner(sources.source_of(follower, blank))
    last = arrays[0].shape[-1] <= arrays[0].shape[min(1, arrays[0].ndim - 1)]
    feeds = outputs.find_feeds(run, arrays, [False] * len(arrays), last, report.models[not swap])

    def other(arrays: Any) -> Any:
        return run(outputs.fed(feeds, arrays))

    outputs.compare_outputs(cases, other, report, logits)
    report.not_compared.append("the layers: that needs a Keras model and a PyTorch model")
    if labelled:
        x = labelled[0].astype(source.inputs[0].dtype)
        names = ("second", "first") if swap else ("first", "second")
        report.accuracy = outputs.score((outputs.runner(source), other), names, x, labelled[1])
