"""Taking the same steps in Keras and in PyTorch, from equal state, and noting where they part.

Free-running copies drift apart even when they are exact. So before each step PyTorch takes Keras's
weights, and both optimizers then get Keras's gradients.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ports import tolerances
from ports.checking import gradients, steps
from ports.comparison.models.arrangement import Pair
from ports.comparison.models.twins import Twins
from ports.comparison.training.batches import Batch, Form, target_forms
from ports.comparison.training.dropout_replay import Replay
from ports.comparison.training.linked_weights import Linked, LinkedWeights
from ports.errors import ModelError, PortsError
from ports.frameworks.keras.learner import Learner
from ports.frameworks.torch.setup import Training
from ports.graph import mapping
from ports.graph.core import Weight
from ports.graph.training import Gradients

Arrays = dict[Weight, np.ndarray]


@dataclass
class Difference:
    error: float
    pair: Pair | None = None  # the layers at which it is largest
    about: str = ""  # what was unusual in the batch or the step


class Steps:
    def __init__(self, twins: Twins, links: LinkedWeights, keras: Learner, torch: Training) -> None:
        self.twins, self.links, self.keras, self.torch = twins, links, keras, torch
        self.random = np.random.default_rng(0)
        self.forms: tuple[Form, ...] = ()
        self.apart = False  # PyTorch's loss leaves out the penalties that Keras's has
        # The largest in each part of a step: the loss, the gradients, the update, and so on.
        self.differences: dict[str, Difference] = {}
        self.alone: list[str] = []  # weights that learn, and have no partner
        self.not_compared: list[str] = []
        self.excess = 0.0  # of PyTorch's running variance

    def torch_batch(self, batch: Batch) -> tuple[list[np.ndarray], list[np.ndarray]]:
        places = self.twins.output_places[: len(batch.targets)]
        rows = zip(places, self.forms, batch.targets, strict=False)
        by_place = {place: form(target) for place, form, target in rows}
        targets = [by_place[place] for place in sorted(by_place)]
        return self.twins.follower.fed(batch.inputs), targets

    def prepare(self, batch: Batch) -> None:
        """Find the first form of the targets that PyTorch's loss accepts, and its penalties."""
        self._lend(self.keras.weights())
        options = map(target_forms, batch.targets, self.twins.follower(batch.inputs))
        failure = ""
        for self.forms in itertools.islice(itertools.product(*options), 64):
            try:
                self.torch.learner.gradients(*self.torch_batch(batch))
                break
            except ModelError as error:
                failure = failure or str(error)
        else:
            raise PortsError(
                f"The PyTorch loss cannot be called as loss(outputs, targets): {failure}"
            )
        # A step of the model's own may leave the penalties out too.
        is_penalised = self.torch.coupled_decays() or not self.keras.own_methods
        if is_penalised and self.keras.penalty().gradients:
            self.apart = not self.torch.penalty(*self.torch_batch(batch))

    @contextmanager
    def restoring(self) -> Iterator[None]:
        with self.keras.restoring(), self.torch.restoring():
            yield

    def _lend(self, weights: Arrays) -> Linked:
        """Both models take these weights of Keras's."""
        linked, learner = self.links.of_keras(weights), self.torch.learner
        self.keras.assign(weights)
        learner.assign(self.links.into_torch(linked, learner.weights()))
        return linked

    def _note(self, part: str, errors: dict[Any, float], limit: float, about: str = "") -> None:
        link, error = steps.worst(errors)
        largest = self.differences[part].error if part in self.differences else 0.0
        if error > max(limit, largest):
            self.differences[part] = Difference(error, self.links.pairs.get(link), about)

    def _left_out(self) -> Gradients:
        """Keras's penalties, where PyTorch can have them only in its optimizer."""
        return self.keras.penalty() if self.apart else Gradients(0.0, {})

    def compare_gradients(self, batch: Batch) -> tuple[Gradients, Gradients]:
        """Gives Keras's and PyTorch's. Raises `ModelError` if either rejects the batch."""
        weights = self.keras.weights()
        self._lend(weights)
        left_out = self._left_out()
        try:
            expected = self.keras.gradients(batch.inputs, batch.targets)
            actual = self._torch_gradients(batch)
            self._compare_statistics()
        finally:
            self.keras.assign(weights)
        if math.isnan(expected.loss) and math.isnan(actual.loss):  # neither trains on this
            return expected, actual
        rerun = steps.rerunning(self.keras, batch.inputs, batch.targets)
        ours = self.links.of_torch(actual.gradients, mapping.gather_one)
        for link, array in self.links.of_keras(left_out.gradients).items():
            if link in ours:
                ours[link] = ours[link] + array

        def shared(found: Gradients) -> Linked:
            linked = self.links.of_keras(found.gradients)
            return {link: array for link, array in linked.items() if link in ours}

        theirs = shared(expected)
        gaps = gradients.judge(ours, theirs, lambda nudge: shared(rerun(nudge)))
        errors = {link: gap.error for link, gap in gaps.items() if not gap.ok}
        self._note("gradients", errors, 0, batch.about)
        self.not_compared += steps.too_noisy(gaps)
        largest = max((float(np.abs(array).max()) for array in theirs.values()), default=0.0)
        least = tolerances.GRADIENTS * largest
        self.alone += self.links.learning_alone(expected.gradients, actual.gradients, least)
        # A `train_step` may report any number as its loss, so there the gradients decide.
        if errors or "train_step" not in self.keras.own_methods:
            self._compare_losses(actual.loss + left_out.loss, expected.loss, rerun, batch.about)
        return expected, actual

    def _torch_gradients(self, batch: Batch) -> Gradients:
        try:
            return self.torch.learner.gradients(*self.torch_batch(batch), Replay(self.keras.draws))
        except ModelError as error:
            if not batch.is_odd:
                about = f"{batch.about}, which PyTorch rejects: {str(error).rstrip('.')}"
                self._note("loss", {None: math.inf}, 0, about)
            raise

    def _compare_losses(
        self, actual: float, expected: float, rerun: steps.Rerun, about: str
    ) -> None:
        if math.isfinite(expected):
            gap = steps.loss_gap(actual, expected, lambda nudge: rerun(nudge).loss)
            self._note("loss", {None: gap.error}, gap.limit, about)
        elif math.isfinite(actual):
            self._note("loss", {None: math.inf}, 0, about)

    def _compare_statistics(self) -> None:
        """The variance may be larger by n/(n-1), as PyTorch has no option to change."""
        expected = self.links.of_keras(self.keras.weights())
        actual = self.links.of_torch(self.torch.learner.weights())
        for link in (link for link in expected if link.role == "variance"):
            self.excess = max(self.excess, float(np.max(actual[link] / expected[link])) - 1)
        if means := {link: array for link, array in expected.items() if link.role == "mean"}:
            link, _ = steps.worst({k: float(np.linalg.norm(actual[k] - means[k])) for k in means})
            self._note(
                "statistics", {link: tolerances.norm_error(actual, means)}, tolerances.OUTPUTS
            )

    def compare_update(self, real: Arrays, size: float | None) -> None:
        """From the real gradients, or from made-up ones of this size."""
        if size:
            given = steps.made_up(real, size, self.random)
        else:
            penalties = self._left_out().gradients
            given = {w: np.nan_to_num(g - penalties.get(w, 0)) for w, g in real.items()}
        self._note_update("update", *self._update(given))

    def compare_later_update(self, part: str, like: Arrays, size: float, taken: int) -> None:
        """From made-up gradients. Only the first update that differs is noted."""
        if part not in self.differences:
            self._note_update(part, *self._update(steps.made_up(like, size, self.random)))
            if part in self.differences:
                self.differences[part].about = f"{taken:,} steps taken"

    def agree_on(self, batch: Batch) -> bool:
        """Whether the losses and gradients do. Nothing is noted."""
        noted = self.differences, self.not_compared, self.alone
        self.differences, self.not_compared, self.alone = {}, [], []
        try:
            with suppress(ModelError), self.restoring():  # one of them never trains on such
                self.compare_gradients(batch)
            return not self.differences.keys() & {"loss", "gradients"}
        finally:
            self.differences, self.not_compared, self.alone = noted

    def compare_sparse_update(self, batch: Batch) -> None:
        with self.restoring():
            found, _ = self.compare_gradients(batch)
            given = steps.made_up_sparse(found.gradients, self.random)
            self._note_update("sparse", *self._update(given, sparse=True))

    def _note_update(self, part: str, actual: Linked, expected: Linked, before: Linked) -> None:
        errors = steps.update_errors(actual, expected, before, 2)  # a decay rounds once more
        self._note(part, errors, tolerances.UPDATES)

    def _update(self, given: Arrays, sparse: bool = False) -> tuple[Linked, Linked, Linked]:
        """Gives PyTorch's weights after it, Keras's, and those before it."""
        before, learner = self._lend(self.keras.weights()), self.torch.learner
        linked = self.links.of_keras(given)
        blank = {name: np.zeros_like(array) for name, array in learner.weights().items()}
        tensors = self.links.into_torch(linked, blank, mapping.scatter_all)
        actual = self.links.of_torch(learner.apply(tensors))
        penalties = self._left_out().gradients
        apply = self.keras.apply_sparse if sparse else self.keras.apply
        after = self.links.of_keras(apply({w: g + penalties.get(w, 0) for w, g in given.items()}))
        trained = [link for link in linked if self.links.torch[link].trainable]
        return {k: actual[k] for k in trained}, {k: after[k] for k in trained}, before

    def _made_up_weights(self, size: float) -> Arrays:
        """The models' own may be zero, where no penalty shows, or within every constraint."""
        own = {w: array for w, array in self.keras.weights().items() if w in self.keras.trained}
        return steps.made_up(own, size, self.random)

    def compare_at_made_up_weights(self) -> None:
        """Updates from no gradient, which leave only decay and constraints."""
        for size in (steps.SMALL_WEIGHTS, steps.LARGE_WEIGHTS):
            with self.restoring():
                self._lend(weights := self._made_up_weights(size))
                actual, expected, before = self._update({w: 0 * x for w, x in weights.items()})
            self._note(
                "weights", steps.own_scale_errors(actual, expected), steps.CONSTRAINED_WEIGHTS
            )
            if size == steps.LARGE_WEIGHTS:  # an idle constraint of Keras's moves small ones
                self._note_update("weights", actual, expected, before)

    def compare_penalties(self, batch: Batch) -> None:
        with self.restoring():
            self._lend(self._made_up_weights(steps.SMALL_WEIGHTS))
            expected = self.links.of_keras(self.keras.penalty().gradients)
            if self.apart:
                weights, decays = self.torch.learner.weights(), self.torch.coupled_decays()
                in_torch = {name: decay * weights[name] for name, decay in decays.items()}
            else:
                in_torch = self.torch.penalty(*self.torch_batch(batch))
        actual = self.links.of_torch(in_torch, mapping.gather_one)
        self._note("penalty", steps.own_scale_errors(actual, expected), tolerances.GRADIENTS)
