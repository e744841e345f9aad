"""Comparing two training setups: their steps, their learning rates and their settings."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ports import tolerances
from ports.checking.steps import GRADIENT_SIZES
from ports.comparison.models.twins import Reading, Twins
from ports.comparison.training import batches as training_batches
from ports.comparison.training import causes as training_causes
from ports.comparison.training import later_updates, schedules
from ports.comparison.training.batches import Batch
from ports.comparison.training.causes import Records
from ports.comparison.training.linked_weights import LinkedWeights
from ports.comparison.training.steps import Steps
from ports.errors import ModelError, PortsError
from ports.framework import Framework
from ports.frameworks.keras import optimizer as keras_optimizer
from ports.frameworks.keras import setup as keras_setup
from ports.frameworks.torch import losses
from ports.frameworks.torch import setup as torch_setup
from ports.graph.training import Parts, Term, UnportableError, class_weights
from ports.report.causes import Cause, Scope, Stage
from ports.report.result import Finding, Report

ADDED_LOSSES = (Cause.EXTRA_LOSS, Cause.ACTIVITY_REGULARIZER)
LATER = 1_000_000  # steps


def compare_steps(
    twins: Twins, reading: Reading, parts: Parts, batches: Any, report: Report
) -> None:
    report.findings = [finding for finding in report.findings if not finding.worked_around]
    compiled, opened = twins.opened[Framework.KERAS].compiled, twins.opened[Framework.TORCH]
    if not compiled:
        raise PortsError("To compare training, the Keras model must be compiled.")
    weights = class_weights(parts.class_weight, twins.graph.outputs[0].shape[-1] or 0)
    try:
        keras = keras_setup.Training(
            twins.keras, twins.graph, compiled, weights, twins.cases[1].arrays
        )
        with torch_setup.training(opened.model, twins.torch.call, parts, opened.trust) as torch:
            # Each keeps its own state only where both have come equally far.
            if keras.step != torch.step or (torch.has_momentum and not keras.step):
                keras.reset()
                torch.reset()
                report.not_compared.append(
                    "the optimizers' saved states: they have taken unlike numbers of steps, so "
                    "both started afresh"
                )
            Comparison(twins, reading, keras, torch, report).run(batches)
    except (UnportableError, ModelError) as error:
        raise PortsError(f"The setups cannot take a step: {str(error).rstrip('.')}.") from None


class Comparison:
    def __init__(
        self,
        twins: Twins,
        reading: Reading,
        keras: keras_setup.Training,
        torch: torch_setup.Training,
        report: Report,
    ) -> None:
        self.twins, self.reading, self.report = twins, reading, report
        self.keras, self.torch, self.links = keras, torch, LinkedWeights(reading)
        self.records = Records(twins.graph, reading, any(keras.masked()), torch.hooked)
        self.added_losses = [note for note in twins.graph.notes if note.cause in ADDED_LOSSES]

    def run(self, given: Any) -> None:
        self._describe()
        batches = self._batches(given)
        rates = schedules.compare(self.keras, self.torch, self.links.doubled())
        with self.keras.running(eagerly=True) as learner:
            learner.replays = True
            steps = Steps(self.twins, self.links, learner, self.torch)
            steps.prepare(batches[0])
            markers = self._watch_loss(*steps.torch_batch(batches[0]))
            self._probe_updates(steps, batches[0], rates)
            # Made-up batches hold padding already.
            padding = set() if given is None else self.twins.cases.thresholds.markers
            self._probe_gradients(steps, batches[0], padding, markers)
            self._probe_classes(steps, batches[0])
            self._probe_unknown_losses(steps, batches[0])
            self._take_steps(steps, batches)
        self._enter_findings(steps, rates)
        self._enter_limits(steps, rates)

    def _describe(self) -> None:
        """A setup that has no record is still run, but no causes can be named."""
        try:
            self.records.keras_terms = self.keras.terms()
            self.records.keras = self.keras.describe()
        except UnportableError as error:
            self.report.not_compared.append(f"Keras's settings, since {error}")
        weights = list(dict.fromkeys(weight.root for weight in self.reading.graph.weights()))
        try:
            self.records.torch = self.torch.describe(weights, lenient=True)
        except UnportableError as error:
            self.report.not_compared.append(f"PyTorch's optimizer settings, since {error}")

    def _batches(self, given: Any) -> list[Batch]:
        if given is not None:
            return training_batches.given(given, *self.keras.keys())
        cases = self.twins.cases.for_training()
        try:
            terms = (
                self.keras.terms()
                if self.keras.compiled.loss
                else self._torch_terms(cases[0].arrays)
            )
        except UnportableError as error:
            raise PortsError(f"Targets cannot be made up, since {error}. Pass `batches`.") from None
        return training_batches.generated(cases, terms)

    def _torch_terms(self, inputs: list[np.ndarray]) -> list[Term | None]:
        """They say what targets there are, where a step of Keras's own holds its loss."""
        structure = self.twins.torch.outputs(self.twins.follower.fed(inputs))
        terms = losses.first_terms(self.torch.loss, structure, losses.Watcher.terms)
        in_order = (terms[place] for place in self.twins.output_places)
        return [term and replace(term, axis=-1) for term in in_order]

    def _watch_loss(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> set[float]:
        """Enter the terms of PyTorch's loss, and give the targets that it may skip."""
        try:
            watcher = losses.Watcher(self.torch.loss, self.twins.torch.outputs(inputs), targets)
        except ModelError:  # it may need what the model keeps in training
            return set()
        self.records.is_stock_loss = not watcher.extras
        with suppress(UnportableError):
            terms = watcher.terms()
            if len(terms) == len(self.twins.output_places):
                self.records.torch_terms = [terms[place] for place in self.twins.output_places]
        return set() if self.records.is_stock_loss else {*watcher.markers, -1, 0, math.nan}

    def _probe_updates(self, steps: Steps, batch: Batch, rates: schedules.Outcome) -> None:
        real, warm_up = steps.compare_gradients(batch)[0].gradients, rates.warm_up
        # With a loss from the model itself, more than penalties may bypass PyTorch's outputs.
        if not (self.added_losses or steps.keras.own_methods):
            steps.compare_penalties(batch)
        steps.not_compared += later_updates.across_changes(steps, self.keras, real, rates.stretches)
        steps.not_compared += later_updates.in_a_long_run(steps, self.keras, real, rates.alike_for)
        # During a warm-up, rounding hides most of an update.
        with (
            steps.restoring(),
            keras_optimizer.moved_on(self.keras.source, self.keras.optimizer, warm_up),
        ):
            self.torch.move_on(warm_up)
            steps.compare_at_made_up_weights()
            for size in GRADIENT_SIZES if warm_up else ():
                steps.compare_update(real, size)
            if steps.keras.rows:
                with suppress(ModelError):  # the models take no batch of this size
                    steps.compare_sparse_update(batch.with_rows([0, 0, 1], "repeated ids"))

    def _probe_gradients(
        self, steps: Steps, batch: Batch, padding: set[float], markers: set[float]
    ) -> None:
        for variant in (
            training_batches.resized(batch),
            *training_batches.padded(batch, padding),
            *training_batches.with_unusual_targets(batch, self.records.keras_terms, markers),
        ):
            with suppress(ModelError), steps.restoring():  # one of them never trains on such
                steps.compare_gradients(variant)
        if steps.keras.own_methods:
            with steps.restoring():
                steps.keras.skip_ahead(LATER)
                steps.compare_gradients(replace(batch, about=f"{LATER:,} steps taken"))

    def _probe_classes(self, steps: Steps, batch: Batch) -> None:
        """A loss may weigh one class otherwise, and a few batches hold only some."""
        records = self.records
        if records.treat_classes_alike() and not steps.keras.own_methods:
            return
        for place, output in enumerate(self.twins.graph.outputs[: len(batch.targets)]):
            term = records.keras_terms[place] if records.keras_terms else None
            classes = training_batches.class_count(batch.targets[place], output, term)
            if not classes:
                continue
            covered = 0
            with suppress(ModelError), steps.restoring():  # one of them takes no such batch
                for end, variant in training_batches.with_each_class(batch, place, classes, term):
                    steps.compare_gradients(variant)
                    covered = end
            if covered < classes:
                steps.not_compared.append(
                    f"the loss on those of the classes {covered:,} to {classes - 1:,} that the "
                    "batches do not hold"
                )

    def _probe_unknown_losses(self, steps: Steps, batch: Batch) -> None:
        """Nothing says which targets such a loss is for, so only the batches decide the verdict."""
        if self.records.keras_terms and self.records.is_stock_loss:
            return
        line = "a loss that is hand-written or has no port, on targets unlike those in the batches"
        variants = () if self.records.keras_terms else training_batches.with_unlike_targets(batch)
        if parting := [variant.about for variant in variants if not steps.agree_on(variant)]:
            kinds = " and on ".join(dict.fromkeys(parting))
            line += f": the two differ on {kinds} targets, so pass such batches if they can occur"
        steps.not_compared.append(line)

    def _take_steps(self, steps: Steps, batches: list[Batch]) -> None:
        self.report.losses = {Framework.KERAS: [], Framework.TORCH: []}
        for batch, size in zip(batches, itertools.cycle(GRADIENT_SIZES)):
            try:
                expected, actual = steps.compare_gradients(batch)
            except ModelError:
                if batch.about:  # it is made up
                    continue
                raise
            if math.isfinite(expected.loss + actual.loss):
                self.report.losses[Framework.KERAS].append(expected.loss)
                self.report.losses[Framework.TORCH].append(actual.loss)
            steps.compare_update(expected.gradients, size)

    def _enter_findings(self, steps: Steps, rates: schedules.Outcome) -> None:
        records, findings = self.records, self.report.findings
        records.apart, records.own_methods = steps.apart, steps.keras.own_methods
        records.rates_agree = not rates.finding
        found = [*self._unmeasured(steps), *training_causes.explain(steps.differences, records)]
        # What other findings explain needs no more.
        if {finding.cause for finding in (*findings, *found)} - {
            Cause.INITIAL_SCALE,
            Cause.UNKNOWN,
        }:
            found = [finding for finding in found if finding.cause != Cause.UNKNOWN]
        findings += found
        said = {finding.cause for finding in findings}
        findings += (f for f in training_causes.unseen(records) if f.cause not in said)
        if rates.finding and not said & {Cause.LEARNING_RATE, Cause.SCHEDULE}:
            findings.append(rates.finding)
        if steps.alone and all(finding.cause == Cause.INITIAL_SCALE for finding in findings):
            message = f"{steps.alone[0]} learns, and was paired with no weight of the other model."
            fix = "Give both models that weight, or freeze it."
            findings.append(
                Finding(
                    Scope.TRAINING, Cause.FROZEN, None, None, message, fix, stage=Stage.GRADIENTS
                )
            )

    def _enter_limits(self, steps: Steps, rates: schedules.Outcome) -> None:
        lines = self.report.not_compared
        lines += [*steps.not_compared, *rates.not_compared]
        if names := " and ".join(steps.keras.own_methods):
            lines.append(f"what Keras's own {names} may do in other steps")
        if self.keras.averages and self.torch.may_average:
            lines.append("the average of the weights that Keras's `fit` ends with (use_ema)")
        if steps.excess > tolerances.OUTPUTS:
            lines.append(
                "BatchNorm's running variance, which PyTorch's unbiased rule makes up to "
                f"{steps.excess:.1e} larger in a step"
            )

    def _unmeasured(self, steps: Steps) -> Iterator[Finding]:
        """What Keras does, and PyTorch cannot, however little it shows in a step."""
        for cause, clause in self.keras.surprises():
            fix = "Mend that in the Keras model, and compile it again."
            yield Finding(
                Scope.TRAINING, cause, None, None, f"Keras's {clause}.", fix, stage=Stage.START
            )
        if self.keras.averages and not self.torch.may_average:
            message = (
                "Keras's optimizer has use_ema, so `fit` replaces the weights by their moving "
                "average. PyTorch's keeps none."
            )
            fix = "Update an AveragedModel in the optimizer's register_step_post_hook."
            yield Finding(
                Scope.TRAINING, Cause.OPTIMIZER, None, None, message, fix, stage=Stage.UPDATE
            )
        if steps.keras.steps_other_optimizer:
            message = "Keras's train_step uses another optimizer than the one that was compiled."
            fix = "Compare each part that has an optimizer as a model of its own."
            yield Finding(
                Scope.TRAINING, Cause.OWN_STEP, None, None, message, fix, stage=Stage.UPDATE
            )
        if self.records.is_stock_loss and "train_step" not in steps.keras.own_methods:
            for note in self.added_losses[-1:]:
                message = "It adds a term to Keras's loss, and PyTorch's loss has none."
                fix = "Add that term to PyTorch's loss."
                yield Finding(
                    Scope.TRAINING, note.cause, note.layer, None, message, fix, stage=Stage.LOSS
                )
