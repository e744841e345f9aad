"""Checking the loss of a written `training.py`, and its gradients, against the source's."""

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
from ports.checking.written_port import WrittenPort
from ports.conversion.training.confidence import confident_weights, on_usual_scale
from ports.conversion.training.sides import Sides
from ports.errors import MismatchError, ModelError
from ports.graph.targets import other_unit_axis
from ports.graph.training import Gradients, UnportableError, made_up_targets


class LossCheck:
    def __init__(self, sides: Sides, cases: list[Case]) -> None:
        self.sides, self.source, self.terms = sides, sides.source, sides.target_terms
        self.cases, self.random = cases, sides.random
        self.smallest = min(cases, key=lambda case: sum(x.size for x in case.arrays))
        self.sparse = False  # whether Keras's optimizer gets sparse gradients
        self.loss_error = self.gradient_error = 0.0

    def run(self) -> Arrays:
        """Gives the gradients of an ordinary batch."""
        real = self._usual_batches()
        self._unusual_targets()
        self._confident_predictions(real)
        setup = self.sides.setup
        if self.sides.from_keras and not setup.step:
            self._sample_weights()
        if self.sides.from_keras and (setup.penalties or not setup.step):
            self._penalties()
        result = self.sides.result
        result.loss_error, result.gradient_error = self.loss_error, self.gradient_error
        return real

    def study_source(self) -> None:
        """What the written file depends on, of a loss whose code is the user's."""
        if not any(term and term.target for term in self.terms) and not self.sides.setup.step:
            return
        case = max(self.cases, key=lambda case: len(case.arrays[0]))
        targets, weights = self._targets(case), self.source.weights()

        def values(targets: list[np.ndarray]) -> np.ndarray:
            found = self.source.gradients(case.arrays, targets)
            self.source.assign(weights)  # its running statistics have moved
            return np.array([found.loss, *found.logs.values()])

        def differs(targets: list[np.ndarray]) -> bool:
            return not np.allclose(values(targets), usual, tolerances.GRADIENTS, 0, equal_nan=True)

        with suppress(ModelError):
            usual = values(targets)
            if differs(targets):
                raise UnportableError("on one batch it gives other values in turn, as by `random`")
            for place, target in enumerate(targets):
                with suppress(ModelError):
                    others = [*targets[:place], other_unit_axis(target), *targets[place + 1 :]]
                    self.sides.setup.minds_unit_axis |= differs(others)

    def run_without_terms(self) -> None:
        """What is added to a loss that the user must supply."""
        if self.sides.teacher.drop_terms:
            self.sides.teacher.drop_terms()
            if self.sides.port.plan.graph.added_losses:
                self._usual_batches()
            self._penalties()

    def repeating_ids(self) -> Arrays:
        """The gradients of a batch in which ids repeat, and most are absent."""
        inputs, targets = map(steps.repeating, (self.smallest.arrays, self._targets(self.smallest)))
        answer = self._ask_gradients(inputs, targets)
        found = self.source.gradients(inputs, targets)
        answer.result()
        return found.gradients

    def _targets(self, case: Case) -> list[np.ndarray]:
        return made_up_targets(self.terms, self.sides.likes(case.arrays, case.outputs), self.random)

    def _ask_gradients(
        self, inputs: list[np.ndarray], targets: list[np.ndarray]
    ) -> Future[Gradients]:
        sides = self.sides
        batch = sides.as_ported(inputs), sides.as_ported_targets(targets)
        return sides.runner.ask(WrittenPort.gradients, *batch)

    def _usual_batches(self) -> Arrays:
        found, failure = None, "its loss or its gradients are not finite"
        for case in self.cases:
            what = f"inputs of {case.arrays[0].shape}"
            try:
                expected = self._batch(case.arrays, self._targets(case), what)
            except ModelError as error:
                failure = str(error)
                continue
            finite = (np.isfinite(array).all() for array in expected.gradients.values())
            if math.isfinite(expected.loss) and all(finite):
                found = expected.gradients
        if found is None:
            raise UnportableError(f"the source cannot take a step: {failure}")
        return found

    def _unusual_targets(self) -> None:
        inputs, usual = self.smallest.arrays, self._targets(self.smallest)
        for place, term in enumerate(self.terms):
            for what, target in term.unusual_targets(usual[place], self.random) if term else ():
                with suppress(ModelError):  # so the source never trains on such targets
                    self._batch(inputs, [*usual[:place], target, *usual[place + 1 :]], what)

    def _sample_weights(self) -> None:
        """For each sample, and for each position in one. Keras takes at least one of the two."""
        case = self.cases[-1]
        if any(term and term.class_weight for term in self.terms):  # Keras then takes neither
            return
        for axes in dict.fromkeys((1, max(case.outputs[0].ndim - 1, 1))):
            shape = case.outputs[0].shape[:axes]
            if axes == 1 and shape[0] in case.outputs[0].shape[1:-1]:
                continue  # Keras would spread them along that other axis
            self.sides.weigh(self.random.uniform(0.1, 3, shape).astype(np.float32))
            with suppress(ModelError):
                self._batch(case.arrays, self._targets(case), f"sample weights of {shape}")
            self.sides.weigh(None)

    def _confident_predictions(self, real: Arrays) -> None:
        """Only there do a loss on logits, one that clips and one that clamps its log part."""
        sides, case, random = self.sides, self.smallest, np.random.default_rng(1)
        targets = made_up_targets(self.terms, sides.likes(case.arrays, case.outputs), random)
        own = {weight: array for weight, array in sides.own.items() if weight in real}
        for weights in confident_weights(sides.port.plan.graph, sides.setup, own, random):
            usual = sides.port.as_ported({weight: real[weight] for weight in weights})
            judged = functools.partial(on_usual_scale, usual)
            sides.assign(weights)
            with suppress(ModelError):  # so the source stops before it is that confident
                self._batch(case.arrays, targets, "confident predictions", judged)
            sides.assign({})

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
        actual, as_ported = answer.result(), self.sides.port.as_ported
        self.sparse |= expected.sparse or actual.sparse
        rerun = steps.rerunning(self.source, inputs, targets)
        if math.isfinite(expected.loss):
            gap = steps.loss_gap(actual.loss, expected.loss, lambda nudge: rerun(nudge).loss)
            if not gap.ok:
                raise UnportableError(f"with {what} the losses differ by {gap.error:.1e}")
            self.loss_error = max(self.loss_error, gap.error)
        self._logs(actual.logs, expected.logs, rerun, what)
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
            self.gradient_error = max(self.gradient_error, gap.error)
        self.sides.not_compared += steps.too_noisy(gaps)
        return expected

    def _logs(
        self, actual: dict[str, float], expected: dict[str, float], rerun: steps.Rerun, what: str
    ) -> None:
        """Those of a model's own step."""

        def check(name: str) -> None:
            gap = steps.loss_gap(actual[name], expected[name], lambda n: rerun(n).logs[name])
            if not gap.ok:
                raise UnportableError(f"with {what} its {name} differs by {gap.error:.1e}")
            self.loss_error = max(self.loss_error, gap.error)

        for name in actual:
            if math.isfinite(expected.get(name, math.nan)):
                check(name)

    def _penalties(self) -> None:
        """At made-up weights, since the model's own may be zero, where no penalty shows."""
        sides = self.sides
        if not self.source.penalty().gradients:
            return
        sides.assign(steps.made_up(sides.own, steps.SMALL_WEIGHTS, self.random))
        answer = sides.runner.ask(WrittenPort.penalty)
        expected, actual = self.source.penalty(), answer.result()
        sides.assign({})
        errors = steps.own_scale_errors(actual.gradients, sides.port.as_ported(expected.gradients))
        errors["the weights"] = tolerances.relative_error(actual.loss, expected.loss)
        name, error = steps.worst(errors)
        if error > tolerances.GRADIENTS:
            raise UnportableError(f"Keras's penalty on {name} has no port")
