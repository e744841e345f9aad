"""Taking the same steps in Keras and in PyTorch, from equal state, and noting where they differ.

Free-running copies drift apart even when they are exact. So before each step PyTorch takes Keras's
weights, and both optimizers then get Keras's gradients.
"""

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from ports import tolerances
from ports.checking import gradients, steps
from ports.comparison.models.follower import Follower
from ports.comparison.models.pairs import LayerPair, WeightPair
from ports.comparison.models.sides import Sides
from ports.comparison.training.batches import Batch
from ports.comparison.training.dropout_replay import Replay
from ports.comparison.training.paired_weights import KerasArrays, PairedArrays, PairedWeights
from ports.comparison.training.targets import TargetAdapter, target_adapters
from ports.errors import ModelError, PortsError
from ports.frameworks.keras.training.learner import Learner
from ports.frameworks.torch.training.setup import Training
from ports.frameworks.torch.training.steps import Step
from ports.graph.training import Gradients

MAX_ATTEMPTS = 64  # at finding the form of the targets that PyTorch's loss accepts
ROUNDINGS = 2  # in an update: the step's, and the decay's


class Check(enum.Enum):
    """What is compared, in the order in which differences are reported."""

    PENALTY = enum.auto()  # the gradients of the regularisers
    LOSS = enum.auto()
    GRADIENTS = enum.auto()
    UPDATE = enum.auto()
    IDLE_UPDATE = enum.auto()  # from no gradient, which leaves only decay and constraints
    SPARSE_UPDATE = enum.auto()  # of an embedding, from a batch in which ids repeat
    SCHEDULED_UPDATE = enum.auto()  # where a schedule changes most
    LATE_UPDATE = enum.auto()  # in a long run
    STATISTICS = enum.auto()  # BatchNorm's running means


@dataclass
class Difference:
    error: float
    pair: LayerPair | None = None  # the layers at which it is largest
    about: str = ""  # what was unusual in the batch or the step


@dataclass
class Observations:
    """What the steps so far have shown."""

    differences: dict[Check, Difference] = field(default_factory=dict)  # the largest of each check
    unpaired_learners: list[str] = field(
        default_factory=list
    )  # weights that train on one side only
    not_compared: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Update:
    """The trained weights after one update by each optimizer, and all weights before it."""

    keras: PairedArrays
    torch: PairedArrays
    before: PairedArrays


