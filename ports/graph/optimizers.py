"""An optimizer of either framework, and the table of all that is known of each kind.

To add a kind, give it a row in `SPECS`. Where a framework's stock class takes other steps than the
other's, its `compat/optimizers.py` needs a class that does, named `KerasKIND` or `TorchKIND`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np

from ports.graph.core import Graph, Weight

Slots = dict[str, dict[Weight, np.ndarray]]  # by the slot's name in PyTorch
Settings = dict[str, float]  # by their names in Keras
AVERAGE, ACCUMULATED = "average", "accumulated"  # slots that any of Keras's optimizers may have


class OptimizerKind(StrEnum):
    """Each value is the name of Keras's class."""

    SGD = "SGD"
    ADAM = "Adam"
    RMSPROP = "RMSprop"
    ADAGRAD = "Adagrad"
    ADADELTA = "Adadelta"
    ADAMAX = "Adamax"
    NADAM = "Nadam"
    # Only from Keras
    LION = "Lion"
    FTRL = "Ftrl"
    LAMB = "Lamb"
    ADAFACTOR = "Adafactor"
    MUON = "Muon"


class Dialect(Enum):
    """Whose formula an update follows."""

    KERAS = auto()
    LEGACY = auto()  # Keras before 2.11
    TORCH = auto()


class ClippingKind(StrEnum):
    """Each value is the argument of Keras's optimizers."""

    NORM = "clipnorm"  # of each tensor by itself
    GLOBAL_NORM = "global_clipnorm"
    VALUE = "clipvalue"


class Clipping(NamedTuple):
    kind: ClippingKind
    limit: float

    def __str__(self) -> str:
        return f"{self.kind} {self.limit}"


class ScheduleKind(StrEnum):
    """Each value is the name of the source's class."""

    # Keras's
    EXPONENTIAL_DECAY = "ExponentialDecay"
    PIECEWISE_CONSTANT_DECAY = "PiecewiseConstantDecay"
    POLYNOMIAL_DECAY = "PolynomialDecay"
    INVERSE_TIME_DECAY = "InverseTimeDecay"
    COSINE_DECAY = "CosineDecay"
    COSINE_DECAY_RESTARTS = "CosineDecayRestarts"
    TRACED = "traced"  # any other of Keras's, which was read as a graph
    FORMULA = "formula"  # any of PyTorch's, which was read as a formula of the step
    # It has no port, and can only be compared.
    OTHER = "other"


@dataclass(frozen=True)
class Schedule:
    kind: ScheduleKind
    settings: dict[str, Any]  # its arguments
    every: int = 1  # the optimizer's steps for each of its own
    start: int = 0  # the optimizer's step at which it began
    other_name: str = ""  # of its class, where the kind does not say it
    function: Graph | None = None  # of the step, where the kind is TRACED

    @property
    def name(self) -> str:
        return self.other_name or self.kind

    def as_missing(self) -> "Schedule":
        return Schedule(ScheduleKind.OTHER, {}, other_name=self.name)


class Averaging(NamedTuple):
    """Keras's `use_ema`. The averages are the slot AVERAGE."""

    momentum: float
    overwrite_every: int | None  # updates, after which they take the weights' place
    keeps_start: bool  # the weights before the first update count too, as in Keras 2


@dataclass(frozen=True)
class LossScale:
    scale: float
    growth_interval: int  # steps without an overflow, after which it doubles
    good_steps: int  # since it last changed
    first: float


class Running(Protocol):
    """The source's optimizer, for what a check needs besides its steps."""

    def rates(self, steps: np.ndarray) -> np.ndarray: ...

    def skip_ahead(self, calls: int) -> None: ...

    def use_averages(self) -> None: ...


