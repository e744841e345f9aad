"""Whether outputs are the source's: each value on its own scale, or within the source's noise."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ports import tolerances
from ports.checking import bounds
from ports.checking.cases import Case, Cases, Kind
from ports.checking.revealing import Revealing
from ports.errors import MismatchError, ModelError, PortsError
from ports.frameworks.rounding import Rounding
from ports.report.result import Report

MAX_NOISY_RUNS = 8
HOPELESS = 30  # times the limit: more runs would not raise it that far for many values

Run = Callable[[list[np.ndarray]], list[np.ndarray]]
View = Callable[[np.ndarray], np.ndarray]  # from the source's output to what the other's should be


@dataclass(frozen=True)
class Difference:
    error: float  # as a share of its row's or channel's scale; infinite for a shape or a NaN
    about: str  # completes "on inputs ...", or is empty for ordinary ones
    row: int  # of the case, where the output has rows

    @property
    def words(self) -> str:
        """Completes "the output differs ..."."""
        size = "in shape, or by values that are not finite"
        if np.isfinite(self.error):
            size = f"by {self.error:.1e} of its scale"
        return f"{size}, on inputs {self.about}" if self.about else size


class Judge:
    """It enters in the report what was checked, and how closely it agreed."""

    def __init__(self, cases: Cases, report: Report) -> None:
        self.cases, self.report, self.revealing = cases, report, Revealing(cases)
        report.error, report.tolerance = None, tolerances.OUTPUTS
        report.checked_shapes, report.checked_rows = [], 0
        self._rejected: dict[str, list[str]] = {}
        self.is_chaotic = False  # rounding alone changes nearly all of an ordinary output

    def rounding(self, seed: int) -> Rounding:
        return Rounding(seed, self.cases.thresholds.markers | self.cases.thresholds.limits)

    def further_cases(self) -> Iterator[Case]:
        """Those after the two ordinary ones."""
        return itertools.chain(self.cases.example_rows(), self.revealing)

    def answers(
        self, cases: Iterable[Case], run: Run, rejection: type[Exception] = ModelError
    ) -> Iterator[tuple[Case, list[np.ndarray]]]:
        """Each case with the other model's outputs.

        That may raise on revealing inputs: it is no wrong result, so the report only lists them.
        """
        for case in cases:
            try:
                outputs = run(case.arrays)
            except rejection as error:
                if case.kind is not Kind.REVEALING:
                    raise
                if len(case.groups) > 1:
                    yield from self.answers(self.revealing.apart(case), run, rejection)
                elif self.cases.graph.signature.admits(case.shapes):
                    self._rejected.setdefault(str(error).rstrip("."), []).extend(case.groups)
            else:
                self.count(case)
                yield case, outputs

    def count(self, case: Case) -> None:
        self.report.checked_rows += len(case.arrays[0])
        if case.kind is Kind.ORDINARY:
            self.report.checked_shapes.append([list(shape) for shape in case.shapes])

    def difference(
        self,
        case: Case,
        place: int,
        actual: np.ndarray,
        view: View = np.asarray,
        floor: float = 0.0,
    ) -> Difference | None:
        """How the other model's output differs from the source's at `place`, by over `floor`."""
        expected = view(case.outputs[place])
        if actual.ndim != expected.ndim and actual.squeeze().shape == expected.squeeze().shape:
            actual = actual.reshape(expected.shape)  # `squeeze()` drops any axis of length one
        if actual.shape != expected.shape:
            return Difference(float("inf"), next(iter(case.groups), ""), 0)
        if not expected.size:
            return None
        actual, expected = np.atleast_1d(actual, expected)
        floors = np.asarray(floor)
        if case.kind is Kind.REVEALING:
            usual = np.atleast_1d(view(self.cases[1].outputs[place]))
            floors = np.maximum(floor, bounds.negligible(usual, expected.shape))
        has_rows = len(expected) == len(case.arrays[0])
        groups = case.groups if case.groups and has_rows else {", ".join(case.groups): slice(None)}
        for about, rows in groups.items():

            def part(outputs: list[np.ndarray], rows: slice = rows) -> np.ndarray:
                return np.atleast_1d(view(outputs[place]))[rows]

            if excess := self._excess(case, actual[rows], part, floors):
                row = (rows.start or 0) + excess[1] if has_rows else 0
                if case.kind is Kind.GIVEN and has_rows:
                    about = f"{about}, in row {case.first_row + row:,}"
                return Difference(excess[0], about, row)
        return None

    def _excess(
        self,
        case: Case,
        actual: np.ndarray,
        part: Callable[[list[np.ndarray]], np.ndarray],
        floors: np.ndarray,
    ) -> tuple[float, int] | None:
        """The error and the row of the worst value that is past its limit."""
        expected = part(case.outputs)
        gaps, scales = tolerances.gaps(actual, expected), bounds.own_scales(expected)
        if case.kind is Kind.REVEALING:  # past what the source can compute, nothing is right
            gaps[~np.isfinite(expected)] = 0
            gaps[np.isnan(expected).reshape(len(expected), -1).any(1)] = 0
            floors = np.maximum(floors, bounds.negligible(expected, expected.shape))
        limits = np.maximum(tolerances.OUTPUTS * scales, floors)
        if expected.dtype.kind in "biu":  # a class or an id is right or wrong
            limits = np.zeros_like(limits)
        for runs in range(1, MAX_NOISY_RUNS + 1):
            far = np.count_nonzero(gaps > HOPELESS * limits)
            if (gaps <= limits).all() or (runs > 2 and far > max(3, gaps.size / 20)):
                break
            noisy = [x for x in map(part, self._noisy(case, runs)) if x.shape == expected.shape]
            if noisy:
                limits = np.maximum(limits, bounds.for_noise(noisy, expected))
        past = gaps > limits
        if case.kind is not Kind.REVEALING or past.any():
            self._enter(gaps, limits, bounds.largest(expected), agrees=not past.any())
        if case.kind is Kind.ORDINARY and expected.dtype.kind == "f":
            self.is_chaotic |= bool(np.quantile(limits / scales, 0.1) > tolerances.CHAOTIC_OUTPUTS)
        if not past.any():
            return None
        errors = np.where(past, gaps / np.maximum(scales, _where_blank(scales, actual)), -1)
        return float(errors.max()), int(np.unravel_index(errors.argmax(), errors.shape)[0])

    def _noisy(self, case: Case, runs: int) -> list[list[np.ndarray]]:
        """The source's outputs, in this many runs that round otherwise."""
        try:
            while len(case.noisy_outputs) < runs and self.is_repeatable:
                rounding = self.rounding(len(case.noisy_outputs))
                case.noisy_outputs.append(self.cases.source.run(case.arrays, rounding=rounding))
        except ModelError:
            pass  # it checks for exact values, so it gets no allowance
        return case.noisy_outputs[:runs]

    @functools.cached_property
    def is_repeatable(self) -> bool:
        """What a model draws at random must not pass for its rounding."""
        first, again = self.cases[0].outputs, self.cases.source.run(self.cases[0].arrays)
        pairs = zip(again, first, strict=True)
        return all(
            a.shape == b.shape
            and tolerances.gaps(a, b).max() <= tolerances.LAST_DIGIT * bounds.largest(b)
            for a, b in pairs
        )

    def _enter(self, gaps: np.ndarray, limits: np.ndarray, scale: float, agrees: bool) -> None:
        error = float(gaps.max()) / max(scale, bounds.SMALLEST)
        if np.isfinite(error):
            self.report.error = max(self.report.error or 0, error)
        if agrees and tolerances.OUTPUTS < error < np.inf:
            needed = limits[gaps > tolerances.OUTPUTS * scale]
            limit = float(needed[np.isfinite(needed)].max(initial=0)) / max(scale, bounds.SMALLEST)
            self.report.tolerance = max(self.report.tolerance or 0, limit, error)

    def require(self, case: Case, outputs: dict[str, np.ndarray], views: list[View]) -> None:
        """Raise unless these outputs, by their titles, are the source's."""
        for place, (title, actual) in enumerate(outputs.items()):
            if found := self.difference(case, place, actual, views[place]):
                raise self.mismatch(f"The output {title} differs {found.words}.")

    def mismatch(self, message: str) -> MismatchError:
        lines = ["Verification failed, and nothing was written.", message]
        if self.cases.graph.has_open_axes:
            lines.append("If an open axis is in fact fixed, give that in --input-shape.")
        return MismatchError(*lines)

    def conclude(self, layers_agree: bool) -> None:
        """Enter what the verdict leaves out. Raises if that is everything."""
        cases, left_out = self.cases, self.report.not_compared
        if self.is_chaotic and not layers_agree:
            raise PortsError(
                "Rounding alone changes nearly every output of this model by over "
                f"{tolerances.CHAOTIC_OUTPUTS:.0%}, so nothing can be checked against it.",
                "Give it trained weights, and real inputs with --example.",
            )
        if self.report.tolerance != tolerances.OUTPUTS:
            left_out.append(
                f"differences under {self.report.tolerance:.0e} at some outputs: rounding alone "
                "moves the source nearly as far from itself"
            )
        if cases.graph.has_open_axes and cases[0].inner_shapes == cases[1].inner_shapes:
            left_out.append(
                "a second size of the open axes: the source accepts none that was tried"
            )
        if self.revealing.out_of_reach:
            left_out.append(
                f"sizes past {min(self.revealing.out_of_reach):,}, which would take too long"
            )
        if starved := cases.starved_layers():
            left_out.append(
                f"steps in {', '.join(starved)}: their mask selected nothing from any input that "
                "was tried (pass one that it selects from with --example)"
            )
        if (share := self.revealing.share_of_tokens) < 1:
            left_out.append(f"a vocabulary past its first {share:.0%}, which would take too long")
        left_out += (
            f"inputs {' or '.join(abouts)}, which only one of the two takes: {why}"
            for why, abouts in self._rejected.items()
        )
        left_out += cases.source.caveats(cases[1].arrays)


def _where_blank(scales: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Where the source gives only zeros, an error is a share of what the other gives."""
    return np.where(scales <= bounds.SMALLEST / tolerances.OUTPUTS, bounds.own_scales(actual), 0)
