"""A training setup of either framework: the loss, the optimizer, and how far it has come."""

import json
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from ports.errors import MismatchError, ModelError, PortsError, explained
from ports.graph.core import Graph, Note, Unsupported, Weight
from ports.graph.fit import Fit
from ports.graph.objective import Objective
from ports.graph.optimizers import Optimizer
from ports.graph.orders import Order, without
from ports.graph.step import StepGraph, StepTarget
from ports.graph.targets import Target, marked


class SetupPart(StrEnum):
    """What the user of a `training.py` can supply, where it could not be carried."""

    LOSS = "loss"
    STEP = "training step"  # all of it but the optimizer
    OPTIMIZER = "optimizer"
    SCHEDULE = "schedule"


class UnportableError(Exception):
    """Why a setup, or a part of it, cannot be carried across."""

    def __init__(self, why: str, part: SetupPart | None = None) -> None:
        super().__init__(why)
        self.part = part  # where it is another than the one that was being read or checked


def refuse_as_function(graph: Graph, title: str) -> None:
    """A function of `training.py` has no weights or state, and checks no sizes."""
    for node in graph.all_nodes():
        if isinstance(node.op, Unsupported):
            raise UnportableError(f"{title} has no port: {node.op.reason}")
    if graph.weights() or graph.states:
        raise UnportableError(f"{title} has weights or state of its own")
    # Targets are as long as the outputs that they are for.
    if condition := next((c for c in graph.signature.conditions if not c.equates_inputs), None):
        raise UnportableError(f"{title} branches on a size, at {condition.place}")


class LossKind(StrEnum):
    CROSS_ENTROPY = "cross_entropy"
    BINARY = "binary"
    KL = "kl"
    MSE = "mse"
    MAE = "mae"
    HUBER = "huber"
    TRACED = "traced"  # any other, which was read as a graph

    @property
    def takes_distributions(self) -> bool:
        """Whether it takes an axis of classes as a whole. The others take each value by itself."""
        return self in (LossKind.CROSS_ENTROPY, LossKind.KL)

    @property
    def classifies(self) -> bool:
        return self.takes_distributions or self is LossKind.BINARY


class Scores(StrEnum):
    """What a loss that classifies takes the model's output for."""

    LOGITS = "logits"
    PROBABILITIES = "probabilities"
    LOG_PROBABILITIES = "log-probabilities"


class Reduction(StrEnum):
    """Each value is PyTorch's word for it."""

    MEAN = "mean"
    SUM = "sum"
    BATCHMEAN = "batchmean"
    NONE = "none"
    WEIGHTED_MEAN = "mean_with_sample_weight"  # which only Keras has