@dataclass
class Optimizer:
    kind: OptimizerKind
    dialect: Dialect
    rate: float
    settings: Settings
    schedule: Schedule | None = None
    weight_decay: float = 0.0
    coupled: bool = False  # the decay is added to the gradient
    undecayed: list[Weight] = field(default_factory=list)
    clipping: Clipping | None = None
    step: int = 0
    momentum_product: float = 1.0  # Nadam's
    caveat: str = ""  # what its port cannot follow
    slots: Slots = field(default_factory=dict)
    weights: list[Weight] = field(default_factory=list)  # that it trains; empty for all
    rate_may_change: bool = False  # a callback sets it
    accumulation: int = 1  # the calls whose gradients make one update; `step` counts updates
    pending: int = 0  # calls since the last update
    averaging: Averaging | None = None
    loss_scale: LossScale | None = None
    squares_lookups: bool = False  # Keras 3 squares the gradient of each id that is looked up
    orthogonalised: list[Weight] = field(default_factory=list)  # by Muon
    running: Running | None = field(default=None, compare=False, repr=False)

    @property
    def calls(self) -> int:
        """What Keras's schedules count."""
        return self.step * self.accumulation + self.pending

    @property
    def period(self) -> int:
        """The calls after which it has done all that its settings ask for."""
        return self.accumulation * ((self.averaging and self.averaging.overwrite_every) or 1)

    @property
    def lacks_schedule(self) -> bool:
        """Whether its rate is left for the user to supply."""
        return self.schedule is not None and self.schedule.kind is ScheduleKind.OTHER

    @property
    def spec(self) -> "OptimizerSpec":
        return SPECS[self.kind]

    @property
    def has_state(self) -> bool:
        return bool(self.calls or self.slots)

    @property
    def has_momentum(self) -> bool:
        return bool(self.settings.get(MOMENTUM.name))

    @property
    def is_plain_sgd(self) -> bool:
        return self.kind is OptimizerKind.SGD and not self.has_momentum


@dataclass(frozen=True)
class Setting:
    name: str  # Keras's, if Keras has it
    torch_name: str
    # Only where the frameworks agree on it. Generated code spells out every other value.
    default: float | None = None
    torch_place: int | None = None  # where PyTorch has it in a tuple


@dataclass(frozen=True)
class Slot:
    """A tensor of state that the optimizer keeps for each weight."""

    name: str  # PyTorch's
    keras_attribute: str
    legacy_name: str
    needs: Setting | None = None  # it exists only while this is on


@dataclass(frozen=True)
class OptimizerSpec:
    keras_classes: tuple[str, ...]
    torch_classes: tuple[str, ...]  # ports use the first; none where it goes only to PyTorch
    settings: tuple[Setting, ...]
    slots: tuple[Slot, ...]  # in the order in which Keras makes them
    # Whether the framework's stock class can take the steps of this optimizer from the other one.
    torch_is_exact: Callable[[Optimizer], bool]
    keras_is_exact: Callable[[Optimizer], bool]
    keras_adds_epsilon: str = ""  # where, if PyTorch adds it elsewhere
    torch_can_decouple_decay: bool = False
    is_layerwise: bool = False  # it takes each weight as a whole

    def from_torch(self, group: Mapping[str, Any]) -> Settings:
        """The settings in a PyTorch parameter group."""
        settings = {}
        for setting in self.settings:
            if setting.torch_name in group:
                value, place = group[setting.torch_name], setting.torch_place
                settings[setting.name] = value if place is None else value[place]
        return settings

    def keras_arguments(self, settings: Settings) -> Settings:
        """Those that a Keras class must be given."""
        return {
            each.name: settings[each.name]
            for each in self.settings
            if each.name in settings and settings[each.name] != each.default
        }

    def torch_arguments(self, settings: Settings) -> dict[str, Any]:
        """Those that a PyTorch class must be given. A tuple is given whole, or not at all."""
        changed = self.keras_arguments(settings)
        arguments: dict[str, Any] = {}
        for setting in self.settings:
            if setting.name not in changed:
                continue
            if setting.torch_place is None:
                arguments[setting.torch_name] = settings[setting.name]
            else:
                parts = (each for each in self.settings if each.torch_name == setting.torch_name)
                arguments[setting.torch_name] = tuple(settings[part.name] for part in parts)
        return arguments


