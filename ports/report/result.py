"""The one result type: what was checked, how closely it agreed, and what is not the same."""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ports.framework import Framework
from ports.report.causes import Cause, Scope, Stage

if TYPE_CHECKING:
    import numpy as np

FORMAT = 1


def finite_or_none(error: float | None) -> float | None:
    """An error as a report holds it, since JSON has no infinity."""
    return float(error) if error is not None and math.isfinite(error) else None


@dataclass(frozen=True)
class Finding:
    scope: Scope
    cause: Cause
    keras: str | None
    torch: str | None
    message: str
    fix: str
    line: str | None = None  # file:line in the PyTorch model's code
    error: float | None = None  # as a share of the tensor's scale, where that was measured
    # By pixel. It is not in the JSON.
    error_map: "np.ndarray | None" = field(default=None, compare=False, repr=False)
    stage: Stage | None = None  # only where training steps were compared
    layer: tuple[str | None, str | None] | None = None  # the aligned layers that it is at, or after
    # The models were run with this fault undone, so it explains no difference that was measured.
    worked_around: bool = False

    @property
    def guide(self) -> str:
        return f"docs/guide/causes.md#{self.cause}"


@dataclass(frozen=True)
class Layer:
    keras: str | None  # None where that side has no layer of its own for it
    torch: str | None
    error: float | None  # as a share of the tensor's scale; None where it is not finite
    kind: str | None = None


@dataclass(frozen=True)
class Endpoint:
    """An input or an output."""

    name: str
    dtype: str
    keras_shape: list[int | None]
    torch_shape: list[int | None]
    axes: list[int]  # `keras_array.transpose(axes)` is the PyTorch one

    @property
    def is_transposed(self) -> bool:
        return self.axes != sorted(self.axes)


@dataclass(frozen=True)
class Accuracy:
    """Of two models, on the user's labelled data."""

    samples: int
    accuracies: dict[str, float]
    agreement: float


@dataclass
class Training:
    """A `training.py`, and how closely its steps follow the source's."""

    optimizer: str = ""
    step: int = 0
    # Each is None where that part is missing.
    loss_error: float | None = None
    gradient_error: float | None = None
    update_error: float | None = None
    not_in_the_file: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # the parts that the user must supply
    metrics: list[str] = field(default_factory=list)  # those that were carried
    callbacks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Hyperparameter:
    """An argument of a port's `build`."""

    name: str
    value: int | float  # the source's, and so the default
    checked_at: list[int | float]  # other values, at which the source was made and read


@dataclass(frozen=True)
class HalfPrecision:
    """How far a port that computes in the source's type is from the outputs in float32."""

    dtype: str
    error: float | None  # None where it is not finite


@dataclass
class Report:
    ok: bool
    findings: list[Finding] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    source: str | None = None  # in a conversion: the label of its framework
    error: float | None = None  # the largest at an output
    tolerance: float | None = None
    training_error: float | None = None  # of a conversion: at an output, in training mode
    gradient_error: float | None = None
    half_precision: HalfPrecision | None = None
    checked_shapes: list[list[list[int]]] = field(default_factory=list)
    checked_rows: int = 0  # of those shapes, of the user's, and at other scales and sizes
    inputs: list[Endpoint] = field(default_factory=list)
    outputs: list[Endpoint] = field(default_factory=list)
    trainable_parameters: int | None = None
    hyperparameters: list[Hyperparameter] = field(default_factory=list)
    fixed_arguments: list[str] = field(default_factory=list)  # the source's, which `build` lacks
    state: list[str] = field(default_factory=list)  # the source's tensors that last between calls
    generates: bool = False  # the port has a `generate`, which was checked
    models: list[str] = field(default_factory=list)  # in a comparison
    # PyTorch's name for each of Keras's inputs and outputs, where the two were paired by role.
    paired: dict[str, str] = field(default_factory=dict)
    carried: str | None = None  # which model was lent the other's weights
    only_weights_differ: bool = False  # with the other's weights, the port would be equal
    accuracy: Accuracy | None = None
    training: Training | None = None
    losses: dict[Framework, list[float]] = field(default_factory=dict)  # in training

    @property
    def agrees(self) -> bool:
        """Whether nothing was found to differ in inference."""
        return all(finding.scope != Scope.INFERENCE for finding in self.findings)

    @property
    def is_from_keras(self) -> bool:
        return self.source == Framework.KERAS.label

    def to_json(self) -> str:
        content = dataclasses.asdict(self)
        for entry, finding in zip(content["findings"], self.findings, strict=True):
            del entry["error_map"], entry["layer"], entry["worked_around"]
            entry["guide"] = finding.guide
        return json.dumps({"format": FORMAT, **content}, indent=2) + "\n"
