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
from ports.comparison.models.both import BothModels
from ports.comparison.models.matching import Matching
from ports.comparison.options import Options
from ports.comparison.training import batches, causes, probes
from ports.comparison.training.batches import Batch
from ports.comparison.training.causes import Facts
from ports.comparison.training.explanation import Explanation
from ports.comparison.training.paired_weights import PairedWeights
from ports.comparison.training.schedules import RateComparison, compare_rates
from ports.comparison.training.steps import Steps
from ports.errors import ModelError, PortsError
from ports.framework import Framework
from ports.frameworks.keras.training import setup as keras_setup
from ports.frameworks.torch.training import losses
from ports.frameworks.torch.training import setup as torch_setup
from ports.graph.training import Term, UnportableError, class_weights
from ports.report.causes import Cause, Stage
from ports.report.result import Finding, Report

USUAL_MARKERS = (-1, 0, math.nan)  # of targets that a hand-written loss leaves out


def compare_setups(
    models: BothModels, matching: Matching, options: Options, report: Report
) -> None:
    """Add to the report how the two train. Both must hold Keras's weights."""
    # A model that is about to train may well be in training mode.
    report.findings = [finding for finding in report.findings if not finding.worked_around]
    compiled, opened = models.opened.keras.compiled, models.opened.torch
    if not compiled:
        raise PortsError("To compare training, the Keras model must be compiled.")
    graph, parts = models.keras_graph, options.parts
    class_weight = class_weights(parts.class_weight, graph.outputs[0].shape[-1] or 0)
    try:
        arrays = models.sample.arrays
        keras = keras_setup.Training(models.keras, graph, compiled, class_weight, arrays)
        with torch_setup.training(opened.model, models.torch.call, parts, opened.trust) as torch:
            # Each keeps its own state only where both have come equally far.
            if keras.step != torch.step or (torch.has_momentum and not keras.step):
                keras.reset()
                torch.reset()
                report.not_compared.append(
                    "the optimizers' saved states: they have taken unlike numbers of steps, so "
                    "both started afresh"
                )
            SetupComparison(models, matching, keras, torch, report).run(options.batches)
    except (UnportableError, ModelError) as error:
        raise PortsError(f"The setups cannot take a step: {str(error).rstrip('.')}.") from None


