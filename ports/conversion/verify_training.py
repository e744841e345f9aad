"""Checking a written `training.py` against the source's own steps."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

import numpy as np

from ports import tolerances
from ports.checking import gradients, steps
from ports.checking.cases import Case
from ports.checking.steps import Arrays
from ports.checking.worker import Runner
from ports.checking.written_port import WrittenPort
from ports.conversion.confidence import confident_weights, on_usual_scale
from ports.errors import MismatchError, ModelError
from ports.frameworks.learner import Teacher
from ports.frameworks.writing import Port
from ports.graph.orders import without
from ports.graph.training import Gradients, UnportableError, made_up_targets
from ports.report.result import Training


class Check:
    """Each step raises `UnportableError` where the port does not follow the source."""

    def __init__(self, teacher: Teacher, port: Port, runner: Runner, from_keras: bool) -> None:
        self.teacher, self.source, self.port, self.runner = teacher, teacher.learner, port, runner
        self.from_keras, self.terms = from_keras, teacher.setup.terms
        self.random = np.random.default_rng(0)
        record = teacher.setup.optimizer
        self.result = Training(record.kind.value, record.step, 0.0, 0.0, 0.0)
        self.not_compared: list[str] = []
        self.sparse = False  # whether Keras's optimizer gets sparse gradients
        self.sparse_differs = False  # and whether the source then takes another step

    def run(self, cases: list[Case]) -> None:
        smallest = min(cases, key=lambda case: sum(x.size for x in case.arrays))
        real = self._usual_batches(cases)
        self._unusual_targets(smallest)
        own = {weight: array for weight, array in self.source.weights().items() if weight in real}
        self._confident_predictions(smallest, own, real)
        repeating = self._repeating_ids(smallest) if self.sparse else None
        has_penalty = bool(self.source.penalty().gradients)
        if self.teacher.constrains or has_penalty:
            self._at_made_up_weights(own, steps.SMALL_WEIGHTS)
            self._assign(own)
        after = self._updates(real, own)
        if repeating:
            self._sparse_update(repeating, after)
        if self.teacher.constrains:
            self._at_made_up_weights(own, steps.LARGE_WEIGHTS)

    def _ask_gradients(
        self, inputs: list[np.ndarray], targets: list[np.ndarray]
    ) -> Future[Gradients]:
        moved = []
        for term, target, order in zip(self.terms, targets, self.port.output_orders, strict=True):
            classes = [term.axis % len(order)] if term and term.sparse else []
            moved.append(target.transpose(without(order, classes)))
        return self.runner.ask(
            WrittenPort.gradients, [*map(np.transpose, inputs, self.port.input_orders)], moved
        )

    def _usual_batches(self, cases: list[Case]) -> Arrays:
        """Gives the gradients of one of them."""
        found, failure = None, "its loss or its gradients are not finite"
        for case in cases:
            targets = made_up_targets(self.terms, case.outputs, self.random)
            try:
                expected = self._batch(case.arrays, targets, f"inputs of {case.arrays[0].shape}")
            except ModelError as error:
                failure = str(error)
                continue
            finite = (np.isfinite(array).all() for array in expected.gradients.values())
            if math.isfinite(expected.loss) and all(finite):
                found = expected.gradients
        if found is None:
            raise UnportableError(f"the source cannot take a step: {failure}")
        return found

    def _unusual_targets(self, case: Case) -> None:
        usual = made_up_targets(self.terms, case.outputs, self.random)
        for place, term in enumerate(self.terms):
            for what, target in term.unusual_targets(usual[place], self.random) if term else ():
                with suppress(ModelError):  # so the source never trains on such targets
                    self._batch(case.arrays, [*usual[:place], target, *usual[place + 1 :]], what)

    def _confident_predictions(self, case: Case, own: Arrays, real: Arrays) -> None:
        """Only there do a loss on logits, one that clips and one that clamps its log part."""
        random = np.random.default_rng(1)
        targets = made_up_targets(self.terms, case.outputs, random)
        for weights in confident_weights(self.port.plan.graph, self.terms, own, random):
            usual = self.port.as_ported({weight: real[weight] for weight in weights})
            judged = functools.partial(on_usual_scale, usual)
            self._assign(weights, own)
            with suppress(ModelError):  # so the source stops before it is that confident
                self._batch(case.arrays, targets, "confident predictions", judged)
            self._assign({weight: own[weight] for weight in weights}, own)

    def _repeating_ids(self, case: Case) -> Arrays:
        """The gradients of a batch in which ids repeat, and most are absent."""
        inputs = steps.repeating(case.arrays)
        targets = steps.repeating(made_up_targets(self.terms, case.outputs, self.random))
        answer = self._ask_gradients(inputs, targets)
        found = self.source.gradients(inputs, targets)
        answer.result()
        return found.gradients

    def _batch(
        self,
        inputs: list[np.ndarray],
        targets: list[np.ndarray],
        what: str,
        judged: Callable[[Arrays], Arrays] = dict,
    ) -> Gradients:
        """Raises `ModelError` if the source rejects it. `judged` picks the gradients to compare."""
        answer = self._ask_gradients(inputs, targets)
        try:
            expected = self.source.gradients(inputs, targets)
        except ModelError:
            with suppress(MismatchError):
                answer.result()
            raise
        actual, as_ported = answer.result(), self.port.as_ported
        self.sparse |= expected.sparse or actual.sparse
        rerun = steps.rerunning(self.source, inputs, targets)
        if math.isfinite(expected.loss):
            gap = steps.loss_gap(actual.loss, expected.loss, lambda nudge: rerun(nudge).loss)
            if not gap.ok:
                raise UnportableError(f"with {what} the losses differ by {gap.error:.1e}")
            self.result.loss_error = max(self.result.loss_error, gap.error)
        gaps = gradients.judge(
            judged(actual.gradients),
            judged(as_ported(expected.gradients)),
            lambda nudge: judged(as_ported(rerun(nudge).gradients)),
        )
        for name, gap in gaps.items():
            if not gap.ok:
                raise UnportableError(
                    f"with {what} the gradients of {name} differ by {gap.error:.1e}"
                )
            self.result.gradient_error = max(self.result.gradient_error, gap.error)
        self.not_compared += steps.too_noisy(gaps)
        return expected

    def _assign(self, weights: Arrays, others: Arrays | None = None) -> None:
        """`others` stay as they are, where the port holds them in one tensor with these."""
        answer = self.runner.ask(WrittenPort.assign, self.port.as_ported((others or {}) | weights))
        self.source.assign(weights)
        answer.result()

    def _apply(self, given: Arrays, sparse: bool = False) -> tuple[Arrays, Arrays]:
        """The weights after a step on these gradients: the port's, and the source's."""
        ported = self.port.as_ported(given)
        if sparse:
            answer = self.runner.ask(WrittenPort.apply_sparse, ported)
            after = self.source.apply_sparse(given)
        else:
            answer = self.runner.ask(WrittenPort.apply, ported)
            after = self.source.apply(given)
        return answer.result(), {weight: after[weight] for weight in given}

    def _update_error(
        self, actual: Arrays, after: Arrays, before: Arrays, count: int
    ) -> tuple[str, float]:
        as_ported = self.port.as_ported
        return steps.worst(steps.update_errors(actual, as_ported(after), as_ported(before), count))

    def _updates(self, real: Arrays, before: Arrays) -> Arrays:
        """Gives the source's weights after them."""
        for count, size in enumerate(steps.GRADIENT_SIZES, start=1):
            actual, after = self._apply(steps.made_up(real, size, self.random) if size else real)
            name, error = self._update_error(actual, after, before, count)
            if error > tolerances.UPDATES:
                raise UnportableError(
                    f"from the same gradients, the updates of {name} differ by {error:.1e}"
                )
            self.result.update_error = max(self.result.update_error, error)
        return after

    def _sparse_update(self, real: Arrays, before: Arrays) -> None:
        self._assign(before)
        actual, after = self._apply(steps.made_up_sparse(real, self.random), sparse=True)
        name, error = self._update_error(actual, after, before, 1)
        if error <= tolerances.UPDATES:
            return
        if not self.from_keras:
            raise UnportableError(f"where ids repeat, the updates of {name} differ by {error:.1e}")
        self.sparse_differs = True

    def _at_made_up_weights(self, own: Arrays, size: float) -> None:
        """The model's own may be zero, where no penalty shows, or within every constraint."""
        weights = steps.made_up(own, size, self.random)
        self._assign(weights)
        if self.from_keras:
            self._penalties()
        actual, after = self._apply({weight: np.zeros_like(x) for weight, x in weights.items()})
        expected = self.port.as_ported(after)
        name, error = steps.worst(
            steps.own_scale_errors({k: actual[k] for k in expected}, expected)
        )
        if error > steps.CONSTRAINED_WEIGHTS:
            raise UnportableError(f"once constrained, the values of {name} differ by {error:.1e}")

    def _penalties(self) -> None:
        answer = self.runner.ask(WrittenPort.penalty)
        expected, actual = self.source.penalty(), answer.result()
        errors = steps.own_scale_errors(actual.gradients, self.port.as_ported(expected.gradients))
        errors["the weights"] = tolerances.relative_error(actual.loss, expected.loss)
        name, error = steps.worst(errors)
        if error > tolerances.GRADIENTS:
            raise UnportableError(f"Keras's penalty on {name} has no port")
