"""The one result type: what was checked, how closely it agreed, and what is not the same."""

import dataclasses
import json
from dataclasses import dataclass, field

FORMAT = 1


@dataclass(frozen=True)
class Finding:
    scope: str  # inference or training
    cause: str
    keras: str | None
    torch: str | None
    message: str
    fix: str


@dataclass(frozen=True)
class Layer:
    keras: str | None  # None where that side has no layer of its own for it
    torch: str | None
    error: float | None  # as a share of the tensor's scale; None where it is not finite


@dataclass(frozen=True)
class Endpoint:
    """An input or an output."""

    name: str
    dtype: str
    keras_shape: list[int | None]
    torch_shape: list[int | None]
    axes: list[int]  # `keras_array.transpose(axes)` is the PyTorch one


@dataclass
class Report:
    ok: bool
    findings: list[Finding] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    source: str | None = None  # in a conversion: Keras or PyTorch
    error: float | None = None  # the largest at an output
    tolerance: float | None = None
    checked_shapes: list[list[list[int]]] = field(default_factory=list)
    inputs: list[Endpoint] = field(default_factory=list)
    outputs: list[Endpoint] = field(default_factory=list)
    trainable_parameters: int | None = None

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=2) + "\n"
