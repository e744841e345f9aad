"""Comparing what two live models or ONNX files give, which is what the verdict stands on."""

import itertools
from dataclasses import dataclass

import numpy as np

from ports import tolerances
from ports.checking.bounds import SMALLEST, largest
from ports.checking.cases import Case, Cases, Kind
from ports.checking.judge import Judge
from ports.comparison import heads
from ports.comparison.follower import Follower
from ports.comparison.labelled import Labelled
from ports.errors import ModelError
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


class Outputs:
    """Runs both models on every case, up to the first on which they differ."""

    def __init__(self, cases: Cases, follower: Follower, report: Report) -> None:
        self.cases, self.follower, self.judge = cases, follower, Judge(cases, report)
        self.forms: list[tuple[Form, Form]] = []
        self.finding: Finding | None = None
        self.about = ""  # the inputs that it was found on, unless they are ordinary
        self.arrays: list[np.ndarray] = []  # and the row of those where the two differ most

    def compare(self, data: Labelled | None, titles: tuple[str, str]) -> None:
        cases = self.cases
        for case in (cases[1], cases[0]):  # more rows tell better how the outputs are laid out
            self._check(case)
        if data:
            self._check_data(data, titles)
        for case in cases.rows_of(cases.examples, "of the example"):
            if not self.finding:
                self._check(case)
        for case in [] if self.finding else cases.revealing():
            if not self.finding:
                self._check(case)

    def lacking_heads(self) -> Finding | None:
        for ours, theirs in self.forms:
            if ours.head or theirs.head:
                message = heads.convention(theirs.head, ours.head)
                return Finding("inference", "logits", None, None, message, heads.FIX)
        return None

    def _check_data(self, data: Labelled, titles: tuple[str, str]) -> None:
        x, rank = data.x, self.cases.graph.inputs[0].rank
        scores: dict[str, list[np.ndarray]] = {title: [] for title in titles}
        for case in self.cases.rows_of([x[..., None] if x.ndim == rank - 1 else x], "of the data"):
            if not (outputs := self._check(case)):
                return
            for title, given in zip(titles, (case.outputs, outputs), strict=True):
                scores[title].append(given[0].reshape(len(case.arrays[0]), -1))
        self.judge.report.accuracy = data.accuracy(scores)

    def _check(self, case: Case) -> list[np.ndarray]:
        """Gives the follower's outputs, if it has any."""
        try:
            outputs = self.follower(case.arrays)
        except ModelError as error:
            if case.kind is Kind.REVEALING:
                for part in self.judge.without_rejected(case, f"one model raises: {error}"):
                    self._check(part)
            else:
                shapes = [list(shape) for shape in case.shapes]
                message = f"Only one of the two runs on inputs of {shapes}: {error}"
                self._found("shape", message, "Leave the same axes open.")
            return []
        self.judge.count(case)
        if len(outputs) != len(case.outputs):
            message = f"One model gives {len(case.outputs)} outputs, and the other {len(outputs)}."
            self._found("shape", message, "Return the same tensors.")
        elif not self.finding or case.kind is Kind.GIVEN:
            self._judge(case, outputs)
        return outputs

    def _judge(self, case: Case, outputs: list[np.ndarray]) -> None:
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
                    "unknown", message, "Check the steps that were not compared.", found.error
                )
                self.about = found.about
                self.arrays = [array[[found.row, found.row]] for array in case.arrays]

    def _found(self, cause: str, message: str, fix: str, error: float = np.inf) -> None:
        finite = error if np.isfinite(error) else None
        finding = Finding("inference", cause, None, None, message, fix, error=finite)
        self.finding = self.finding or finding

    def conclude(self, logits: bool, layers_agree: bool) -> None:
        """Enter what was found, unless the layers have explained it."""
        report = self.judge.report
        if not logits and all(finding.cause != "logits" for finding in report.findings):
            lacking = self.lacking_heads()
        else:
            lacking = None
        if all(f.scope == "training" or f.cause == "logits" for f in report.findings):
            report.findings += filter(None, (self.finding, lacking))
        self.judge.conclude(layers_agree or not report.agrees)
        report.not_compared += self.follower.unlike_names()
        for why in filter(None, (self.cases.graph.signature.unfollowed, self.follower.unfollowed)):
            report.not_compared.append(f"sizes that were not tried, since {why.rstrip('.')}")
        report.not_compared += self.follower.source.caveats(self.follower.fed(self.cases[1].arrays))