def _always(optimizer: Optimizer) -> bool:
    return True


def _never(optimizer: Optimizer) -> bool:
    return False


def _momentum_converts(optimizer: Optimizer) -> bool:
    """Keras's holds past steps and PyTorch's past gradients. Only a steady rate relates the two."""
    has_steady_rate = not (optimizer.schedule or optimizer.rate_may_change) and optimizer.rate != 0
    return has_steady_rate or not optimizer.has_momentum


def _follows_torch(optimizer: Optimizer) -> bool:
    return optimizer.dialect is Dialect.TORCH


def _is_legacy_without_momentum(optimizer: Optimizer) -> bool:
    """Only then does Keras's RMSprop add epsilon outside the root."""
    return optimizer.dialect is Dialect.LEGACY and not optimizer.has_momentum


def _only_from_keras(kind: OptimizerKind, **known: Any) -> OptimizerSpec:
    return OptimizerSpec((kind,), (), torch_is_exact=_never, keras_is_exact=_never, **known)


BETAS = (
    Setting("beta_1", "betas", default=0.9, torch_place=0),
    Setting("beta_2", "betas", default=0.999, torch_place=1),
)
EPSILON = Setting("epsilon", "eps")
MOMENTUM = Setting("momentum", "momentum", default=0.0)
AMSGRAD = Setting("amsgrad", "amsgrad", default=False)
CENTERED = Setting("centered", "centered", default=False)
MOMENTS = Slot("exp_avg", "_momentums", "m"), Slot("exp_avg_sq", "_velocities", "v")

