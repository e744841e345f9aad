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
from contextlib import nullcontext, suppress
from typing import Any

from ports import sources
from ports.comparison.models.labelled import Labelled, read_data
from ports.comparison.options import LayerMap, Options, SetupOptions, read_layer_map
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
    setup: bool = False,
    **options: Any,
) -> Report:
    """Compare a model with its port, which is the second. The report's `ok` is the verdict.

    `options` are `keras_weights`, `torch_weights`, `keras_args`, `torch_args`, `custom_objects`
    and `trust`, and those of `compare_training`. With `carry`, the port is lent the first model's
    weights, and only its code is compared. By default that is so for a `file.py:name` without any.
    With `setup`, or any part of one, the training setups are compared too.
    """
    given = Given(input_shape, example)
    setups = _take_setup_options(options, setup, data)
    asked = Options(
        data=_labelled(data, may_be_batches=bool(setups)),
        layer_map=read_layer_map(mapping),
        accept_logits=logits,
        training=training or bool(setups),
        carry=carry,
        setup=setups,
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
    optimizer: Any = None,
    loss: Any = None,
    step: Any = None,
    batches: Any = None,
    **options: Any,
) -> Report:
    """Compare a compiled Keras model with a PyTorch model and its setup, step by step.

    `optimizer` is live, or a function of the model. `loss` takes outputs and targets; in its place,
    `step(model, optimizer, inputs, targets)` takes a whole step. A LightningModule needs none of
    them. `batches` are as Keras takes them. `scheduler`, `clip`, `class_weight` and `targets` may
    follow. Both models and their optimizers end as they began.
    """
    options |= {"optimizer": optimizer, "loss": loss, "step": step, "batches": batches}
    return compare(keras_model, torch_model, setup=True, **options)


def assert_parity(a: Any, b: Any, *, carry: bool = False, **options: Any) -> None:
    """As `compare`, for a test: a difference raises an `AssertionError` with the diagnosis.

    It covers the weights, unless `carry` asks to compare only the code.
    """
    __tracebackhide__ = True
    report = compare(a, b, carry=carry, **options)
    if not report.ok:
        raise AssertionError("\n".join(comparison_lines(report)))


def _take_setup_options(options: dict[str, Any], wanted: bool, data: Any) -> SetupOptions | None:
    """Remove the options that describe the training setups, and give them as a record."""
    names = [field.name for field in dataclasses.fields(Parts)]
    parts = Parts(**{name: options.pop(name) for name in names if name in options})
    step, batches = options.pop("step", None), options.pop("batches", None)
    if parts.callbacks:
        raise PortsError("Callbacks are not compared. Leave them out.")
    if wanted or step or parts.targets is not None or parts != Parts():
        return SetupOptions(parts, step, batches, data)
    return None


def _labelled(data: Any, may_be_batches: bool) -> Labelled | None:
    """Batches come in more forms than labelled data does, and have a reader of their own."""
    with suppress(PortsError) if may_be_batches else nullcontext():
        return None if data is None else read_data(data)
    return None


def _compare_opened(
    first: sources.Opened, second: sources.Opened, given: Given, options: Options
) -> Report:
    if {first.framework, second.framework} == set(KERAS_AND_TORCH):
        from ports.comparison.layers import compare_layers  # which imports both frameworks
        from ports.comparison.models.both import OnlyOutputsError
        from ports.comparison.with_step import compare_with_step

        try:
            if options.setup and options.setup.step:
                return compare_with_step(first, second, given, options)
            return compare_layers(first, second, given, options)
        except OnlyOutputsError:
            return compare_text_models(first, second, given, options)
    if options.training:
        raise PortsError("Training is compared between a Keras model and a PyTorch model.")
    return compare_outputs(first, second, given, options)
