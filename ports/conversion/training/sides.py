"""The source and its port, side by side for the checks of a `training.py`."""

from dataclasses import dataclass, field

import numpy as np

from ports.checking.steps import Arrays
from ports.checking.worker import Runner
from ports.checking.written_port import WrittenPort
from ports.frameworks.learner import Teacher, Weighing
from ports.frameworks.writing import Port
from ports.graph.core import Weight
from ports.graph.step import End
from ports.graph.training import LossKind, Term
from ports.report.result import Finding, Training


@dataclass
class Sides:
    """A check raises `UnportableError` where the port does not follow the source."""

    teacher: Teacher
    port: Port
    runner: Runner
    from_keras: bool
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    # What the checks have found.
    result: Training = field(default_factory=Training)
    findings: list[Finding] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.source, self.setup = self.teacher.learner, self.teacher.setup
        weights = self.source.weights().items()
        # The values that the trained weights began with.
        self.own: Arrays[Weight] = {weight: array for weight, array in weights if weight.trainable}

    def assign(self, weights: Arrays[Weight]) -> None:
        """The others get their own values, where the port holds them in one tensor with these."""
        answer = self.runner.ask(WrittenPort.assign, self.port.as_ported(self.own | weights))
        self.source.assign(self.own | weights)
        answer.result()

    def weigh(self, sample_weight: np.ndarray | None) -> None:
        """For the batches that follow, from Keras."""
        assert isinstance(self.source, Weighing)
        self.source.weigh(sample_weight)
        self.runner.ask(WrittenPort.weigh, sample_weight).result()

    def as_ported(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return [*map(np.transpose, inputs, self.port.input_orders)]

    @property
    def target_terms(self) -> list[Term | None]:
        """For each of a batch's targets, what makes it up."""
        if (targets := self.setup.own_targets) is None:
            return self.setup.terms
        return [Term(LossKind.TRACED, target=target.form) for target in targets]

    def likes(self, inputs: list[End], outputs: list[End]) -> list[End]:
        """For each of a batch's targets, the end of the model that it is formed after."""
        targets = self.setup.own_targets
        return outputs if targets is None else [each.like(inputs, outputs) for each in targets]

    def as_ported_targets(self, targets: list[np.ndarray]) -> list[np.ndarray]:
        likes = self.likes(self.port.input_orders, self.port.output_orders)
        orders = zip(self.target_terms, likes, strict=True)
        return [
            target.transpose(term.target_order(order) if term else order)
            for target, (term, order) in zip(targets, orders, strict=True)
        ]
