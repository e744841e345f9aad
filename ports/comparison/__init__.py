"""Comparing two models that were written apart: where they differ, and why."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ports import sources
from ports.checking.cases import Cases
from ports.checking.effects import stateless
from ports.codegen.plan import Plan
from ports.comparison.models.follower import Follower, unknown_inputs
from ports.comparison.models.labelled import read_data
from ports.comparison.models.outputs import Outputs
from ports.comparison.options import Options
from ports.errors import PortsError, explained
from ports.framework import KERAS_AND_TORCH, Framework
from ports.frameworks.host import borrowed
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
    carry: bool | None = None,
    data: Any = None,
    batches: Any = None,
    **options: Any,
) -> Report:
    """Compare a model with its port, which is the second. The report's `ok` is the verdict.

    `options` are `keras_weights`, `torch_weights`, `keras_args`, `torch_args`, `custom_objects`
    and `trust`, and those of `compare_training`. With `carry`, the port is lent the first model's
    weights, and only its code is compared. By default that is so for a `file.py:name` without any.
    """
    given = Given(input_shape, example)
    parts = Parts(**{key: options.pop(key) for key in vars(Parts()) if key in options})
    if parts != Parts() and not (parts.optimizer and parts.loss):
        raise PortsError("To compare training, give PyTorch's --optimizer and --loss.")
    training = training or bool(parts.optimizer)
    labelled = None if data is None else read_data(data)
    asked = Options(read_map(mapping), logits, training, carry, labelled, parts, batches)
    with borrowed():
        first, second = sources.open_two(a, b, options)
        if {first.framework, second.framework} == set(KERAS_AND_TORCH):
            report = _compare_layers(first, second, given, asked)
        elif training:
            raise PortsError("Training is compared between a Keras model and a PyTorch model.")
        else:
            report = _compare_whole(first, second, given, asked)
    left_out = (*first.not_compared, *second.not_compared)
    report.not_compared[:0] = (line for line in left_out if line != sources.UNTRAINED)
    report.models = [title_of(a), title_of(b)]
    return judged(report, training)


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


def assert_parity(a: Any, b: Any, *, carry: bool = False, **options: Any) -> None:
    """As `compare`, for a test: a difference raises an `AssertionError` with the diagnosis.

    It covers the weights, unless `carry` asks to compare only the code.
    """
    __tracebackhide__ = True
    report = compare(a, b, carry=carry, **options)
    if not report.ok:
        raise AssertionError("\n".join(comparison_lines(report)))


def judged(report: Report, training: bool) -> Report:
    report.ok = not report.findings if training else report.agrees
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


def _compare_layers(
    first: sources.Opened, second: sources.Opened, given: Given, options: Options
) -> Report:
    from ports.comparison.layers import compare_layers, twins_of

    twins = twins_of(first, second, given, options.names)
    if (data := options.data) and first.framework is Framework.TORCH:
        order = np.argsort(twins.feeds[0].order)
        x = data.x[:, 0] if twins.feeds[0].adds_channel and data.x.ndim > len(order) else data.x
        x = x.transpose(order) if x.ndim == len(order) else x
        options = replace(options, data=replace(data, x=x))
    return compare_layers(twins, second.framework, options)


def _compare_whole(
    first: sources.Opened, second: sources.Opened, given: Given, options: Options
) -> Report:
    if not (first.trained and second.trained):
        raise PortsError("Only these models' outputs can be compared, so both need their weights.")
    # A live model leads, since its rounding can be measured; but it has to know its inputs.
    knows = [
        side.framework is not Framework.TORCH or bool(side.input_shapes) for side in (first, second)
    ]
    given_as_it_is = bool(given.specs or options.data)
    swap = not (knows[0] or given.specs) or (
        first.framework is Framework.ONNX
        and second.framework is not Framework.ONNX
        and knows[1]
        and not given_as_it_is
    )
    leader, other = (second, first) if swap else (first, second)
    source = sources.source_of(leader, given)
    with stateless(source, given):
        cases = Cases(source, Plan(outline_of(source, given)), given)
    blank = Given(None, None)
    blank.specs = unknown_inputs(source) if other.framework is Framework.TORCH else None
    shape = cases[0].shapes[0]
    last = shape[-1] <= shape[min(1, len(shape) - 1)]
    images = [False] * len(source.inputs)
    title = f"The {'first' if swap else 'second'} model"
    follower = Follower(sources.source_of(other, blank), cases, images, last, title)
    follower.examine(cases)

    report = Report(False)
    outputs = Outputs(cases, follower, report)
    outputs.compare(options.data, ("second", "first") if swap else ("first", "second"))
    outputs.conclude(options.logits, layers_agree=False)
    report.not_compared.append("the layers: that needs a Keras model and a PyTorch model")
    return report
