"""Two models in training mode, by their own forward and backward passes. No optimizer is needed."""

from typing import Any

import numpy as np

from ports.checking import effects, gradients
from ports.comparison.models.outputs import Form
from ports.comparison.models.twins import Reading, Twins
from ports.comparison.training.linked_weights import LinkedWeights
from ports.frameworks.rehearsal import Cotangents, Pass
from ports.graph import mapping
from ports.report.causes import Cause, Scope
from ports.report.result import Finding, Report

COTANGENT_SIZE = 1e4  # so that a hook which clips gradients shows
FIX = "Make the two do the same in training."


class TrainingMode:
    def __init__(
        self, twins: Twins, reading: Reading, forms: list[tuple[Form, Form]], report: Report
    ) -> None:
        self.twins, self.reading, self.forms, self.report = twins, reading, forms, report
        self.keras, self.torch = map(effects.rehearsal_of, (twins.keras, twins.torch))
        self.case, self.links = twins.cases.for_training()[-1], LinkedWeights(reading)
        self.fed = twins.follower.fed(self.case.arrays)

    def compare(self, with_gradients: bool) -> None:
        """Enters the first difference that it finds, or why there is no telling."""
        if not self._effects_agree():
            return
        same_heads = not any(ours.head or theirs.head for ours, theirs in self.forms)
        for_keras, for_torch = self._cotangents() if with_gradients and same_heads else ([], [])
        expected = self.keras.backward(self.case.arrays, for_keras)
        actual = self.torch.backward(self.fed, for_torch)
        if not (expected.outputs and actual.outputs):
            self._skip("training mode", expected.failure or actual.failure)
        elif self._outputs_agree(expected, actual) and with_gradients:
            if failure := expected.failure or actual.failure:
                self._skip("gradients", failure)
            elif not same_heads:
                self._skip("gradients", "the two end in other heads")
            else:
                self._compare_gradients(expected, actual, for_keras)

    def _effects_agree(self) -> bool:
        """Random branches and state cannot be measured, only seen to be on one side alone."""
        twins = self.twins
        ours = effects.find(twins.keras, self.keras, twins.graph, self.case.arrays).notes
        theirs = effects.find(twins.torch, self.torch, self.reading.graph, self.fed).notes
        if ours and theirs:
            self._skip(
                "training mode", f"{ours[0].layer} and {theirs[0].layer} draw or keep values"
            )
        elif ours or theirs:
            message = (
                "In training it draws random numbers or keeps state, and the other model does not."
            )
            layers = (ours[0].layer, None) if ours else (None, theirs[0].layer)
            self._found(Cause.TRAINING_BRANCH, layers, message)
        return not (ours or theirs)

    def _cotangents(self) -> tuple[Cotangents, Cotangents]:
        random, for_keras = np.random.default_rng(0), Cotangents()
        for_torch: Cotangents = [None] * len(self.forms)
        outputs = self.twins.follower(self.case.arrays)
        rows = zip(self.case.outputs, outputs, self.forms, self.twins.output_places, strict=True)
        for y, other, (ours, theirs), place in rows:
            if y.dtype.kind != "f":
                for_keras.append(None)
                continue
            drawn = (COTANGENT_SIZE * random.normal(size=y.shape)).astype(np.float32)
            for_keras.append(drawn)
            moved = np.moveaxis(drawn, -1, 1) if theirs.channels_first else ours(drawn)
            for_torch[place] = moved.reshape(other.shape)
        return for_keras, for_torch

    def _outputs_agree(self, expected: Pass, actual: Pass) -> bool:
        if not len(expected.outputs) == len(actual.outputs) == len(self.forms):
            message = "In training, one of the two gives more outputs."
            self._found(Cause.TRAINING_BRANCH, (None, None), message)
            return False

        def of_keras(found: Pass) -> dict[Any, np.ndarray]:
            pairs = zip(self.forms, found.outputs, strict=False)
            return dict(enumerate(np.squeeze(form(y)) for (form, _), y in pairs))

        def rerun(nudge: gradients.Nudge) -> dict[Any, np.ndarray]:
            return of_keras(expected) | of_keras(
                self.keras.backward(self.case.arrays, [], (nudge,))
            )

        places = zip(self.forms, self.twins.output_places, strict=True)
        of_torch = dict(enumerate(np.squeeze(form(actual.outputs[at])) for (_, form), at in places))
        gaps = gradients.judge(of_torch, of_keras(expected), rerun).values()
        if errors := [gap.error for gap in gaps if not gap.ok]:
            message = "In training mode the two give other outputs, with every dropout keeping all."
            self._found(Cause.TRAINING_BRANCH, (None, None), message, max(errors))
        return not errors

    def _compare_gradients(self, expected: Pass, actual: Pass, cotangents: Cotangents) -> None:
        of_torch = self.links.of_torch(actual.gradients, mapping.gather_one)

        def of_keras(found: Pass) -> dict[Any, np.ndarray]:
            names = {w.root: w.root.locations[0].name for w in self.links.keras.values()}
            arrays = {w: found.gradients[n] for w, n in names.items() if n in found.gradients}
            return {link: g for link, g in self.links.of_keras(arrays).items() if link in of_torch}

        def rerun(nudge: gradients.Nudge) -> dict[Any, np.ndarray]:
            again = self.keras.backward(self.case.arrays, cotangents, (nudge,))
            return of_keras(expected) | of_keras(again)

        gaps = gradients.judge(of_torch, of_keras(expected), rerun)
        if wrong := [link for link, gap in gaps.items() if not gap.ok]:
            link = wrong[-1]  # where the backward pass meets it first
            pair = self.links.pairs[link]
            message = f"The same gradient at the outputs gives its {link.role} another gradient."
            layers = pair.keras.origin.name, pair.torch.origin.name
            self._found(Cause.CUSTOM_GRADIENT, layers, message, gaps[link].error)

    def _found(
        self,
        cause: Cause,
        layers: tuple[str | None, str | None],
        message: str,
        error: float = np.inf,
    ) -> None:
        size = error if np.isfinite(error) else None
        self.report.findings.append(
            Finding(Scope.TRAINING, cause, *layers, message, FIX, error=size)
        )

    def _skip(self, what: str, why: str) -> None:
        self.report.not_compared.append(f"{what}, since {why.rstrip('.')}")
