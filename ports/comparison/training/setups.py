"""Comparing two training setups: their steps, their learning rates and their settings."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from ports import tolerances
from ports.checking.steps import GRADIENT_SIZES
from ports.comparison.models.both import BothModels
from ports.comparison.models.matching import Matching
from ports.comparison.training import causes, probes
from ports.comparison.training.batches import Batch
from ports.comparison.training.causes import Facts
from ports.comparison.training.explanation import Explanation
from ports.comparison.training.paired_weights import PairedWeights
from ports.comparison.training.schedules import RateComparison, compare_rates
from ports.comparison.training.steps import Steps
from ports.errors import ModelError, PortsError, users_code
from ports.framework import Framework
from ports.frameworks.keras.training import setup as keras_setup
from ports.frameworks.structures import as_one
from ports.frameworks.torch.copies import copy_sharing_parameters
from ports.frameworks.torch.training import losses
from ports.frameworks.torch.training import setup as torch_setup
from ports.frameworks.torch.training.learner import as_tensors
from ports.frameworks.torch.training.lightning_step import LightningStep, steps_of
from ports.graph.training import UnportableError
from ports.report.causes import Cause, Stage
from ports.report.result import Finding, Report

USUAL_MARKERS = (-1, 0, math.nan)  # of targets that a hand-written loss leaves out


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

    def run(self, all_batches: list[Batch]) -> None:
        self._start_alike()
        self._read_settings()
        first, facts = all_batches[0], self.facts
        rates = compare_rates(self.keras, self.torch, self.weights.doubled_biases())
        facts.rates_agree = rates.finding is None

        with self._stepping(first) as steps:
            facts.penalties_apart = steps.penalties_apart
            if self.torch.loss and first.targets and first.sample_weight is None:
                self._read_torch_loss(*steps.torch_batch(first))

            probes.probe_updates(steps, first, facts, self.keras, rates)
            # Made-up batches hold padding already.
            padding = set() if first.about else self.models.cases.thresholds.markers
            probes.probe_gradients(steps, first, facts, padding)
            probes.probe_classes(steps, first, facts)
            probes.probe_unknown_losses(steps, first, facts)
            self._take_steps(steps, all_batches)
        facts.keras_own_methods = steps.keras.own_methods
        self._report_findings(steps, rates)
        self._report_limits(steps, rates)

    def _start_alike(self) -> None:
        """Each optimizer keeps its own state only where both have come equally far."""
        keras, torch = self.keras, self.torch
        if keras.step != torch.step or (torch.has_momentum and not keras.step):
            keras.reset()
            torch.reset()
            self.report.not_compared.append(
                "the optimizers' saved states: they have taken unlike numbers of steps, so both "
                "started afresh"
            )

    @contextmanager
    def _stepping(self, batch: Batch) -> Iterator[Steps]:
        follower, own_steps = self.models.follower, list[LightningStep]()
        inputs = as_tensors(follower.adapt_inputs(batch.inputs))
        if self.torch.loss is None:
            if batch.sample_weight is not None:
                raise PortsError("Sample weights need a `loss` that takes them.")
            own_steps = steps_of(self.models.torch, inputs)
        with self.keras.running(eagerly=True) as learner:
            learner.replays = True
            steps = Steps(learner, self.torch, follower, self.weights)
            steps.prepare(batch, own_steps)
            if step := self.torch.own_step:
                targets = as_one(as_tensors(steps.torch_batch(batch)[1]))
                with users_code():
                    step.check(copy_sharing_parameters(self.torch.model).train(), inputs, targets)
            yield steps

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
        if len(self.torch.stepped) < sum(map(len, self.torch.schedulers.values())):
            lines.append("ReduceLROnPlateau, which Keras has as a callback")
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
            fix = "Give PyTorch's whole step, as `step=` or --step."
            yield Explanation(Cause.OWN_STEP, message, fix).at(Stage.UPDATE)
        added = self.facts.keras_added_losses
        if added and self.facts.torch_loss_is_stock and "train_step" not in steps.keras.own_methods:
            message = "It adds a term to Keras's loss, and PyTorch's loss has none."
            explanation = Explanation(added[-1].cause, message, "Add that term to PyTorch's loss.")
            yield replace(explanation.at(Stage.LOSS), keras=added[-1].layer)


def _causes_of(findings: list[Finding]) -> set[Cause]:
    return {finding.cause for finding in findings}
