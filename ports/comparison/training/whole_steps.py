"""`Steps` for a PyTorch setup that is given as a whole step, and the probes that it needs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from ports import tolerances
from ports.checking import steps
from ports.comparison.models.both import BothModels
from ports.comparison.models.sides import Sides, differ
from ports.comparison.training.batches import Batch
from ports.comparison.training.dropout_replay import Replay
from ports.comparison.training.explanation import Explanation
from ports.comparison.training.paired_weights import KerasArrays, PairedWeights
from ports.comparison.training.steps import Steps
from ports.errors import ModelError, PortsError
from ports.frameworks.keras.training.whole_step import ShareLearner
from ports.frameworks.learner import Trial
from ports.frameworks.replay import ACTIVE, Tally
from ports.frameworks.torch.training.learner import as_array, as_tensors
from ports.frameworks.torch.training.setup import Training
from ports.frameworks.torch.training.whole_step import WholeStep
from ports.graph.training import Gradients
from ports.report.causes import Cause, Stage
from ports.report.result import Finding

LARGE_GAIN, SMALL_GAIN = 2.0**14, 2.0**-14  # at which any clipping acts, and none
LARGE_SIZES = (steps.LARGE_WEIGHTS, 10.0, 1.0)
STATISTICS = ("mean", "variance")
GROWTH = 1.5  # of a weight in each update, where only the step's other effects are looked at


class WholeSteps(Steps):
    keras: ShareLearner

    def __init__(
        self,
        keras: ShareLearner,
        torch: Training,
        step: WholeStep,
        models: BothModels,
        weights: PairedWeights,
    ) -> None:
        super().__init__(keras, torch, models.follower, weights)
        self.step, self.models = step, models
        self.holds_parts = models.opened.keras.whole is not None

    def torch_batch(self, batch: Batch) -> tuple[list[np.ndarray], list[np.ndarray]]:
        weight = batch.sample_weight
        self.step.sample_weight = [] if weight is None else as_tensors([weight])
        targets = [adapt(y) for adapt, y in zip(self.target_adapters, batch.targets, strict=True)]
        if self.holds_parts:
            return [*map(self._laid_out, batch.inputs)], targets
        return self.follower.adapt_inputs(batch.inputs), targets

    def _laid_out(self, array: np.ndarray) -> np.ndarray:
        """As a PyTorch part takes it, if the Keras part takes arrays of its shape."""
        inputs = self.models.keras_graph.inputs
        for value, adapter in zip(inputs, self.follower.adapters, strict=True):
            sizes = zip(value.shape[1:], array.shape[1:], strict=False)
            if value.rank == array.ndim and all(size in (None, own) for size, own in sizes):
                return adapter(array)
        return np.moveaxis(array, -1, 1) if array.ndim > 3 else array

    def _likes(self, batch: Batch) -> list[np.ndarray]:
        outputs = [] if self.holds_parts else self.follower(batch.inputs)
        has_one_each = len(outputs) == len(batch.targets)
        return outputs if has_one_each else [*map(self._laid_out, batch.targets)]

    def _describe_call(self, batch: Batch) -> str:
        weight = "" if batch.sample_weight is None else ", sample_weight"
        return f"PyTorch's step cannot be called as step(model, optimizer, inputs, targets{weight})"

    def _torch_penalty(self, batch: Batch) -> None:
        """A step does not show its loss apart from the model."""

    def _penalties_apart(self) -> Gradients:
        found, gain = super()._penalties_apart().gradients, self.keras.trial.gain
        return Gradients(0.0, {weight: gain * gradient for weight, gradient in found.items()})

    def _compare_losses(self, losses: Sides[float], rerun: steps.Rerun, about: str) -> None:
        """A step may report any number as its loss, so the gradients decide."""

    def compare_update(self, real: KerasArrays, size: float | None) -> None:
        """The weights are put back after made-up gradients, which can make a loss overflow."""
        before = self.keras.weights()
        super().compare_update(real, size)
        if size:
            self.keras.assign(before)

    def _compare_statistics(self) -> None:
        """They are among the step's other effects."""

    @contextmanager
    def _trying(self, trial: Trial) -> Iterator[None]:
        self.keras.trial = self.step.trial = trial
        try:
            with self.restoring():
                yield
        finally:
            self.keras.trial = self.step.trial = Trial()

    def take_both(self, batch: Batch) -> Sides[Tally]:
        """A step of each from Keras's weights. Gives the random numbers that each drew."""
        replay = ACTIVE.get()
        assert replay
        self._assign_to_both(self.keras.weights())
        self.keras.weigh(batch.sample_weight)
        replay.made.clear()
        self.keras.gradients(batch.inputs, batch.targets)
        in_keras, replay.made = replay.made, Tally()
        self.torch.learner.gradients(*self.torch_batch(batch), Replay(self.keras.draws))
        return Sides(in_keras, replay.made.copy())

    def unlike_draws(self, batch: Batch) -> Iterator[Finding]:
        """Alike draws get the same numbers, so that one could pass for two."""
        drawn = self.take_both(batch)
        if drawn.keras == drawn.torch:
            return
        message = differ("What a step draws at random", *map(_describe, drawn))
        if _sizes(drawn.keras) == _sizes(drawn.torch):
            raise PortsError(message, "Draw them in one shape in both, to compare the steps.")
        yield Explanation(Cause.OWN_STEP, message, "Draw the same in both.").at(Stage.GRADIENTS)

    def unlike_scheduling(self) -> Iterator[Finding]:
        """In the last step. The rates are compared as if each update were followed by one."""
        every = self.torch.every
        for name, turns in self.step.scheduler_turns():
            updates = turns.count(False)
            if not any(turns) and (updates == 1 or every > 1):
                when = "each update" if every == 1 else f"every {every:,} updates"
                self.observed.not_compared.append(f"that your loop steps {name} after {when}")
            elif every > 1 or turns != [False, True] * updates:
                message = (
                    f"PyTorch's step has {updates} update(s) and {sum(turns)} step(s) of {name}. "
                    "Keras's schedule moves on once after each update."
                )
                fix = "Step the scheduler after each optimizer.step(), and at no other time."
                yield Explanation(Cause.SCHEDULE, message, fix).at(Stage.UPDATE)

    def unlike_clipping(self, batch: Batch) -> Iterator[Finding]:
        def agree_at(gain: float) -> bool:
            with self._trying(Trial(lambda weight, gradient: weight, gain)):
                return self.agree_on(batch)

        if not agree_at(LARGE_GAIN) and (agree_at(SMALL_GAIN) or agree_at(1)):
            message = "The two steps agree on small gradients, and clip large ones otherwise."
            fix = "Keras's clipnorm takes each tensor by itself, and global_clipnorm all at once."
            yield Explanation(Cause.CLIPPING, message, fix).at(Stage.UPDATE)

    def unlike_effects(self, batch: Batch) -> Iterator[Finding]:
        """How often each weight is updated, and all else that a step does to weights."""
        finding = self._effects_at(batch, None) or self._effects_at(batch, steps.SMALL_WEIGHTS)
        for size in () if finding else LARGE_SIZES:
            with suppress(ModelError):  # as when a loss rejects the NaN that such weights give
                finding = self._effects_at(batch, size)
                break
            self.observed.not_compared.append(f"what the steps do to weights of about {size:g}")
        if finding:
            yield finding

    def _effects_at(self, batch: Batch, size: float | None) -> Finding | None:
        """At made-up weights of this size, or at the models' own."""
        statistics = {w.root for pair, w in self.weights.keras.items() if pair.role in STATISTICS}
        others = {w: array for w, array in self.keras.weights().items() if w not in statistics}
        with self._trying(Trial(lambda weight, gradient: GROWTH * weight)):
            self.keras.assign(steps.made_up(others, size, self.random) if size else {})
            self.take_both(batch)
        return self._unlike_ends(with_means=not size)

    def _unlike_ends(self, with_means: bool) -> Finding | None:
        after = {name: as_array(tensor) for name, tensor in self.step.outcome.after.items()}
        keras, torch = self.weights.from_keras(self.keras.after), self.weights.from_torch(after)
        # PyTorch's running variance is larger by n/(n-1), and has no option.
        left_out = ("variance",) if with_means else STATISTICS
        means = [float(np.abs(x).max()) for pair, x in keras.items() if pair.role == "mean"]
        scale = max(means, default=0)  # since one mean may be all but zero
        errors = {
            pair: tolerances.relative_error(torch[pair], x, scale if pair.role == "mean" else None)
            for pair, x in keras.items()
            if pair.role not in left_out
        }
        pair, error = steps.worst(errors)
        if error <= tolerances.OUTPUTS:
            return None
        names = self.weights.layers[pair].names
        if pair.role == "mean":
            message = "The two steps leave other running statistics here."
            fix = "Call the layer as often in both, in the same mode, and with the same momentum."
            return Explanation(Cause.OWN_STEP, message, fix).at_layers(
                Stage.STATISTICS, names, error
            )
        message = (
            f"One step updates this {pair.role} more often than the other, or changes it outside "
            "its optimizer."
        )
        fix = "Update, clamp and average the same weights in both."
        return Explanation(Cause.OWN_STEP, message, fix).at_layers(Stage.UPDATE, names)


def _describe(draws: Tally) -> str:
    named = (f"{count} x {kind} {shape}" for (kind, shape), count in sorted(draws.items()))
    return ", ".join(named) or "nothing"


def _sizes(draws: Tally) -> list[tuple[str, int]]:
    return sorted((kind, int(np.prod(shape))) for kind, shape in draws.elements())
