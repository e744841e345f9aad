"""Comparing what two live models or ONNX files give, which is what the verdict stands on."""

import itertools
from dataclasses import dataclass

import numpy as np

from ports import tolerances
from ports.checking.bounds import SMALLEST, largest
from ports.checking.cases import Case, Cases
from ports.checking.judge import Judge
from ports.comparison.models import heads
from ports.comparison.models.follower import Follower
from ports.comparison.models.labelled import Labelled
from ports.errors import ModelError
from ports.report.causes import Cause, Scope
from ports.report.result import Finding, Report


@dataclass(frozen=True)
class Form:
    """What is done to one model's output, to make it like the other's."""

    channels_first: bool = False
    head: str | None = None  # that it lacks

    def __call__(self, array: np.ndarray) -> np.ndarray:
        array = np.moveaxis(array, 1, -1) if self.channels_first and array.ndim > 2 else array
        return heads.readings(array).get(self.head, array) if self.head else array


def closest(expected: np.ndarray, actual: np.ndarray) -> tuple[float, Form, Form]:
    """The error in the layout that fits best, with a head that one lacks if that makes them fit."""

    def error(ours: Form, theirs: Form) -> float:
        a, b = ours(expected), theirs(actual)
        if a.squeeze().shape != b.squeeze().shape or not a.size:
            return float("inf")
        return float(tolerances.gaps(b.reshape(a.shape), a).max()) / max(largest(a), SMALLEST)

    layouts = [(False, False)]
    if actual.ndim == expected.ndim > 2:
        layouts += [(False, True), (True, False)]
    plain = [(Form(a), Form(b)) for a, b in layouts]
    best = min(plain, key=lambda pair: error(*pair))
    if error(*best) > tolerances.UNSTEADY_OUTPUTS:
        for (a, b), head in itertools.product(layouts, heads.GIVES):
            for pair in ((Form(a), Form(b, head)), (Form(a, head), Form(b))):
                if error(*pair) <= tolerances.UNSTEADY_OUTPUTS:
                    return error(*pair), *pair
    return error(*best), *best


def is_unexplained(report: Report) -> bool:
    """Whether no finding so far would make the outputs differ. Both models are run in inference."""
    return all(
        f.scope == Scope.TRAINING or f.cause == Cause.LOGITS or f.worked_around
        for f in report.findings
    )


class Outputs:
    """Runs both models on every case, up to the first on which they differ."""

    def __init__(self, cases: Cases, follower: Follower, report: Report) -> None:
        self.cases, self.follower, self.judge = cases, follower, Judge(cases, report)
        self.forms: list[tuple[Form, Form]] = []
        self.finding: Finding | None = None
        self._shapes: list[list[int]] = []  # of the latest inputs
        self.about = ""  # the inputs that it was found on, unless they are ordinary
        self.arrays: list[np.ndarray] = []  # and the row of those where the two differ most

    def compare(self, data: Labelled | None, titles: tuple[str, str]) -> None:
        # The case of more rows comes first: it tells better how the outputs are laid out.
        ordinary = self.cases[1], self.cases[0]
        try:
            for case, outputs in self.judge.answers(ordinary, self._run):
                self._judge(case, outputs)
            if data:
                self._compare_on(data, titles)
            further = self.judge.answers(self.judge.further_cases(), self._run)
            while not self.finding and (answer := next(further, None)):
                self._judge(*answer)
        except ModelError as error:
            message = f"Only one of the two runs on inputs of {self._shapes}: {error}"
            self._found(Cause.SHAPE, message, "Leave the same axes open.")

    def _run(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        self._shapes = [list(array.shape) for array in arrays]
        return self.follower(arrays)

    def _lacking_heads(self) -> Finding | None:
        for ours, theirs in self.forms:
            if ours.head or theirs.head:
                message = heads.convention(theirs.head, ours.head)
                return Finding(Scope.INFERENCE, Cause.LOGITS, None, None, message, heads.FIX)
        return None

    def _compare_on(self, data: Labelled, titles: tuple[str, str]) -> None:
        x, rank = data.x, self.cases.graph.inputs[0].rank
        rows = self.cases.rows_of([x[..., None] if x.ndim == rank - 1 else x], "of the data")
        scores: dict[str, list[np.ndarray]] = {title: [] for title in titles}
        for case, outputs in self.judge.answers(rows, self._run):
            self._judge(case, outputs)
            for title, given in zip(titles, (case.outputs, outputs), strict=True):
                scores[title].append(given[0].reshape(len(case.arrays[0]), -1))
        self.judge.report.accuracy = data.accuracy(scores)

    def _judge(self, case: Case, outputs: list[np.ndarray]) -> None:
        if len(outputs) != len(case.outputs):
            message = f"One model gives {len(case.outputs)} outputs, and the other {len(outputs)}."
            self._found(Cause.SHAPE, message, "Return the same tensors.")
        if self.finding:
            return
        if not self.forms:
            self.forms = [closest(*pair)[1:] for pair in zip(case.outputs, outputs, strict=True)]
        naming = self.cases.source.output_naming
        for place, (ours, theirs) in enumerate(self.forms):
            # A head in NumPy has more exact tails than the frameworks' own.
            floor = tolerances.LAST_DIGIT if ours.head or theirs.head else 0.0
            found = self.judge.difference(case, place, theirs(outputs[place]), ours, floor)
            if found and not self.finding:
                name = naming.names[place] if naming.keyed else place
                message = f"Output {name} differs {found.words}."
                self._found(
                    Cause.UNKNOWN, message, "Check the steps that were not compared.", found.error
                )
                self.about = found.about
                self.arrays = [array[[found.row, found.row]] for array in case.arrays]

    def _found(self, cause: Cause, message: str, fix: str, error: float = np.inf) -> None:
        finite = error if np.isfinite(error) else None
        finding = Finding(Scope.INFERENCE, cause, None, None, message, fix, error=finite)
        self.finding = self.finding or finding

    def conclude(self, logits: bool, layers_agree: bool) -> None:
        """Enter what was found, unless the layers have explained it."""
        report = self.judge.report
        if is_unexplained(report):
            is_settled = logits or any(finding.cause == Cause.LOGITS for finding in report.findings)
            lacking = None if is_settled else self._lacking_heads()
            report.findings += filter(None, (self.finding, lacking))
        self.judge.conclude(layers_agree or not report.agrees)
        report.not_compared += self.follower.unlike_names()
        for why in filter(None, (self.cases.graph.signature.unfollowed, self.follower.unfollowed)):
            report.not_compared.append(f"sizes that were not tried, since {why.rstrip('.')}")
        report.not_compared += self.follower.source.caveats(self.follower.fed(self.cases[1].arrays))
