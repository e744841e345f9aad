"""Comparing what two live models or ONNX files give, which is what the verdict stands on."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ports import tolerances
from ports.checking.bounds import SMALLEST, largest
from ports.checking.cases import Case, Cases, Kind
from ports.checking.judge import Judge
from ports.comparison.models import heads
from ports.comparison.models.follower import Follower
from ports.comparison.models.labelled import Labelled
from ports.comparison.models.padding import Padding
from ports.comparison.models.sides import Sides
from ports.errors import ModelError, PortsError
from ports.report.causes import Cause, Scope
from ports.report.result import Finding, Report, finite_or_none


@dataclass(frozen=True)
class OutputAdapter:
    """What is done to one model's output, to make it like the other's."""

    is_channels_first: bool = False  # so its channels are moved last
    missing_head: str | None = None  # which is applied

    def __call__(self, array: np.ndarray) -> np.ndarray:
        if self.is_channels_first and array.ndim > 2:
            array = np.moveaxis(array, 1, -1)
        return heads.apply(self.missing_head, array) if self.missing_head else array


class OutputAdapters(NamedTuple):
    """For one output of the two models."""

    leader: OutputAdapter
    follower: OutputAdapter

    @property
    def adds_head(self) -> bool:
        return bool(self.leader.missing_head or self.follower.missing_head)

    def error(self, expected: np.ndarray, actual: np.ndarray) -> float:
        expected, actual = self.leader(expected), self.follower(actual)
        if expected.squeeze().shape != actual.squeeze().shape or not expected.size:
            return np.inf
        if expected.ndim == actual.ndim and expected.shape != actual.shape:
            return np.inf  # one channel, in the other layout
        gaps = tolerances.gaps(actual.reshape(expected.shape), expected)
        return float(gaps.max()) / max(largest(expected), SMALLEST)


def best_adapters(expected: np.ndarray, actual: np.ndarray) -> OutputAdapters:
    """Those for the layout that fits best, with a head for one side if only that makes them fit."""
    unchanged, moved = OutputAdapter(), OutputAdapter(is_channels_first=True)
    layouts = [OutputAdapters(unchanged, unchanged)]
    if actual.ndim == expected.ndim > 2:
        layouts += [OutputAdapters(unchanged, moved), OutputAdapters(moved, unchanged)]
    best = min(layouts, key=lambda adapters: adapters.error(expected, actual))
    if best.error(expected, actual) > tolerances.UNSTEADY_OUTPUTS:
        for adapters in _with_heads(layouts):
            if adapters.error(expected, actual) <= tolerances.UNSTEADY_OUTPUTS:
                return adapters
    return best


def _with_heads(layouts: list[OutputAdapters]) -> list[OutputAdapters]:
    found = []
    for leader, follower in layouts:
        for head in heads.HEADS:
            found.append(OutputAdapters(leader, replace(follower, missing_head=head)))
            found.append(OutputAdapters(replace(leader, missing_head=head), follower))
    return found


def explains_outputs(finding: Finding) -> bool:
    """Whether it would make the outputs differ, as they are compared: in inference, heads aside."""
    if finding.worked_around or finding.cause is Cause.LOGITS:
        return False
    return finding.scope is Scope.INFERENCE


@dataclass(frozen=True)
class Counterexample:
    """Inputs on which the outputs differ."""

    arrays: list[np.ndarray]  # the row where they differ most, twice, to make a batch
    about: str  # completes "on inputs ...", or is empty for ordinary ones


class OutputComparison:
    """Runs both models on every case, up to the first on which they differ."""

    def __init__(
        self, cases: Cases, follower: Follower, report: Report, padding: Padding | None = None
    ) -> None:
        self.cases = cases
        self.padding = padding
        self._error_at_padding = 0.0
        self.follower = follower
        self.report = report
        self.judge = Judge(cases, report)
        self.adapters: list[OutputAdapters] = []  # for each output, chosen on the first case
        self.finding: Finding | None = None
        self.counterexample: Counterexample | None = None
        self._latest_shapes: list[list[int]] = []

    def run(self, data: Labelled | None, titles: tuple[str, str]) -> None:
        """`titles` name the leader and the follower beside their accuracies on `data`."""
        # The case of more rows comes first: it tells better how the outputs are laid out.
        ordinary = self.cases[1], self.cases[0]
        try:
            for case, outputs in self.judge.answers(ordinary, self._call_follower):
                self._compare(case, outputs)
            if self.finding:
                self._refuse_two_random_models()
            if data:
                self._compare_on(data, titles)
            further = self.judge.answers(self._further_cases(), self._call_follower)
            while not self.finding and (answer := next(further, None)):
                self._compare(*answer)
        except ModelError as error:
            message = f"Only one of the two runs on inputs of {self._latest_shapes}: {error}"
            self._note(Cause.SHAPE, message, "Leave the same axes open.")

    def _further_cases(self) -> Iterator[Case]:
        if self.padding:
            arrays = self.padding.scattered(self.cases[1].arrays)
            with suppress(ModelError):
                outputs = self.cases.source.run(arrays)
                yield Case(arrays, outputs, Kind.REVEALING, {"padded anywhere": slice(None)})
        yield from self.judge.further_cases()

    def _refuse_two_random_models(self) -> None:
        """Their outputs differ even if they are the same model."""
        if self.judge.is_repeatable:
            return
        first, again = (self._call_follower(self.cases[0].arrays) for _ in range(2))
        if not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(first, again, strict=True)):
            raise PortsError(
                "Both models draw random numbers in inference, so they cannot be compared.",
                "Compare the parts before and after the draw, or make the noise an input.",
            )

    def conclude(self, *, accept_logits: bool, layers_agree: bool) -> None:
        """Add what was found to the report, unless its findings explain that already."""
        report, follower = self.report, self.follower
        if not any(map(explains_outputs, report.findings)):
            if self.finding:
                report.findings.append(self.finding)
            knows_heads = any(finding.cause is Cause.LOGITS for finding in report.findings)
            if not (accept_logits or knows_heads):
                self._report_missing_head()
        self.judge.conclude(layers_agree or not report.agrees)

        if self.padding and report.agrees and self._error_at_padding > (report.tolerance or 0):
            report.not_compared.append(
                f"the outputs at padded positions, where {self.padding.mask.name} is 0. There, and "
                f"only there, the two differ by up to {self._error_at_padding:.1e} of the scale"
            )
        report.not_compared += follower.unlike_output_names()
        for why in (self.cases.graph.signature.unfollowed, follower.unfollowed):
            if why:
                report.not_compared.append(f"sizes that were not tried, since {why.rstrip('.')}")
        report.not_compared += follower.source.caveats(follower.adapt_inputs(self.cases[1].arrays))

    def _call_follower(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        self._latest_shapes = [list(array.shape) for array in arrays]
        return self.follower(arrays)

    def _report_missing_head(self) -> None:
        for adapters in self.adapters:
            if adapters.adds_head:
                # Each has the head that the other is missing.
                own_heads = Sides(adapters.follower.missing_head, adapters.leader.missing_head)
                message = heads.describe(own_heads)
                finding = Finding(Scope.INFERENCE, Cause.LOGITS, None, None, message, heads.FIX)
                self.report.findings.append(finding)
                return

    def _compare_on(self, data: Labelled, titles: tuple[str, str]) -> None:
        x = data.x
        if x.ndim == self.cases.graph.inputs[0].rank - 1:  # grey images without a channel axis
            x = x[..., None]
        batches = self.cases.rows_of([x], "of the data")
        scores: dict[str, list[np.ndarray]] = {title: [] for title in titles}
        for case, outputs in self.judge.answers(batches, self._call_follower):
            self._compare(case, outputs)
            for title, given in zip(titles, (case.outputs, outputs), strict=True):
                scores[title].append(given[0].reshape(len(case.arrays[0]), -1))
        self.report.accuracy = data.accuracy(scores)

    def _compare(self, case: Case, outputs: list[np.ndarray]) -> None:
        if len(outputs) != len(case.outputs):
            message = f"One model gives {len(case.outputs)} outputs, and the other {len(outputs)}."
            self._note(Cause.SHAPE, message, "Return the same tensors.")
        if self.finding:
            return
        outputs = [self._but_for_padding(case, *each) for each in enumerate(outputs)]
        if not self.adapters:
            self.adapters = list(map(best_adapters, case.outputs, outputs))
        naming = self.cases.source.output_naming
        for index, adapters in enumerate(self.adapters):
            # A head in NumPy has more exact tails than the frameworks' own.
            floor = tolerances.LAST_DIGIT if adapters.adds_head else 0.0
            actual = adapters.follower(outputs[index])
            difference = self.judge.difference(case, index, actual, adapters.leader, floor)
            if difference and not self.finding:
                name = naming.names[index] if naming.keyed else index
                message = f"Output {name} differs {difference.words}."
                fix = "Check the steps that were not compared."
                self._note(Cause.UNKNOWN, message, fix, difference.error)
                rows = [array[[difference.row, difference.row]] for array in case.arrays]
                self.counterexample = Counterexample(rows, difference.about)

    def _but_for_padding(self, case: Case, index: int, actual: np.ndarray) -> np.ndarray:
        """The output with the leader's values at padded positions. Notes how far those differ."""
        values = self.cases.graph.outputs
        if self.padding is None or len(values) != len(case.outputs):
            return actual
        hidden = self.padding.hidden(values[index], case.outputs[index], actual, case.arrays)
        self._error_at_padding = max(
            self._error_at_padding, tolerances.relative_error(actual, hidden)
        )
        return hidden

    def _note(self, cause: Cause, message: str, fix: str, error: float | None = None) -> None:
        """Only the first difference is kept."""
        if self.finding is None:
            error = finite_or_none(error)
            self.finding = Finding(Scope.INFERENCE, cause, None, None, message, fix, error=error)
