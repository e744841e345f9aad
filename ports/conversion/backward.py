"""Checking the written port in training, against the source's own forward and backward pass."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ports import tolerances
from ports.checking import effects, gradients
from ports.checking.cases import Case, Cases
from ports.checking.gradients import Gap
from ports.checking.worker import Runner
from ports.checking.written_port import WrittenPort
from ports.conversion import allowances, blame, trials
from ports.conversion.allowances import Tensors
from ports.conversion.trials import Trial
from ports.frameworks.rehearsal import Pass
from ports.frameworks.source import Source
from ports.frameworks.writing import Port
from ports.graph import mapping
from ports.graph.core import Note, Weight
from ports.graph.mapping import Location
from ports.report.causes import Cause

# Notes that explain why the outputs in training differ, and why the statistics do.
OTHER_OUTPUTS = (Cause.TRAINING_BRANCH, Cause.MASKED_STATISTICS, Cause.FROZEN_STATISTICS)
OTHER_STATISTICS = (*OTHER_OUTPUTS, Cause.MOMENTUM)
FIXES = {
    Cause.TRAINING_BRANCH: effects.BY_HAND,
    Cause.CUSTOM_GRADIENT: "Give the port that gradient by hand, or change the model.",
    Cause.KINK: "None is needed, unless you train from these weights on such rows.",
}
ON_A_KINK = "These weights put values exactly on a kink, where the frameworks take other slopes."


@dataclass
class Outcome:
    not_compared: list[str] = field(default_factory=list)
    output_error: float | None = None
    gradient_error: float | None = None


Gaps = dict[Any, Gap]  # with the keys of `Tensors`


class Settled(Exception):
    """A difference or an obstacle was entered, which further trials would only meet again."""


class Checker:
    """The port starts on its passes when this is made. `sides` take each side of its branches."""

    def __init__(
        self, source: Source, port: Port, cases: Cases, runner: Runner, sides: list[Case]
    ) -> None:
        self.source, self.port, self.graph, self.runner = source, port, port.plan.graph, runner
        batches = trials.batches_for(port, cases)
        self.ordinary = trials.ordinary(batches)
        self.ordinary += (trial for case in sides for trial in trials.ordinary([case]))
        self.at_zero = trials.with_a_row_of_zeros(port, batches[0])
        self.framework, self.rehearsal = source.framework, effects.rehearsal_of(source)
        self.may_not_end = cases.may_not_end
        self.asked = [(trial, self._ask(trial)) for trial in (*self.ordinary, *self.at_zero)]
        self.outcome = Outcome()
        self.layers = {  # the last layer to use each weight
            part: node.origin.name
            for node in self.graph.all_nodes()
            for part in node.op.parts()
            if isinstance(part, Weight)
        }
        self.source_locations = {weight: weight.locations for weight in self.layers}

    def check(self) -> Outcome:
        """Enters in the graph's notes what the port does otherwise in training."""
        found = effects.find(self.source, self.rehearsal, self.graph, self.ordinary[0].arrays)
        self.graph.notes += found.notes
        self.outcome.not_compared += found.not_compared
        passes = [(self._source_pass(trial), answer.result()) for trial, answer in self.asked]
        self.note_attached_state(passes[0][0])
        with suppress(Settled):
            for trial, (expected, actual) in zip(self.ordinary, passes, strict=False):
                self.judge_forward(trial, expected, actual)
                self.judge_backward(trial, expected, actual)
            if self.at_zero:
                self.judge_finiteness(*passes[-1])
            if found.overrides_gradients:
                self.judge_far_from_zero(trials.stretched(self.ordinary[0]))
                self.note_idle_weights(passes[0][0])
            if self.at_zero:
                self.judge_kinks(self.at_zero[0], *passes[-1])
        self.outcome.not_compared = list(dict.fromkeys(self.outcome.not_compared))
        return self.outcome

    def _ask(self, trial: Trial) -> Future[Pass]:
        if self.may_not_end and (expected := self._source_pass(trial)).failure:
            answer = Future[Pass]()
            answer.set_result(expected)
            return answer
        return self.runner.ask(WrittenPort.backward, *trial.as_ported(self.port))

    def both_passes(self, trial: Trial) -> tuple[Pass, Pass]:
        """The source's, and the port's."""
        answer = self._ask(trial)
        return self._source_pass(trial), answer.result()

    def judge_forward(self, trial: Trial, expected: Pass, actual: Pass) -> None:
        if not expected.outputs:
            self._skip("training mode", f"{self.framework.label} cannot run it: {expected.failure}")
            raise Settled
        if not actual.outputs and actual.lacks_kernel:
            self._skip("training mode", f"TensorFlow cannot run it on a CPU: {actual.failure}")
            raise Settled
        gaps = self._forward_gaps(trial, expected, actual)
        outputs = [gap for key, gap in gaps.items() if not isinstance(key, Weight)]
        error = max(gap.error for gap in outputs)
        # What a noted layer draws at random would pass for the noise of rounding.
        is_as_noted = self._noted(*OTHER_OUTPUTS) and error > tolerances.UNSTEADY_OUTPUTS
        if is_as_noted or not all(gap.ok for gap in outputs):
            self._note_outputs(trial, error)
            self._skip("gradients", "the outputs differ in training")
            raise Settled
        self.outcome.output_error = self._worst(
            "outputs in training", outputs, self.outcome.output_error
        )
        for weight, layer in self.layers.items():
            if (
                weight in gaps
                and not gaps[weight].ok
                and layer not in self._noted(*OTHER_STATISTICS)
            ):
                message = "In training the port updates its statistics or its state otherwise."
                self._note(Cause.TRAINING_BRANCH, layer, message, gaps[weight].error)

    def judge_backward(self, trial: Trial, expected: Pass, actual: Pass) -> None:
        if expected.failure:
            self._skip("gradients", f"{self.framework.label} gives none here: {expected.failure}")
            raise Settled
        if actual.lacks_kernel:
            self._skip("gradients", f"TensorFlow gives none on a CPU: {actual.failure}")
            raise Settled
        if actual.failure:
            message = f"The port's backward pass fails: {actual.failure.rstrip('.')}."
            self._note(Cause.CUSTOM_GRADIENT, self.rehearsal.root, message)
            raise Settled
        gaps = self._gradient_gaps(trial, expected, actual)
        wrong = {key: gap for key, gap in gaps.items() if not gap.ok}
        if wrong:
            off_kinks = self._gradient_gaps(trial, expected, actual, keeps_zeros=False)
            if all(gap.ok for gap in off_kinks.values()):
                self._note_gradients(trial, wrong, ON_A_KINK)
        if wrong and self._is_only_saturation(trial, wrong, expected, actual):
            self._skip("the finer differences in some gradients", "they show only at these weights")
            return
        self._note_gradients(trial, wrong)
        self.outcome.gradient_error = self._worst(
            "gradients", [*gaps.values()], self.outcome.gradient_error
        )

    def judge_finiteness(self, expected: Pass, actual: Pass) -> None:
        theirs, ours = self._source_gradients(expected), self._port_gradients(actual)
        if not theirs or not all(
            np.isfinite(x).all() for x in (*expected.outputs, *theirs.values())
        ):
            return
        if broken := [key for key, array in ours.items() if not np.isfinite(array).all()]:
            message = "For a row of zeros its gradient is finite, and the port's is not."
            self._note(Cause.CUSTOM_GRADIENT, blame.last_layers(self.graph, broken)[0], message)
            raise Settled

    def judge_kinks(self, trial: Trial, expected: Pass, actual: Pass) -> None:
        """A row of zeros stays zero under new biases, and at zero many functions have a kink."""
        theirs, ours = self._source_gradients(expected), self._port_gradients(actual)
        if not theirs or actual.failure or not all(np.isfinite(x).all() for x in theirs.values()):
            return
        plain = [key for key in gradients.plainly_different(ours, theirs) if key in self.layers]
        gaps = self._gradient_gaps(trial, expected, actual) if plain else {}
        if wrong := [key for key in plain if not gaps[key].ok]:
            message = f"For a row of zeros its gradient differs from the port's. {ON_A_KINK}"
            error = max(gaps[key].error for key in wrong)
            self._note(Cause.KINK, blame.last_layers(self.graph, wrong)[0], message, error)

    def judge_far_from_zero(self, trial: Trial) -> None:
        """Only for plain differences: what is left of a saturated gradient is all rounding."""
        expected, actual = self.both_passes(trial)
        theirs, ours = self._source_gradients(expected), self._port_gradients(actual)
        finite = all(np.isfinite(x).all() for x in (*theirs.values(), *ours.values()))
        if not theirs or actual.failure or not finite:
            return
        plain = gradients.plainly_different(ours, theirs)
        if plain and all(gap.ok for gap in self._forward_gaps(trial, expected, actual).values()):
            gaps = self._gradient_gaps(trial, expected, actual)
            self._note_gradients(trial, {key: gaps[key] for key in plain if not gaps[key].ok})

    def note_attached_state(self, expected: Pass) -> None:
        for state in self.graph.states:
            if state.location in expected.attached:
                message = (
                    f"Its {state.tensor.name} is not detached, so gradients go back into earlier "
                    "calls. In the port they stop at the state."
                )
                fix = "Detach it in the source, or train on whole sequences."
                layer = state.layer or self.rehearsal.root
                self.graph.notes.append(Note(Cause.CUSTOM_GRADIENT, layer, message, fix))

    def note_idle_weights(self, expected: Pass) -> None:
        """A layer that starts at zero, say, hides any fault in the gradients of those before it."""
        found = self._source_gradients(expected)
        if idle := [layer for w, layer in self.layers.items() if w in found and not found[w].any()]:
            self._skip(f"the gradients of {idle[-1]}", "none reaches it with these weights")

    def _is_only_saturation(self, trial: Trial, wrong: Gaps, expected: Pass, actual: Pass) -> bool:
        """Near 1 each framework's tanh is off by a last digit, which is all of its slope there."""
        theirs, ours = self._source_gradients(expected), self._port_gradients(actual)
        if not wrong.keys().isdisjoint(gradients.plainly_different(ours, theirs)):
            return False
        smaller = trials.shrunk(trial)
        expected, actual = self.both_passes(smaller)
        if expected.failure or actual.failure:
            return False
        gaps, theirs = (
            self._gradient_gaps(smaller, expected, actual),
            self._source_gradients(expected),
        )
        return all(
            gaps[key].ok and np.abs(theirs[key]).max() > gradients.UNDERFLOW for key in wrong
        )

    def _forward_gaps(self, trial: Trial, expected: Pass, actual: Pass) -> Gaps:
        if len(expected.outputs) != len(actual.outputs):
            return {0: Gap(math.inf, 0.0)}
        ours = self._by_weight(actual.statistics, self.port.locations)
        ours |= enumerate(map(_as_in_source, actual.outputs, self.port.output_orders))

        def results(found: Pass) -> Tensors:
            statistics = self._by_weight(found.statistics, self.source_locations)
            shared = {weight: statistics[weight] for weight in statistics if weight in ours}
            return dict(enumerate(found.outputs)) | shared

        theirs = results(expected)
        allowances.running_variance(self.graph, len(trial.arrays[0]), ours, theirs)
        return self._gaps(ours, theirs, dataclasses.replace(trial, cotangents=[]), results)

    def _gradient_gaps(
        self, trial: Trial, expected: Pass, actual: Pass, keeps_zeros: bool = True
    ) -> Gaps:
        theirs, ours = self._source_gradients(expected), self._port_gradients(actual)
        allowances.padding_rows(self.graph, ours, theirs)
        allowances.tied_maxima(trial.arrays, ours, theirs)
        return self._gaps(ours, theirs, trial, self._source_gradients, keeps_zeros)

    def _gaps(
        self,
        ours: Tensors,
        theirs: Tensors,
        trial: Trial,
        results: Callable[[Pass], Tensors],
        keeps_zeros: bool = False,
    ) -> Gaps:
        def rerun(nudge: gradients.Nudge) -> Tensors:
            return theirs | results(self._source_pass(trial, nudge))

        return gradients.judge(ours, theirs, rerun, keeps_zeros)

    def _source_pass(self, trial: Trial, *nudges: gradients.Nudge) -> Pass:
        return self.rehearsal.backward(trial.arrays, trial.cotangents, trial.adjustments + nudges)

    def _by_weight(
        self, tensors: Tensors, locations: Mapping[Weight, tuple[Location, ...]]
    ) -> Tensors:
        places = {weight: locations[weight] for weight in self.layers}
        return {
            w: mapping.gather_one(at, tensors) for w, at in places.items() if at[0].name in tensors
        }

    def _source_gradients(self, found: Pass) -> Tensors:
        return self._by_weight(found.gradients, self.source_locations) | found.input_gradients

    def _port_gradients(self, found: Pass) -> Tensors:
        orders = self.port.input_orders
        inputs = {i: _as_in_source(x, orders[i]) for i, x in found.input_gradients.items()}
        weights = self._by_weight(found.gradients, self.port.locations)
        frozen = [weight for weight in self.layers if weight.trainable and weight not in weights]
        return {weight: np.zeros_like(weight.array) for weight in frozen} | weights | inputs

    def _steps(self, trial: Trial, training: bool) -> blame.Sides:
        answer = self.runner.ask(WrittenPort.steps, trial.as_ported(self.port)[0], training)
        return self.rehearsal.steps(trial.arrays, training), answer.result()

    def _note_outputs(self, trial: Trial, error: float) -> None:
        """Unless a note explains it: one of a layer that runs no later than they first differ."""
        noted, root = self._noted(*OTHER_OUTPUTS), self.rehearsal.root
        if root in noted:
            return
        layer, later = blame.first_to_differ(self._steps(trial, False), self._steps(trial, True))
        if noted <= later:
            message = "In training it gives other values than the port does."
            self._note(Cause.TRAINING_BRANCH, layer or root, message, error)

    def _note_gradients(self, trial: Trial, wrong: Gaps, why: str = "") -> None:
        if not wrong:
            return
        names = [f"{self.layers[w]}'s {w.name}" for w in reversed(self.layers) if w in wrong]
        names += ["an input" for key in wrong if key not in self.layers]
        more = f" and {len(names) - 1} more" if names[1:] else ""
        message = (
            f"The source's gradient differs from the port's, for {names[0]}{more}. {why}".strip()
        )
        if not self._noted(Cause.CUSTOM_GRADIENT):
            steps = self.rehearsal.steps(trial.arrays, True)
            for layer in blame.for_gradients(self.graph, [*wrong], steps):
                self._note(
                    Cause.CUSTOM_GRADIENT, layer, message, max(g.error for g in wrong.values())
                )
        raise Settled

    def _noted(self, *causes: Cause) -> set[str]:
        return {note.layer for note in self.graph.notes if note.cause in causes}

    def _note(self, cause: Cause, layer: str, message: str, error: float = math.inf) -> None:
        size = error if error < 1e3 else None  # past that, the source's is as good as zero
        self.graph.notes.append(Note(cause, layer, message, FIXES[cause], size))

    def _skip(self, what: str, why: str) -> None:
        self.outcome.not_compared.append(f"{what}, since {why.rstrip('.')}")

    def _worst(self, what: str, gaps: list[Gap], so_far: float | None) -> float | None:
        """The largest error. Where noise made the limits too wide to mean much, that is said."""
        limit = max((gap.limit for gap in gaps if gap.error > tolerances.GRADIENTS), default=0.0)
        if limit > tolerances.UNSTEADY_GRADIENTS:
            self._skip(f"the finer differences in some {what}", "the source amplifies rounding")
        return max([so_far or 0.0, *(gap.error for gap in gaps)]) if gaps else so_far


def _as_in_source(array: np.ndarray, order: tuple[int, ...]) -> np.ndarray:
    return array.transpose(np.argsort(order)) if array.ndim == len(order) else array
