"""Comparing two training setups one step at a time, from equal state.

Free-running copies drift apart even when they are exact. So before each step PyTorch takes Keras's
weights, and both optimizers then get Keras's gradients.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ports import tolerances
from ports.checking.cases import NEXT_FLOAT
from ports.comparison import outputs, training_causes
from ports.comparison.arrangement import Link, Pair
from ports.comparison.findings import CALL_EVAL
from ports.comparison.layer_causes import differ
from ports.comparison.twins import Reading, Twins
from ports.conversion.training import GRADIENT_SIZES, class_weights
from ports.errors import PortsError, explained
from ports.frameworks.keras.learner import of_source
from ports.frameworks.structures import flatten
from ports.frameworks.torch import losses
from ports.frameworks.torch.optimizer import Training
from ports.graph import mapping
from ports.graph.core import Weight
from ports.graph.training import Gradients, Parts, Term, UnportableError
from ports.report.result import Finding, Report

MAX_STEPS = 20
SCHEDULE_STEPS = 50_000
Batch = tuple[list[np.ndarray], list[Any]]  # inputs and targets, as Keras takes them
Arrays = dict[Link, np.ndarray]  # in the layout of PyTorch's graph


@dataclass
class Worst:
    """A stage's error, and the pair of layers where most of it lies."""

    error: float
    pair: Pair | None = None


