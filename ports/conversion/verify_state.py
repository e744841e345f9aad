"""Checking a port that keeps state: over several calls in a row, and after a reset.

All other checks are of one call, from the state that the source has now. Here the source is given
a history of calls before each case, and the state that it is left with counts as further outputs.
"""

import itertools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import numpy as np

from ports.checking.cases import Case, Cases
from ports.checking.effects import rehearsal_of
from ports.checking.judge import Judge, View
from ports.checking.worker import PortRaisedError, Runner
from ports.checking.written_port import WrittenPort
from ports.conversion.verify import output_views
from ports.frameworks.rehearsal import Arrays, Reset, Turn
from ports.frameworks.rounding import Rounding
from ports.frameworks.source import OnLayer, Source
from ports.frameworks.thresholds import Thresholds
from ports.frameworks.writing import Port, PortVariant
from ports.graph.core import State
from ports.report.result import Report

EARLIER_CALLS = 3

RunPort = Callable[[list[Turn]], Arrays]  # gives the last outputs, and then the state


class AfterHistory:
    """A source whose every run comes after the same turns."""

    def __init__(self, source: Source, states: list[State]) -> None:
        self.source, self.rehearsal = source, rehearsal_of(source)
        self.framework, self.name, self.inputs = source.framework, source.name, source.inputs
        self.input_naming, self.output_naming = source.input_naming, source.output_naming
        self.state = [state.location for state in states]
        self.history: list[Turn] = []

    def run(
        self, arrays: Arrays, on_layer: OnLayer | None = None, rounding: Rounding | None = None
    ) -> Arrays:
        outputs, held = self.rehearsal.in_turn([*self.history, arrays], rounding)
        return [*outputs, *(held[name] for name in self.state)]

    def watching(self, found: Thresholds) -> AbstractContextManager[object]:
        return self.source.watching(found)

    def caveats(self, arrays: Arrays) -> list[str]:
        return []


class Checker:
    def __init__(self, cases: Cases, run_port: RunPort, report: Report) -> None:
        self.plan, self.given, self.states = cases.plan, cases.given, cases.graph.states
        self.run_port, self.report = run_port, report
        self.source = AfterHistory(cases.source, self.states)
        random = np.random.default_rng(3)
        shapes = (cases[call % 2].shapes for call in range(EARLIER_CALLS))
        self.calls: list[Turn] = [cases.like_ordinary(each, random) for each in shapes]

    def check_calls(self, reveals: bool) -> None:
        """With `reveals`, the second call is also on the user's rows and on revealing inputs."""
        for count in range(EARLIER_CALLS + 1):
            self._check(self.calls[:count], f"in call {count + 1}", reveals and count == 1)

    def check_reset(self) -> None:
        """What the source's own reset leaves out is set by us, and the report says so."""
        own = tuple(state.location for state in self.states if state.has_own_reset)
        rest = {state.location: state.start for state in self.states if not state.has_own_reset}
        turns = [Reset({}, own), Reset(rest, ())]
        self._check([*self.calls, *turns], "after a reset", reveals=False)

    def _check(self, history: list[Turn], when: str, reveals: bool) -> None:
        self.source.history = history
        cases = Cases(self.source, self.plan, self.given)
        judge = Judge(cases, Report(ok=True))
        titles = [f"The output {place}" for place in range(len(self.plan.outputs))]
        titles += (f"The state {state.title}" for state in self.states)
        views: list[View] = [*output_views(self.plan), *[np.asarray] * len(self.states)]

        def run(arrays: Arrays) -> Arrays:
            return self.run_port([*map(self._as_ported, [*history, arrays])])

        chosen: Iterable[Case] = [cases[0], cases[1]]
        if reveals:
            chosen = itertools.chain(chosen, judge.further_cases())
        for case, results in judge.answers(chosen, run, PortRaisedError):
            for place, (title, actual) in enumerate(zip(titles, results, strict=True)):
                if found := judge.difference(case, place, actual, views[place]):
                    raise judge.mismatch(f"{title} differs {when}, {found.words}.")
        judge.conclude(layers_agree=False)
        self.report.error = max(self.report.error or 0, judge.report.error or 0)
        self.report.tolerance = max(self.report.tolerance or 0, judge.report.tolerance or 0)
        news = (line for line in judge.report.not_compared if line not in self.report.not_compared)
        self.report.not_compared += news

    def _as_ported(self, turn: Turn) -> Turn:
        if isinstance(turn, Reset):
            return Reset({}, None)
        return [x.transpose(end.order) for x, end in zip(turn, self.plan.inputs, strict=True)]


def verify(port: Port, cases: Cases, runner: Runner, report: Report) -> None:
    """Raises `MismatchError`, or enters the state in the report."""
    states = cases.graph.states
    if not cases.source.state:  # else what the port left out as a mere record is checked too
        return
    names = [port.locations[state.tensor][0].name for state in states]

    def run_port(turns: list[Turn]) -> Arrays:
        return runner.ask(WrittenPort.in_turn, names, turns).result()

    checker = Checker(cases, run_port, report)
    checker.check_calls(reveals=True)
    if states:
        checker.check_reset()
    report.state = [state.title for state in states]
    unset: dict[str, list[str]] = {}
    for state in states:
        if not state.has_own_reset:
            unset.setdefault(_described(state), []).append(state.title)
    for start, titles in unset.items():
        report.not_compared.append(
            f"a reset of {', '.join(titles)}, since no `reset_state()` of the source gives fixed "
            f"values there: the port's gives {start}"
        )


def verify_variant(built: PortVariant, cases: Cases, runner: Runner) -> None:
    """The same, for what `build` gives at other hyper-parameters."""

    def run_port(turns: list[Turn]) -> Arrays:
        arguments = built.arguments, built.weights, built.state, turns
        return runner.ask(WrittenPort.new_in_turn, *arguments).result()

    if cases.graph.states:
        checker = Checker(cases, run_port, Report(ok=True))
        checker.check_calls(reveals=False)
        checker.check_reset()


def _described(state: State) -> str:
    if not state.start.any():
        return "zeros"
    return "the present values" if state.start is state.tensor.array else "the initial values"