class SetupComparison:
    def __init__(
        self,
        models: BothModels,
        matching: Matching,
        keras: keras_setup.Training,
        torch: torch_setup.Training,
        report: Report,
    ) -> None:
        self.models = models
        self.keras = keras
        self.torch = torch
        self.report = report
        self.weights = PairedWeights(matching)
        self.facts = Facts(
            matching, keras_masks_loss=any(keras.masked()), torch_has_hooks=torch.hooked
        )

    def run(self, user_batches: Any) -> None:
        self._read_settings()
        if user_batches is None:
            all_batches = self._make_up_batches()
        else:
            all_batches = batches.from_user(user_batches, *self.keras.keys())
        first, facts = all_batches[0], self.facts
        rates = compare_rates(self.keras, self.torch, self.weights.doubled_biases())
        facts.rates_agree = rates.finding is None

        with self.keras.running(eagerly=True) as learner:
            learner.replays = True
            steps = Steps(learner, self.torch, self.models.follower, self.weights)
            steps.prepare(first)
            facts.penalties_apart = steps.penalties_apart
            self._read_torch_loss(*steps.torch_batch(first))

            probes.probe_updates(steps, first, facts, self.keras, rates)
            # Made-up batches hold padding already.
            padding = set() if user_batches is None else self.models.cases.thresholds.markers
            probes.probe_gradients(steps, first, facts, padding)
            probes.probe_classes(steps, first, facts)
            probes.probe_unknown_losses(steps, first, facts)
            self._take_steps(steps, all_batches)
        facts.keras_own_methods = learner.own_methods
        self._report_findings(steps, rates)
        self._report_limits(steps, rates)

    def _read_settings(self) -> None:
        """A setup whose settings cannot be read is still run, but no causes can be named."""
        try:
            self.facts.keras_terms = self.keras.terms()
            self.facts.keras_setup = self.keras.describe()
        except UnportableError as error:
            self.report.not_compared.append(f"Keras's settings, since {error}")
        torch_graph = self.facts.matching.graphs.torch
        weights = list(dict.fromkeys(weight.root for weight in torch_graph.weights()))
        try:
            self.facts.torch_optimizer = self.torch.describe(weights, lenient=True)
        except UnportableError as error:
            self.report.not_compared.append(f"PyTorch's optimizer settings, since {error}")

    def _make_up_batches(self) -> list[Batch]:
        cases = self.models.cases.for_training()
        try:
            if self.keras.compiled.loss:
                terms = self.keras.terms()
            else:  # a step of the model's own holds its loss
                terms = self._terms_from_torch(cases[0].arrays)
        except UnportableError as error:
            raise PortsError(f"Targets cannot be made up, since {error}. Pass `batches`.") from None
        return batches.made_up(cases, terms)

    def _terms_from_torch(self, inputs: list[np.ndarray]) -> list[Term | None]:
        """PyTorch's losses, in the order and the layout of Keras's outputs."""
        follower = self.models.follower
        outputs = self.models.torch.outputs(follower.adapt_inputs(inputs))
        terms = losses.first_terms(self.torch.loss, outputs, losses.Watcher.terms)
        in_order = (terms[index] for index in follower.output_indices)
        return [replace(term, axis=-1) if term else None for term in in_order]

    def _read_torch_loss(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> None:
        """Learn what PyTorch's loss is made of, by watching one call of it."""
        try:
            watcher = losses.Watcher(self.torch.loss, self.models.torch.outputs(inputs), targets)
        except ModelError:  # it may need what the model keeps in training
            return
        self.facts.torch_loss_is_stock = not watcher.extras
        with suppress(UnportableError):
            terms, indices = watcher.terms(), self.models.follower.output_indices
            if len(terms) == len(indices):
                self.facts.torch_terms = [terms[index] for index in indices]
        if not self.facts.torch_loss_is_stock:
            self.facts.torch_markers = {*watcher.markers, *USUAL_MARKERS}

    def _take_steps(self, steps: Steps, all_batches: list[Batch]) -> None:
        """Train on the batches, with real gradients and made-up ones in turn."""
        keras_losses, torch_losses = [], []
        for batch, size in zip(all_batches, itertools.cycle(GRADIENT_SIZES)):
            try:
                keras, torch = steps.compare_gradients(batch)
            except ModelError:
                if batch.about:  # it is made up
                    continue
                raise
            if math.isfinite(keras.loss + torch.loss):
                keras_losses.append(keras.loss)
                torch_losses.append(torch.loss)
            steps.compare_update(keras.gradients, size)
        self.report.losses = {Framework.KERAS: keras_losses, Framework.TORCH: torch_losses}

    def _report_findings(self, steps: Steps, rates: RateComparison) -> None:
        findings = self.report.findings
        new = [*self._unmeasured(steps), *causes.explain(steps.observed.differences, self.facts)]
        # A difference of unknown cause is taken to come from any cause that is known.
        if _causes_of(findings + new) - {Cause.INITIAL_SCALE, Cause.UNKNOWN}:
            new = [finding for finding in new if finding.cause is not Cause.UNKNOWN]
        findings += new

        named = _causes_of(findings)
        unseen = causes.unlike_settings(self.facts)
        findings += [finding for finding in unseen if finding.cause not in named]
        if rates.finding and not named & {Cause.LEARNING_RATE, Cause.SCHEDULE}:
            findings.append(rates.finding)

        unpaired = steps.observed.unpaired_learners
        if unpaired and _causes_of(findings) <= {Cause.INITIAL_SCALE}:
            message = f"{unpaired[0]} learns, and was paired with no weight of the other model."
            fix = "Give both models that weight, or freeze it."
            findings.append(Explanation(Cause.FROZEN, message, fix).at(Stage.GRADIENTS))

    def _report_limits(self, steps: Steps, rates: RateComparison) -> None:
        lines = self.report.not_compared
        lines += steps.observed.not_compared + rates.not_compared
        if own_methods := steps.keras.own_methods:
            lines.append(f"what Keras's own {' and '.join(own_methods)} may do in other steps")
        if self.keras.averages and self.torch.may_average:
            lines.append("the average of the weights that Keras's `fit` ends with (use_ema)")
        if steps.variance_excess > tolerances.OUTPUTS:
            lines.append(
                "BatchNorm's running variance, which PyTorch's unbiased rule makes up to "
                f"{steps.variance_excess:.1e} larger in a step"
            )

    def _unmeasured(self, steps: Steps) -> Iterator[Finding]:
        """What Keras does, and PyTorch cannot, however little it shows in a step."""
        for cause, clause in self.keras.surprises():
            fix = "Mend that in the Keras model, and compile it again."
            yield Explanation(cause, f"Keras's {clause}.", fix).at(Stage.START)
        if self.keras.averages and not self.torch.may_average:
            message = (
                "Keras's optimizer has use_ema, so `fit` replaces the weights by their moving "
                "average. PyTorch's keeps none."
            )
            fix = "Update an AveragedModel in the optimizer's register_step_post_hook."
            yield Explanation(Cause.OPTIMIZER, message, fix).at(Stage.UPDATE)
        if steps.keras.steps_other_optimizer:
            message = "Keras's train_step uses another optimizer than the one that was compiled."
            fix = "Compare each part that has an optimizer as a model of its own."
            yield Explanation(Cause.OWN_STEP, message, fix).at(Stage.UPDATE)
        added = self.facts.keras_added_losses
        if added and self.facts.torch_loss_is_stock and "train_step" not in steps.keras.own_methods:
            message = "It adds a term to Keras's loss, and PyTorch's loss has none."
            explanation = Explanation(added[-1].cause, message, "Add that term to PyTorch's loss.")
            yield replace(explanation.at(Stage.LOSS), keras=added[-1].layer)


def _causes_of(findings: list[Finding]) -> set[Cause]:
    return {finding.cause for finding in findings}
