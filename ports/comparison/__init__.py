"""Comparing two models that were written apart: where they differ, and why.

The verdict comes from running both live models on the same inputs (`models/outputs.py`). To say
where and why they differ, both are read into graphs, which are aligned (`models/align.py`) and then
walked down side by side (`models/walk.py`). `training/` does the same for a step of training, and
`preprocessing/` for two functions that load an image.

These words have one meaning throughout:

anchor      A layer with weights. Two graphs are aligned by pairing their anchors.
glue        The steps between anchors, such as activations, pools, reshapes and sums.
head        The softmax, log-softmax or sigmoid that a model ends in.
leader      The model for which the inputs are made: Keras's, when it is compared with PyTorch's.
follower    The other model. It gets the leader's inputs, in its own layout and dtypes.
mismatch    A difference between nodes of the two graphs. In the report it becomes a finding.
"""

import dataclasses
from typing import Any

from ports import sources
from ports.comparison.models.labelled import read_data
from ports.comparison.options import LayerMap, Options, read_layer_map
from ports.comparison.verdict import conclude
from ports.comparison.whole import compare_outputs, compare_text_models
from ports.errors import PortsError
from ports.framework import KERAS_AND_TORCH
from ports.frameworks.host import borrowed
from ports.graph.training import Parts
from ports.report.comparison import comparison_lines
from ports.report.result import Report
from ports.sources.given import Given, InputShape


def compare(
    a: Any,
    b: Any,
    *,
    example: Any = None,
    input_shape: InputShape = None,
    mapping: LayerMap = None,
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
    parts = _take_training_parts(options)
    asked = Options(
        data=None if data is None else read_data(data),
        layer_map=read_layer_map(mapping),
        accept_logits=logits,
        training=training or bool(parts.optimizer),
        carry=carry,
        parts=parts,
        batches=batches,
    )
    with borrowed():
        first, second = sources.open_two(a, b, options)
        report = _compare_opened(first, second, given, asked)
    left_out = first.not_compared + second.not_compared
    report.not_compared[:0] = [line for line in left_out if line != sources.UNTRAINED]
    conclude(report, a, b, training=asked.training)
    return report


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


def _take_training_parts(options: dict[str, Any]) -> Parts:
    """Remove the options that describe PyTorch's training setup, and give them as a record."""
    names = [field.name for field in dataclasses.fields(Parts)]
    parts = Parts(**{name: options.pop(name) for name in names if name in options})
    if parts != Parts() and not (parts.optimizer and parts.loss):
        raise PortsError("To compare training, give PyTorch's --optimizer and --loss.")
    return parts


def _compare_opened(
    first: sources.Opened, second: sources.Opened, given: Given, options: Options
) -> Report:
    if {first.framework, second.framework} == set(KERAS_AND_TORCH):
        from ports.comparison.layers import compare_layers  # which imports both frameworks
        from ports.comparison.models.both import OnlyOutputsError

        try:
            return compare_layers(first, second, given, options)
        except OnlyOutputsError:
            return compare_text_models(first, second, given, options)
    if options.training:
        raise PortsError("Training is compared between a Keras model and a PyTorch model.")
    return compare_outputs(first, second, given, options)
