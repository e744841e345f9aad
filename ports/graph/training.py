"""A training setup of either framework: the loss, the optimizer, and how far it has come."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ports.errors import PortsError, explained
from ports.graph.core import Weight


class UnportableError(Exception):
    """Why a setup cannot be carried across."""


@dataclass(frozen=True)
class Term:
    """The loss on one output."""

    kind: str  # cross_entropy, binary, mse, mae, huber or kl
    takes: str = ""  # logits, probabilities or log-probabilities
    weight: float = 1.0
    sparse: bool = False  # its targets are class numbers
    axis: int = -1  # of the classes
    reduction: str = "mean"  # or sum or batchmean, as the source means it
    smoothing: float = 0.0
    delta: float = 1.0
    ignored: int | None = None
    class_weight: tuple[float, ...] | None = None
    broadcasts: bool = False  # its output and target have unlike shapes
    skips_head: bool = False  # Keras gives it the logits behind the output's softmax or sigmoid
    log_offset: float = 0.0  # what Keras 2 adds to a binary probability before taking its log

    def targets(self, output: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Made-up targets for this output."""
        if self.kind in ("cross_entropy", "kl"):
            scores = random.normal(size=output.shape).astype(np.float32)
            shares = np.exp(scores) / np.exp(scores).sum(self.axis, keepdims=True)
            return scores.argmax(self.axis) if self.sparse else shares
        values = random.normal(size=output.shape)
        return (values > 0 if self.kind == "binary" else values + output).astype(np.float32)

    def unusual_targets(
        self, usual: np.ndarray, random: np.random.Generator
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Targets on which two losses of this kind can part, each after its description."""
        if self.sparse:
            if self.ignored is not None:
                yield "some labels ignored", marked(usual, self.ignored)
                yield "every label ignored", np.full_like(usual, self.ignored)
        elif self.kind in ("cross_entropy", "kl"):
            one_hot = usual == usual.max(self.axis, keepdims=True)
            yield "one-hot targets", one_hot.astype(np.float32)
            unnormalised = 3 * usual
            unnormalised[0] = 0
            yield "targets that do not sum to one", unnormalised
        elif self.kind == "binary":
            yield "soft and negative targets", marked(random.random(usual.shape, np.float32), -1)
        else:
            yield "targets far from the outputs", usual * np.float32(1000)


REGRESSION = Term("mse")


def made_up_targets(
    terms: list[Term | None], outputs: list[np.ndarray], random: np.random.Generator
) -> list[np.ndarray]:
    """An output that has no loss gets targets too, since a loop may pass them."""
    pairs = zip(terms, outputs, strict=True)
    return [(term or REGRESSION).targets(output, random) for term, output in pairs]


def marked(targets: np.ndarray, marker: float) -> np.ndarray:
    """A copy with the marker in every third place."""
    copied = targets.copy()
    copied.flat[::3] = marker
    return copied


@dataclass(frozen=True)
class Schedule:
    kind: str  # the source's class
    settings: dict[str, Any]


@dataclass
class Optimizer:
    """Its settings have Keras's names, and its slots PyTorch's."""

    kind: str  # SGD, Adam, RMSprop, Adagrad, Adadelta, Adamax or Nadam
    dialect: str  # whose update it is: keras, legacy (Keras before 2.11) or torch
    rate: float
    settings: dict[str, Any]
    schedule: Schedule | None = None
    weight_decay: float = 0.0
    coupled: bool = False  # the decay is added to the gradient
    undecayed: list[Weight] = field(default_factory=list)
    clipping: tuple[str, float] | None = None  # clipnorm, global_clipnorm or clipvalue
    step: int = 0
    momentum_product: float = 1.0  # Nadam's
    caveat: str = ""  # what its port cannot follow
    slots: dict[str, dict[Weight, np.ndarray]] = field(default_factory=dict)

    @property
    def has_state(self) -> bool:
        return bool(self.step or self.slots)


@dataclass
class Setup:
    terms: list[Term | None]  # for each output
    optimizer: Optimizer
    penalties: dict[Weight, tuple[float, float]] = field(default_factory=dict)  # L1 and L2
    constraints: dict[Weight, tuple[str, dict[str, Any]]] = field(default_factory=dict)


@dataclass
class Gradients:
    """What one batch gives. The keys are those of whoever asked."""

    loss: float
    gradients: dict[Any, np.ndarray]
    sparse: bool = False  # the optimizer gets some of them as rows, one for each id looked up


def rounded(number: Any) -> Any:
    """0.9 for 0.8999999761581421, which is how a float32 was saved.

    Settings come from files and go into code, so anything but numbers is an error.
    """
    if isinstance(number, list | tuple):
        return [rounded(item) for item in number]
    return number if isinstance(number, int | None) else float(f"{float(number):.7g}")


@dataclass(frozen=True)
class Parts:
    """What a model's file does not hold. Each is live, or FILE.py:name."""

    optimizer: Any = None  # or a function of the model
    loss: Any = None  # of the outputs and the targets
    scheduler: Any = None  # or a function of the optimizer
    clip: Any = None  # a function of the model, called between backward and step
    optimizer_state: Any = None
    steps_per_epoch: int = 1  # of the optimizer, for each of the scheduler
    class_weight: Any = None  # for a Keras model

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