class Steps:
    def __init__(
        self, keras: Learner, torch: Training, follower: Follower, weights: PairedWeights
    ) -> None:
        self.keras = keras
        self.torch = torch
        self.follower = follower
        self.weights = weights
        self.random = np.random.default_rng(0)
        self.target_adapters: tuple[TargetAdapter, ...] = ()
        # Keras's loss has penalties and PyTorch's has none, so only its optimizer can have them.
        self.penalties_apart = False
        self.observed = Observations()
        self.variance_excess = 0.0  # by which share PyTorch's running variance is larger

    def prepare(self, batch: Batch, own_steps: Sequence[Step] = ()) -> None:
        """Find out how PyTorch's loss takes its targets, and whether it holds the penalties.

        `own_steps` are the ways in which a LightningModule's step may take a batch.
        """
        self._assign_to_both(self.keras.weights())
        self._choose_form(batch, own_steps)
        # A step of the Keras model's own may leave the penalties out too.
        decays = bool(self.torch.coupled_decays())
        if (decays or not self.keras.own_methods) and self.keras.penalty().gradients:
            in_loss = self._torch_penalty(batch)
            self.penalties_apart = decays if in_loss is None else not in_loss

    def _choose_form(self, batch: Batch, own_steps: Sequence[Step]) -> None:
        candidates = map(target_adapters, batch.targets, self._likes(batch))
        forms = [*itertools.islice(itertools.product(*candidates), MAX_ATTEMPTS)]
        ways: Sequence[Step | None] = own_steps or (None,)
        failures = []
        for step, adapters in itertools.product(ways, forms):
            self.torch.own_step, self.target_adapters = step, adapters
            try:
                self.torch.learner.gradients(*self.torch_batch(batch))
                return
            except ModelError as error:
                failures.append(str(error))
        raise PortsError(f"{self._describe_call(batch)}: {failures[0]}")

    def _likes(self, batch: Batch) -> list[np.ndarray]:
        """For each target, an array in the layout that PyTorch may want it in."""
        return self.follower(batch.inputs)

    def _describe_call(self, batch: Batch) -> str:
        if self.torch.own_step:
            return "The module's training_step takes none of the usual forms of a batch"
        weight = "" if batch.sample_weight is None else ", sample_weight"
        return f"The PyTorch loss cannot be called as loss(outputs, targets{weight})"

    def _torch_penalty(self, batch: Batch) -> dict[str, np.ndarray] | None:
        return self.torch.penalty(*self.torch_batch(batch))

    def torch_batch(self, batch: Batch) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The inputs and the targets, as PyTorch takes them. Its loss gets the sample weights."""
        self.torch.sample_weight = batch.sample_weight
        rows = zip(self.follower.output_indices, self.target_adapters, batch.targets, strict=False)
        by_index = {index: adapt(target) for index, adapt, target in rows}
        targets = [by_index[index] for index in sorted(by_index)]
        return self.follower.adapt_inputs(batch.inputs), targets

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Both models and both optimizers end as they began."""
        with self.keras.restoring(), self.torch.restoring():
            yield

    def _assign_to_both(self, weights: KerasArrays) -> PairedArrays:
        paired, learner = self.weights.from_keras(weights), self.torch.learner
        self.keras.assign(weights)
        learner.assign(self.weights.to_torch(paired, learner.weights()))
        return paired

    def _penalties_apart(self) -> Gradients:
        """What Keras's loss has and PyTorch's lacks, to be added to it before comparing."""
        return self.keras.penalty() if self.penalties_apart else Gradients(0.0, {})

    def _note(self, check: Check, difference: Difference, limit: float = 0.0) -> None:
        """Keep it, if it is over the limit and the largest of its check so far."""
        earlier = self.observed.differences.get(check, Difference(0.0))
        if difference.error > max(limit, earlier.error):
            self.observed.differences[check] = difference

    def _worst(self, errors: dict[WeightPair, float], about: str = "") -> Difference:
        pair, error = steps.worst(errors)
        return Difference(error, self.weights.layers.get(pair), about)

    # The forward and backward pass

    def compare_gradients(self, batch: Batch) -> Sides[Gradients]:
        """Also the losses and the statistics. Raises `ModelError` if either rejects the batch."""
        weights = self.keras.weights()
        self._assign_to_both(weights)
        penalties = self._penalties_apart()
        self.keras.weigh(batch.sample_weight)
        try:
            keras = self.keras.gradients(batch.inputs, batch.targets)
            torch = self._torch_gradients(batch)
            self._compare_statistics()
        finally:
            self.keras.assign(weights)
        both = Sides(keras, torch)
        if math.isnan(keras.loss) and math.isnan(torch.loss):  # neither trains on this
            return both

        rerun = steps.rerunning(self.keras, batch.inputs, batch.targets)
        errors = self._gradient_errors(both, penalties, rerun)
        self._note(Check.GRADIENTS, self._worst(errors, batch.about))
        # A `train_step` may report any number as its loss, so there the gradients decide.
        if errors or "train_step" not in self.keras.own_methods:
            self._compare_losses(Sides(keras.loss, torch.loss + penalties.loss), rerun, batch.about)
        return both

    def agree_on(self, batch: Batch) -> bool:
        """Whether the losses and gradients do. Nothing is noted."""
        kept, self.observed = self.observed, Observations()
        try:
            with suppress(ModelError), self.restoring():  # one of them never trains on such
                self.compare_gradients(batch)
            return not self.observed.differences.keys() & {Check.LOSS, Check.GRADIENTS}
        finally:
            self.observed = kept

    def _torch_gradients(self, batch: Batch) -> Gradients:
        try:
            return self.torch.learner.gradients(*self.torch_batch(batch), Replay(self.keras.draws))
        except ModelError as error:
            if not batch.may_be_rejected:
                about = f"{batch.about}, which PyTorch rejects: {str(error).rstrip('.')}"
                self._note(Check.LOSS, Difference(math.inf, about=about))
            raise

    def _gradient_errors(
        self, both: Sides[Gradients], penalties: Gradients, rerun: steps.Rerun
    ) -> dict[WeightPair, float]:
        """For the gradients that are further apart than rounding explains."""
        actual = self.weights.from_torch_gradients(both.torch.gradients)
        for pair, penalty in self.weights.from_keras(penalties.gradients).items():
            if pair in actual:
                actual[pair] = actual[pair] + penalty

        def also_in_torch(keras: Gradients) -> PairedArrays:
            paired = self.weights.from_keras(keras.gradients)
            return {pair: array for pair, array in paired.items() if pair in actual}

        expected = also_in_torch(both.keras)
        gaps = gradients.judge(actual, expected, lambda nudge: also_in_torch(rerun(nudge)))
        self.observed.not_compared += steps.too_noisy(gaps)
        largest = max((float(np.abs(array).max()) for array in expected.values()), default=0.0)
        self.observed.unpaired_learners += self.weights.unpaired_learners(
            both.keras.gradients, both.torch.gradients, threshold=tolerances.GRADIENTS * largest
        )
        return {pair: gap.error for pair, gap in gaps.items() if not gap.ok}

    def _compare_losses(self, losses: Sides[float], rerun: steps.Rerun, about: str) -> None:
        if math.isfinite(losses.keras):
            gap = steps.loss_gap(losses.torch, losses.keras, lambda nudge: rerun(nudge).loss)
            self._note(Check.LOSS, Difference(gap.error, about=about), gap.limit)
        elif math.isfinite(losses.torch):
            self._note(Check.LOSS, Difference(math.inf, about=about))

    def _compare_statistics(self) -> None:
        """Only the means must agree: PyTorch's variance is larger by n/(n-1), and has no option."""
        keras = self.weights.from_keras(self.keras.weights())
        torch = self.weights.from_torch(self.torch.learner.weights())
        for pair in keras:
            if pair.role == "variance":
                excess = float(np.max(torch[pair] / keras[pair])) - 1
                self.variance_excess = max(self.variance_excess, excess)
        if means := {pair: array for pair, array in keras.items() if pair.role == "mean"}:
            distances = {pair: float(np.linalg.norm(torch[pair] - keras[pair])) for pair in means}
            difference = Difference(
                tolerances.norm_error(torch, means), self._worst(distances).pair
            )
            self._note(Check.STATISTICS, difference, tolerances.OUTPUTS)

    def compare_penalties(self, batch: Batch) -> None:
        """Keras's regularisers, against those in PyTorch's loss or against its weight decay."""
        with self.restoring():
            self._assign_to_both(self._made_up_weights(steps.SMALL_WEIGHTS))
            expected = self.weights.from_keras(self.keras.penalty().gradients)
            if self.penalties_apart:
                weights, decays = self.torch.learner.weights(), self.torch.coupled_decays()
                in_torch = {name: decay * weights[name] for name, decay in decays.items()}
            elif (in_loss := self._torch_penalty(batch)) is not None:
                in_torch = in_loss
            else:
                self.observed.not_compared.append("penalties too small to show in a gradient")
                return
        errors = steps.own_scale_errors(self.weights.from_torch_gradients(in_torch), expected)
        self._note(Check.PENALTY, self._worst(errors), tolerances.GRADIENTS)

    # The update

    def compare_update(self, real: KerasArrays, size: float | None) -> None:
        """From the real gradients, or from made-up ones of this size."""
        if size:
            given = steps.made_up(real, size, self.random)
        else:
            penalties = self._penalties_apart().gradients
            given = {
                weight: np.nan_to_num(gradient - penalties.get(weight, 0))
                for weight, gradient in real.items()
            }
        self._note_update(Check.UPDATE, self._update(given))

    def compare_later_update(self, check: Check, like: KerasArrays, steps_taken: int) -> None:
        """From made-up gradients. Only the first update that differs is noted."""
        if check not in self.observed.differences:
            update = self._update(steps.made_up(like, 1.0, self.random))
            self._note_update(check, update, about=f"{steps_taken:,} steps taken")

    def compare_sparse_update(self, batch: Batch) -> None:
        with self.restoring():
            real = self.compare_gradients(batch).keras.gradients
            update = self._update(steps.made_up_sparse(real, self.random), sparse=True)
            self._note_update(Check.SPARSE_UPDATE, update)

    def compare_idle_updates(self) -> None:
        for size in (steps.SMALL_WEIGHTS, steps.LARGE_WEIGHTS):
            with self.restoring():
                weights = self._made_up_weights(size)
                self._assign_to_both(weights)
                update = self._update({weight: np.zeros_like(x) for weight, x in weights.items()})
            errors = steps.own_scale_errors(update.torch, update.keras)
            self._note(Check.IDLE_UPDATE, self._worst(errors), steps.CONSTRAINED_WEIGHTS)
            if size == steps.LARGE_WEIGHTS:  # a constraint of Keras's moves small ones needlessly
                self._note_update(Check.IDLE_UPDATE, update)

    def _made_up_weights(self, size: float) -> KerasArrays:
        """The models' own may be zero, where no penalty shows, or within every constraint."""
        weights = self.keras.weights()
        trained = {weight: x for weight, x in weights.items() if weight in self.keras.trained}
        return steps.made_up(trained, size, self.random)

    def _update(self, given: KerasArrays, sparse: bool = False) -> Update:
        """Let both optimizers take a step from the same weights, with these gradients."""
        before = self._assign_to_both(self.keras.weights())
        paired, learner = self.weights.from_keras(given), self.torch.learner
        for_torch = self.weights.to_torch_gradients(paired, like=learner.weights())
        torch = self.weights.from_torch(learner.apply(for_torch))

        penalties = self._penalties_apart().gradients
        for_keras = {weight: x + penalties.get(weight, 0) for weight, x in given.items()}
        apply = self.keras.apply_sparse if sparse else self.keras.apply
        keras = self.weights.from_keras(apply(for_keras))

        trained = [pair for pair in paired if self.weights.torch[pair].trainable]
        return Update(
            keras={pair: keras[pair] for pair in trained},
            torch={pair: torch[pair] for pair in trained},
            before=before,
        )

    def _note_update(self, check: Check, update: Update, about: str = "") -> None:
        errors = steps.update_errors(update.torch, update.keras, update.before, ROUNDINGS)
        self._note(check, self._worst(errors, about), tolerances.UPDATES)
