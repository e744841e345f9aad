"""Checking the optimizer of a written `training.py`: from the same gradients, the same weights."""

import numpy as np

from ports import tolerances
from ports.checking import steps
from ports.checking.steps import Arrays
from ports.checking.written_port import WrittenPort
from ports.conversion.training.sides import Sides
from ports.graph.optimizers import Optimizer
from ports.graph.training import UnportableError
from ports.report.causes import Cause, Scope
from ports.report.result import Finding

SPARSE_GRADIENTS = (
    "Keras's optimizer gets an embedding's gradient as one row for each id in the batch. Where ids "
    "repeat or are absent, it takes another step than PyTorch's, which gets their sum.",
    "Expect the embedding to train otherwise. Under plain SGD the two agree.",
)
UPDATES_AROUND = 2  # that are taken before and after a moving average overwrites the weights
LARGEST = max(filter(None, steps.GRADIENT_SIZES))


class UpdateCheck:
    def __init__(self, sides: Sides) -> None:
        self.sides, self.source, self.random = sides, sides.source, sides.random
        self.error, self.calls = 0.0, 0

    def run(self, real: Arrays | None, repeating: Arrays | None) -> None:
        """The gradients of an ordinary batch and of one whose ids repeat, where there are any."""
        sides, constrains = self.sides, self.sides.teacher.constrains
        real = real or steps.made_up(sides.own, 1.0, self.random)
        own = {weight: array for weight, array in sides.own.items() if weight in real}
        if constrains:
            self._at_made_up_weights(own, steps.SMALL_WEIGHTS)
            sides.assign({})
        after = self._updates(real, own)
        if repeating:
            self._sparse_update(repeating, after)
        elif sides.port.separates_lookups:
            sides.not_compared.append("the update of an embedding where ids repeat")
        if constrains:
            self._at_made_up_weights(own, steps.LARGE_WEIGHTS)
        sides.result.update_error = self.error

    def _apply(self, given: Arrays, sparse: bool = False) -> tuple[Arrays, Arrays]:
        """The weights after a step on these gradients: the port's, and the source's."""
        runner, ported = self.sides.runner, self.sides.port.as_ported(given)
        self.calls += 1
        if sparse:
            answer = runner.ask(WrittenPort.apply_sparse, ported)
            after = self.source.apply_sparse(given)
        else:
            answer = runner.ask(WrittenPort.apply, ported)
            after = self.source.apply(given)
        return answer.result(), {weight: after[weight] for weight in given}

    def _update_error(
        self, actual: Arrays, after: Arrays, before: Arrays, count: int
    ) -> tuple[str, float]:
        as_ported = self.sides.port.as_ported
        return steps.worst(steps.update_errors(actual, as_ported(after), as_ported(before), count))

    def _updates(self, real: Arrays, before: Arrays) -> Arrays:
        """Gives the source's weights after them."""
        records = self.sides.setup.optimizers.values()
        averages = any(record.averaging for record in records)
        for place, size in enumerate(steps.GRADIENT_SIZES):
            for turn in range(max(record.accumulation for record in records)):
                given = steps.made_up(real, size, self.random) if size else real
                scaled = {weight: x / np.float32(turn + 1) for weight, x in given.items()}
                after = self._expect(*self._apply(scaled), before)
            if averages and place == 0:  # before larger steps outweigh the saved averages
                self._use_averages(before)
        for place, record in enumerate(records):
            if record.averaging and record.averaging.overwrite_every:
                self._until_overwritten(place, record, real, before)
        return self._use_averages(before) if averages else after

    def _expect(
        self, actual: Arrays, after: Arrays, before: Arrays, what: str = "updates"
    ) -> Arrays:
        name, error = self._update_error(actual, after, before, self.calls)
        if error > tolerances.UPDATES:
            raise UnportableError(
                f"from the same gradients, the {what} of {name} differ by {error:.1e}"
            )
        self.error = max(self.error, error)
        return after

    def _use_averages(self, before: Arrays) -> Arrays:
        answer = self.sides.runner.ask(WrittenPort.use_averages)
        for record in self.sides.setup.optimizers.values():
            if record.averaging and record.running:
                record.running.use_averages()
        weights = self.source.weights()
        return self._expect(answer.result(), {w: weights[w] for w in before}, before, "averages")

    def _until_overwritten(
        self, place: int, record: Optimizer, real: Arrays, before: Arrays
    ) -> None:
        """Both sides skip to just before the averages next take the weights' place, and go past."""
        assert record.running
        updates = (-(record.calls + self.calls) % record.period) // record.accumulation
        skipped = max(updates - UPDATES_AROUND, 0)
        calls = skipped * record.accumulation
        self.sides.runner.ask(WrittenPort.skip_ahead, place, skipped, calls).result()
        record.running.skip_ahead(calls)
        for _ in range((updates - skipped + UPDATES_AROUND) * record.accumulation):
            self._expect(*self._apply(steps.made_up(real, LARGEST, self.random)), before)

    def _sparse_update(self, real: Arrays, before: Arrays) -> None:
        self.sides.assign(before)
        actual, after = self._apply(steps.made_up_sparse(real, self.random), sparse=True)
        name, error = self._update_error(actual, after, before, 1)
        if error <= tolerances.UPDATES:
            return
        if not self.sides.from_keras:
            raise UnportableError(f"where ids repeat, the updates of {name} differ by {error:.1e}")
        finding = Finding(Scope.TRAINING, Cause.SPARSE_GRADIENTS, None, None, *SPARSE_GRADIENTS)
        self.sides.findings.append(finding)

    def _at_made_up_weights(self, own: Arrays, size: float) -> None:
        """The model's own may be within every constraint."""
        weights = steps.made_up(own, size, self.random)
        self.sides.assign(weights)
        actual, after = self._apply({weight: np.zeros_like(x) for weight, x in weights.items()})
        expected = self.sides.port.as_ported(after)
        name, error = steps.worst(
            steps.own_scale_errors({k: actual[k] for k in expected}, expected)
        )
        if error > steps.CONSTRAINED_WEIGHTS:
            raise UnportableError(f"once constrained, the values of {name} differ by {error:.1e}")