@dataclass(frozen=True)
class Term:
    """The loss on one output."""

    kind: LossKind
    takes: Scores | None = None
    weight: float = 1.0
    sparse: bool = False  # its targets are class numbers
    axis: int = -1  # of the classes
    reduction: Reduction = Reduction.MEAN  # as the source means it
    smoothing: float = 0.0
    delta: float = 1.0
    ignored: int | None = None
    class_weight: tuple[float, ...] | None = None
    broadcasts: bool = False  # its output and target have unlike shapes
    skips_head: bool = False  # Keras gives it the logits behind the output's softmax or sigmoid
    log_offset: float = 0.0  # what Keras 2 adds to a binary probability before taking its log
    function: Graph | None = None  # of a traced loss, with the parameters in its framework's order
    target: Target | None = None  # what a traced loss was read for

    def targets(self, output: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Made-up targets for this output."""
        if self.target:
            return self.target.made_up(output, random)
        if self.kind.takes_distributions:
            scores = random.normal(size=output.shape).astype(np.float32)
            shares = np.exp(scores) / np.exp(scores).sum(self.axis, keepdims=True)
            return scores.argmax(self.axis) if self.sparse else shares
        values = random.normal(size=output.shape)
        return (values > 0 if self.kind is LossKind.BINARY else values + output).astype(np.float32)

    def target_order(self, output: Order) -> Order:
        """How a port holds the targets of an output that it holds in this order."""
        if self.target:
            return self.target.order(output)
        return without(output, [self.axis % len(output)] if self.sparse else [])

    def unusual_targets(
        self, usual: np.ndarray, random: np.random.Generator
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Targets on which two losses of this kind can part, each after its description."""
        if self.target:
            yield from self.target.unusual(usual, random)
        elif self.sparse:
            if self.ignored is not None:
                yield "some labels ignored", marked(usual, self.ignored)
                yield "every label ignored", np.full_like(usual, self.ignored)
        elif self.kind.takes_distributions:
            one_hot = usual == usual.max(self.axis, keepdims=True)
            yield "one-hot targets", one_hot.astype(np.float32)
            unnormalised = 3 * usual
            unnormalised[0] = 0
            yield "targets that do not sum to one", unnormalised
        elif self.kind is LossKind.BINARY:
            yield "soft and negative targets", marked(random.random(usual.shape, np.float32), -1)
        else:
            yield "targets far from the outputs", usual * np.float32(1000)


REGRESSION = Term(LossKind.MSE)


def made_up_targets(
    terms: list[Term | None], outputs: list[np.ndarray], random: np.random.Generator
) -> list[np.ndarray]:
    """An output that has no loss gets targets too, since a loop may pass them."""
    pairs = zip(terms, outputs, strict=True)
    return [(term or REGRESSION).targets(output, random) for term, output in pairs]


class Penalty(NamedTuple):
    """What a regulariser adds to the loss, for each unit of a weight's sizes and squares."""

    l1: float
    l2: float


@dataclass(frozen=True)
class NonNegative:
    """After each step, a weight's negative values become zero."""


@dataclass(frozen=True)
class BoundedNorm:
    """After each step, a weight's norms move this share of the way to within the bounds."""

    low: float
    high: float
    rate: float
    axes: tuple[int, ...]  # of Keras's weight, along which each norm is taken


Constraint = NonNegative | BoundedNorm


@dataclass
class Setup:
    terms: list[Term | None] = field(default_factory=list)  # for each output
    optimizers: dict[str, Optimizer] = field(default_factory=dict)  # by the source's names
    penalties: dict[Weight, Penalty] = field(default_factory=dict)
    constraints: dict[Weight, Constraint] = field(default_factory=dict)
    masks: dict[int, Graph] = field(default_factory=dict)  # of outputs, from the model's inputs
    mixed_dtype: str = ""  # float16 or bfloat16, where the model computes in mixed precision
    step: StepGraph | None = None  # the model's own, in place of the terms' usual sum
    objective: Objective | None = None  # from PyTorch, in place of any terms
    missing: dict[SetupPart, str] = field(default_factory=dict)  # with the reason for each
    minds_unit_axis: bool = False  # targets of (N,) and of (N, 1) give other losses
    left_out: list[str] = field(default_factory=list)  # what else the source's loop does
    assumed: list[str] = field(default_factory=list)  # for the report, as not compared
    fit: Fit = field(default_factory=Fit)  # from Keras

    @property
    def optimizer(self) -> Optimizer:
        """The first, where there are several."""
        return next(iter(self.optimizers.values()))

    @property
    def has_loss(self) -> bool:
        return self.missing.keys().isdisjoint({SetupPart.LOSS, SetupPart.STEP})

    @property
    def has_stock_step(self) -> bool:
        """Whether a step is one loss, and one update from its gradients."""
        return SetupPart.STEP not in self.missing and not (self.step and self.step.is_whole)

    @property
    def own_targets(self) -> list[StepTarget] | None:
        """Those of a step or an objective, which need not be one for each output."""
        if self.objective:
            return [StepTarget(target, target.output) for target in self.objective.targets]
        return self.step.targets if self.step else None

    @property
    def settled(self) -> list[Note]:
        """The notes on the model that its loss makes up for."""
        return self.objective.settled if self.objective and self.has_loss else []

    @contextmanager
    def trying(self, part: SetupPart) -> Iterator[None]:
        """What fails in the block is entered as missing, and the rest of the setup goes on."""
        try:
            yield
        except UnportableError as error:
            self.missing.setdefault(error.part or part, str(error))
        except MismatchError as error:
            self.missing.setdefault(part, str(error))
        except ModelError as error:
            self.missing.setdefault(part, f"the source cannot take a step: {error}")


@dataclass
class Gradients:
    """What one batch gives. The keys are those of whoever asked."""

    loss: float
    gradients: dict[Any, np.ndarray]
    logs: dict[str, float] = field(default_factory=dict, kw_only=True)  # of a model's own step
    sparse: bool = False  # the optimizer gets some of them as rows, one for each id looked up


def rounded(number: Any) -> Any:
    """0.9 for 0.8999999761581421, which is how a float32 was saved.

    Settings come from files and go into code, so anything but numbers is an error.
    """
    if isinstance(number, list | tuple):
        return [rounded(item) for item in number]
    if isinstance(number, int | None):
        return number
    return float(f"{float(number):.7g}")


@dataclass(frozen=True)
class Parts:
    """What a model's file does not hold. Each is live, or FILE.py:name."""

    optimizer: Any = None  # or a function of the model
    loss: Any = None  # of the outputs and the targets
    scheduler: Any = None  # or a function of the optimizer
    clip: Any = None  # a function of the model, called between backward and step
    optimizer_state: Any = None
    steps_per_epoch: int = 1  # of the optimizer, for each of the scheduler
    by_epochs: bool = False  # the scheduler steps after each epoch, whose length is not known
    monitor: str | None = None  # what a ReduceLROnPlateau watches, by its key in Keras's logs
    class_weight: Any = None  # for a Keras model
    callbacks: Any = None  # likewise, in a list
    targets: Any = None  # an example of them, for a loss or a step of the user's own

    def __post_init__(self) -> None:
        if not (isinstance(self.steps_per_epoch, numbers.Integral) and self.steps_per_epoch > 0):
            raise PortsError(f"steps_per_epoch must be 1 or more, and is {self.steps_per_epoch!r}.")

    @property
    def has_torch_parts(self) -> bool:
        return any((self.optimizer, self.loss, self.scheduler, self.clip, self.optimizer_state))


def class_weights(given: Any, classes: int) -> tuple[float, ...] | None:
    """As `fit` reads them: a class that is not named weighs one."""
    if given is None:
        return None
    with explained('The class weights must be like {"0": 1, "1": 5}'):
        given = json.loads(given) if isinstance(given, str) else given
        weights = {
            int(k): float(v)
            for k, v in (given.items() if isinstance(given, dict) else enumerate(given))
        }
    if not weights.keys() <= {*range(classes := max(classes, 2))}:
        raise PortsError(
            f"The model has classes 0 to {classes - 1}, and the class weights name others."
        )
    return tuple(weights.get(label, 1.0) for label in range(classes))