SPECS = {
    OptimizerKind.SGD: OptimizerSpec(
        keras_classes=("SGD",),
        torch_classes=("SGD",),
        settings=(MOMENTUM, Setting("nesterov", "nesterov", default=False)),
        slots=(Slot("momentum_buffer", "momentums", "momentum", needs=MOMENTUM),),
        torch_is_exact=_momentum_converts,
        keras_is_exact=_momentum_converts,
    ),
    OptimizerKind.ADAM: OptimizerSpec(
        keras_classes=("Adam", "AdamW"),
        torch_classes=("Adam", "AdamW"),
        settings=(*BETAS, EPSILON, AMSGRAD),
        slots=(*MOMENTS, Slot("max_exp_avg_sq", "_velocity_hats", "vhat", needs=AMSGRAD)),
        torch_is_exact=_follows_torch,
        keras_is_exact=_never,
        keras_adds_epsilon="before the bias correction",
        torch_can_decouple_decay=True,
    ),
    OptimizerKind.RMSPROP: OptimizerSpec(
        keras_classes=("RMSprop",),
        torch_classes=("RMSprop",),
        settings=(Setting("rho", "alpha"), EPSILON, MOMENTUM, CENTERED),
        slots=(
            Slot("square_avg", "_velocities", "rms"),
            Slot("momentum_buffer", "_momentums", "momentum", needs=MOMENTUM),
            Slot("grad_avg", "_average_gradients", "mg", needs=CENTERED),
        ),
        torch_is_exact=_is_legacy_without_momentum,
        keras_is_exact=_never,
        keras_adds_epsilon="inside the root",
    ),
    OptimizerKind.ADAGRAD: OptimizerSpec(
        keras_classes=("Adagrad",),
        torch_classes=("Adagrad",),
        settings=(
            Setting("initial_accumulator_value", "initial_accumulator_value"),
            EPSILON,
            Setting("lr_decay", "lr_decay", default=0.0),
        ),
        slots=(Slot("sum", "_accumulators", "accumulator"),),
        torch_is_exact=_always,  # once Keras's epsilon is made part of the sum
        keras_is_exact=_never,
        keras_adds_epsilon="inside the root",
    ),
    OptimizerKind.ADADELTA: OptimizerSpec(
        keras_classes=("Adadelta",),
        torch_classes=("Adadelta",),
        settings=(Setting("rho", "rho"), EPSILON),
        slots=(
            Slot("square_avg", "_accumulated_grads", "accum_grad"),
            Slot("acc_delta", "_accumulated_delta_vars", "accum_var"),
        ),
        torch_is_exact=_always,
        keras_is_exact=_always,
    ),
    OptimizerKind.ADAMAX: OptimizerSpec(
        keras_classes=("Adamax",),
        torch_classes=("Adamax",),
        settings=(*BETAS, EPSILON),
        slots=(Slot("exp_avg", "_m", "m"), Slot("exp_inf", "_u", "v")),
        torch_is_exact=_never,
        keras_is_exact=_never,
        keras_adds_epsilon="after the maximum",
    ),
    OptimizerKind.NADAM: OptimizerSpec(
        keras_classes=("Nadam",),
        torch_classes=("NAdam",),
        settings=(*BETAS, EPSILON, Setting("momentum_decay", "momentum_decay")),
        slots=MOMENTS,
        torch_is_exact=_always,
        keras_is_exact=_never,  # it has no momentum_decay
    ),
    OptimizerKind.LION: _only_from_keras(
        OptimizerKind.LION,
        settings=(BETAS[0], Setting("beta_2", "betas", default=0.99, torch_place=1)),
        slots=MOMENTS[:1],
    ),
    OptimizerKind.FTRL: _only_from_keras(
        OptimizerKind.FTRL,
        settings=(
            Setting("learning_rate_power", "lr_power", default=-0.5),
            Setting("initial_accumulator_value", "initial_accumulator_value", default=0.1),
            Setting("l1_regularization_strength", "l1", default=0.0),
            Setting("l2_regularization_strength", "l2", default=0.0),
            Setting("l2_shrinkage_regularization_strength", "l2_shrinkage", default=0.0),
            Setting("beta", "beta", default=0.0),
        ),
        slots=(Slot("sum", "_accumulators", "accumulator"), Slot("linear", "_linears", "linear")),
    ),
    OptimizerKind.LAMB: _only_from_keras(
        OptimizerKind.LAMB, settings=(*BETAS, EPSILON), slots=MOMENTS, is_layerwise=True
    ),
    OptimizerKind.ADAFACTOR: _only_from_keras(
        OptimizerKind.ADAFACTOR,
        settings=(
            Setting("beta_2_decay", "beta2_decay", default=-0.8),
            Setting("epsilon_1", "eps", default=1e-30, torch_place=0),
            Setting("epsilon_2", "eps", default=1e-3, torch_place=1),
            Setting("clip_threshold", "d", default=1.0),
        ),
        slots=(Slot("variance", "_v", ""),),  # whose means are its factors
        is_layerwise=True,
    ),
    OptimizerKind.MUON: _only_from_keras(
        OptimizerKind.MUON,
        settings=(
            Setting("momentum", "momentum", default=0.95),
            Setting("nesterov", "nesterov", default=True),
            Setting("ns_steps", "ns_steps", default=5),
            Setting("muon_a", "ns_coefficients", default=3.4445, torch_place=0),
            Setting("muon_b", "ns_coefficients", default=-4.775, torch_place=1),
            Setting("muon_c", "ns_coefficients", default=2.0315, torch_place=2),
            Setting("rms_rate", "rms_rate", default=0.2),
            Setting("adam_beta_1", "betas", default=0.9, torch_place=0),
            Setting("adam_beta_2", "betas", default=0.999, torch_place=1),
            Setting("adam_lr_ratio", "adam_lr_ratio", default=1),
            Setting("adam_weight_decay", "adam_weight_decay", default=0.004),
            EPSILON,
        ),
        slots=(Slot("exp_avg", "momentums", ""), Slot("exp_avg_sq", "adam_velocities", "")),
        is_layerwise=True,
    ),
}
BY_KERAS_CLASS = {name: kind for kind, spec in SPECS.items() for name in spec.keras_classes}
BY_TORCH_CLASS = {name: kind for kind, spec in SPECS.items() for name in spec.torch_classes}