class Steps:
    def __init__(self, twins: Twins, reading: Reading, parts: Parts, report: Report) -> None:
        self.twins, self.reading, self.report = twins, reading, report
        self.pairs = {link: p for p in reading.pairs for link in p.links if p.fits and link.fits}
        self.apart, self.excess = False, 0.0
        keras, torch = twins.opened["keras"], twins.opened["torch"]
        if not keras.compiled:
            raise PortsError("To compare training, the Keras model must be compiled.")
        self.training = Training(torch.model, twins.torch.call, parts, torch.trust)
        weights = class_weights(parts.class_weight, twins.graph.outputs[0].shape[-1] or 0)
        try:
            self.keras, describe, _ = of_source(twins.keras, twins.graph, keras.compiled, weights)
            # Each keeps its own state only where both have come equally far.
            self.fresh = int(self.keras.optimizer.iterations.numpy()) != self.training.step
            if self.fresh:
                self.keras, describe, _ = of_source(
                    twins.keras, twins.graph, keras.compiled, weights, fresh=True
                )
        except UnportableError as error:
            raise PortsError(f"The Keras setup cannot be run: {error}.") from None
        self.torch, self.setup = self.training.learner, None
        self.start, self.undescribed = int(self.keras.optimizer.iterations.numpy()), ""
        try:
            self.setup = describe()
        except UnportableError as error:  # it is still run, but no causes can be named
            self.undescribed = str(error)
            report.not_compared.append(f"Keras's settings, since {error}")

    def _of_keras(self, arrays: dict[Weight, np.ndarray]) -> Arrays:
        return {
            link: link.to_torch(link.keras.within(arrays[link.keras.root]))
            for link in self.pairs
            if link.keras and link.keras.root in arrays
        }

    def _of_torch(self, tensors: dict[str, np.ndarray], gather: Any = mapping.gather) -> Arrays:
        weights = ((link, link.torch) for link in self.pairs if link.torch)
        return {
            link: weight.within(gather(weight.root.homes, tensors))
            for link, weight in weights
            if weight.root.homes[0].name in tensors
        }

    def _into_torch(self, arrays: Arrays, tensors: dict[str, np.ndarray], scatter: Any) -> Any:
        for link, array in arrays.items():
            assert link.torch
            homes = link.torch.root.homes
            scatter(homes, link.torch.placed(array, mapping.gather(homes, tensors)), tensors)
        return tensors

    def _worst(self, error: float, actual: Arrays, expected: Arrays) -> Worst:
        gaps = {link: np.linalg.norm(actual[link] - array) for link, array in expected.items()}
        return Worst(error, self.pairs[max(gaps, key=lambda link: gaps[link])] if gaps else None)

    def _generated(self) -> Iterator[Batch]:
        if not self.setup:
            raise PortsError(
                f"Targets cannot be made up, since {self.undescribed}. Pass `batches`."
            )
        case, random = self.twins.cases[1], np.random.default_rng(0)
        for step in range(len(GRADIENT_SIZES)):
            inputs = [
                x if np.array_equal(x, x.round()) else x * np.float32(1 - step / 16)
                for x in case.arrays
            ]
            yield (
                inputs,
                [
                    t and t.targets(y, random)
                    for t, y in zip(self.setup.terms, case.outputs, strict=True)
                ],
            )

    def _torch_gradients(self, batch: Batch) -> tuple[Gradients, list[Any]]:
        """On the same batch, with its targets in the first form that the loss accepts."""
        inputs = outputs.fed(self.twins.feeds, batch[0])
        forms = itertools.product(*map(_target_forms, batch[1], self.twins.run_torch(batch[0])))
        *earlier, last = itertools.islice(forms, 64)

        def attempt(targets: Any) -> tuple[Gradients, list[Any]]:
            return self.torch.gradients(inputs, [*targets], _replay(self.keras.draws)), [*targets]

        for targets in earlier:
            with contextlib.suppress(Exception):  # it rejects them, in any way that it likes
                return attempt(targets)
        with explained("The PyTorch loss cannot be called as loss(outputs, targets)"):
            return attempt(last)

    def run(self, batches: Iterable[Any] | None) -> None:
        given = (
            ((_arrays(x), _arrays(y)) for x, y in batches)
            if batches is not None
            else self._generated()
        )
        stages: dict[str, list[Worst]] = {
            name: [] for name in ("loss", "gradients", "update", "statistics")
        }
        self.report.losses = {"keras": [], "torch": []}
        with self.keras.restoring(), self.torch.restoring(self.training.scheduler):
            if self.fresh:
                self.training.reset()
                self.report.not_compared.append(
                    "the optimizers' saved states: they have taken unlike numbers of steps, so "
                    "both started afresh"
                )
            setup = self._torch_setup()
            for step, batch in enumerate(itertools.islice(given, MAX_STEPS)):
                targets = self._step(batch, GRADIENT_SIZES[step % len(GRADIENT_SIZES)], stages)
        if not stages["loss"]:
            raise PortsError("There are no batches to compare on.")
        terms: list[Term | None] = []
        with contextlib.suppress(UnportableError):
            structure = self.twins.torch.outputs(outputs.fed(self.twins.feeds, batch[0]))
            terms = losses.watch(self.training.loss, structure, targets)
        found = training_causes.explain(
            stages, self.setup, terms, setup, self.twins.graph, self.reading, self.apart
        )
        # What the layers' findings explain needs no more.
        explained_already = any(f.cause != "initial_scale" for f in self.report.findings)
        self.report.findings += (f for f in found if f.cause != "unknown" or not explained_already)
        hooked = bool(self.training.optimizer._optimizer_step_pre_hooks)
        more = [*training_causes.unseen(self.setup, terms, setup, hooked)] if self.setup else []
        said = {finding.cause for finding in self.report.findings}
        if not said & {"learning_rate", "schedule"}:
            more += self._rates(hooked)
        self.report.findings += (finding for finding in more if finding.cause not in said)

    def _rates(self, hooked: bool) -> Iterator[Finding]:
        """A schedule may part from the other's long after the steps that were taken."""
        schedule = self.setup and self.setup.optimizer.schedule
        if not (schedule or self.training.scheduler):
            return
        if hooked and not self.training.scheduler:
            self.report.not_compared.append(
                "the learning rate in later steps, which a hook may set"
            )
            return
        with self.torch.restoring(self.training.scheduler):
            rates = self.training.rates(SCHEDULE_STEPS)
        for later in np.unique(np.geomspace(1, len(rates), 200).astype(int)) - 1:
            ours = self.keras.rate_at(self.start + int(later))
            if abs(ours - rates[later]) > tolerances.UPDATES * max(ours, rates[0]):
                message = differ(
                    f"After {later:,} steps the learning rate", f"{ours:.3g}", f"{rates[later]:.3g}"
                )
                yield Finding(
                    "training", "schedule", None, None, message, training_causes.ASK, stage="update"
                )
                return
        self.report.not_compared.append(f"the learning rate after {len(rates):,} steps")

    def _torch_setup(self) -> Any:
        weights = list(dict.fromkeys(weight.root for weight in self.reading.graph.weights()))
        try:
            with explained("The PyTorch optimizer or its scheduler cannot take a step"):
                self.training.clipping()
            return self.training.describe(weights, subclasses=True)
        except UnportableError as error:
            self.report.not_compared.append(f"PyTorch's optimizer settings, since {error}")
            return None

    def _step(self, batch: Batch, size: float | None, stages: dict[str, list[Worst]]) -> list[Any]:
        before = self._of_keras(self.keras.weights())
        self.torch.assign(self._into_torch(before, self.torch.weights(), mapping.scatter))
        with explained("Keras cannot take a step on that batch"):
            expected = self.keras.gradients(*batch, replay=True)
        actual, targets = self._torch_gradients(batch)
        self.report.losses["keras"].append(expected.loss)
        self.report.losses["torch"].append(actual.loss)

        # A penalty may be in PyTorch's optimizer, as weight decay. Then the updates will tell.
        penalty = self.keras.penalty
        apart = self.apart = abs(expected.loss - penalty.loss - actual.loss) < abs(
            expected.loss - actual.loss
        )
        left_out = {w: g * apart for w, g in penalty.gradients.items()}
        stages["loss"].append(
            Worst(tolerances.relative_error(actual.loss, expected.loss - penalty.loss * apart))
        )
        shared = {w: g - left_out[w] for w, g in expected.gradients.items()}
        ours = self._of_torch(actual.gradients, mapping.gather_one)
        theirs = {link: array for link, array in self._of_keras(shared).items() if link in ours}
        statistics = self._of_keras(self.keras.weights())
        stages["statistics"].append(self._statistics(statistics))
        error = tolerances.norm_error(ours, theirs)
        if error > tolerances.GRADIENTS:
            nudged = [x * NEXT_FLOAT if x.dtype.kind == "f" else x for x in batch[0]]
            noise = tolerances.norm_error(
                self.keras.gradients(nudged, batch[1], replay=True).gradients, expected.gradients
            )
            error *= error > tolerances.gradients_given_noise(noise)
        stages["gradients"].append(self._worst(error, ours, theirs))

        if size:
            random = np.random.default_rng(len(stages["loss"]))
            shared = {
                w: (size * random.normal(size=g.shape)).astype("f") for w, g in shared.items()
            }
        blank = {name: np.zeros_like(array) for name, array in self.torch.weights().items()}
        ours = self._of_torch(
            self.torch.apply(self._into_torch(self._of_keras(shared), blank, mapping.scatter_all))
        )
        after = self._of_keras(self.keras.apply({w: g + left_out[w] for w, g in shared.items()}))
        after = {link: after[link] for link in theirs}
        stages["update"].append(
            self._worst(tolerances.update_error(ours, after, before), ours, after)
        )
        return targets

    def _statistics(self, expected: Arrays) -> Worst:
        """The variance may be larger by n/(n-1), as PyTorch has no option to change."""
        actual = self._of_torch(self.torch.weights())
        for link in (link for link in expected if link.role == "variance"):
            excess = float(np.max(actual[link] / expected[link])) - 1
            self.excess = max(self.excess, excess)
        means = {link: array for link, array in expected.items() if link.role == "mean"}
        return self._worst(tolerances.norm_error(actual, means) if means else 0.0, actual, means)


def _arrays(structure: Any) -> list[np.ndarray]:
    arrays = map(np.asarray, flatten(structure))
    return [array.astype(np.float32) if array.dtype.kind == "f" else array for array in arrays]


def _target_forms(target: np.ndarray | None, output: np.ndarray) -> list[Any]:
    if target is None:
        return [None]
    moved = np.moveaxis(target, -1, 1) if target.ndim > 2 else target
    first = moved.shape == output.shape and (target.ndim > 3 or target.shape != output.shape)
    target = moved if first else target
    flat = target[:, 0] if target.shape[1:] == (1,) else target
    forms = [flat.astype(np.float32), flat.astype(np.float32)[:, None]]
    if target.dtype.kind == "f":
        labels = target.argmax(1 if first else -1) if flat.ndim == output.ndim > 1 else flat
        return [target, *forms, labels.astype(np.int64)]
    return [flat.astype(np.int64), *forms]


def _replay(draws: list[tuple[np.ndarray, np.ndarray]]) -> Any:
    """For each PyTorch dropout, the draws of the Keras dropout whose input is most like its own."""
    waiting = list(draws)

    def arranged(
        seen: np.ndarray, drawn: np.ndarray, x: np.ndarray
    ) -> Iterator[tuple[float, np.ndarray]]:
        if seen.shape == x.shape and x.ndim == 2:  # flattened features, in another order
            places = np.argsort(seen.sum(0), kind="stable")[
                np.argsort(np.argsort(x.sum(0), kind="stable"))
            ]
            yield (
                2 * tolerances.relative_error(seen[:, places], x) + tolerances.PAIR_OUTPUTS,
                drawn[:, places],
            )
        for order in itertools.islice(itertools.permutations(range(seen.ndim)), 120):
            if seen.transpose(order).squeeze().shape == x.squeeze().shape:
                seen_so, drawn_so = (
                    array.transpose(order).reshape(x.shape) for array in (seen, drawn)
                )
                # A ReLU may stand on either side of a dropout.
                yield (
                    min(
                        tolerances.relative_error(seen_so, x),
                        tolerances.relative_error(seen_so.clip(0), x.clip(0)),
                    ),
                    drawn_so,
                )

    def draws_for(x: np.ndarray) -> np.ndarray | None:
        options = [
            (error, place, drawn)
            for place, pair in enumerate(waiting)
            for error, drawn in arranged(*pair, x)
        ]
        error, place, drawn = min(options, key=lambda option: option[0], default=(np.inf, 0, None))
        if error > tolerances.UNSTEADY_OUTPUTS:
            return None
        del waiting[place]
        return drawn

    return draws_for


def compare_steps(
    twins: Twins, reading: Reading, parts: Parts, batches: Any, report: Report
) -> None:
    report.findings = [finding for finding in report.findings if finding.fix != CALL_EVAL]
    steps = Steps(twins, reading, parts, report)
    steps.run(batches)
    if steps.excess > tolerances.OUTPUTS:
        report.not_compared.append(
            "BatchNorm's running variance, which PyTorch's unbiased rule makes up to "
            f"{steps.excess:.1e} larger in a step"
        )
