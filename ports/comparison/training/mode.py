"""Two models in training mode, by their own forward and backward passes. No optimizer is needed."""

import numpy as np

from ports.checking import effects, gradients
from ports.comparison.models.both import BothModels
from ports.comparison.models.matching import Matching
from ports.comparison.models.outputs import OutputAdapters
from ports.comparison.models.sides import Sides
from ports.comparison.training.paired_weights import PairedArrays, PairedWeights
from ports.frameworks.rehearsal import Cotangents, Pass
from ports.report.causes import Cause, Scope
from ports.report.result import Finding, Report, finite_or_none

COTANGENT_SIZE = 1e4  # so that a hook which clips gradients shows
FIX = "Make the two do the same in training."
NO_NAMES = Sides(None, None)


class TrainingMode:
    def __init__(
        self, models: BothModels, matching: Matching, adapters: list[OutputAdapters], report: Report
    ) -> None:
        """`adapters` are those that made the outputs agree in inference."""
        self.models = models
        self.graphs = matching.graphs
        self.weights = PairedWeights(matching)
        self.adapters = adapters
        self.report = report
        self.keras = effects.rehearsal_of(models.keras)
        self.torch = effects.rehearsal_of(models.torch)
        self.case = models.cases.for_training()[-1]
        self.inputs = Sides(self.case.arrays, models.follower.adapt_inputs(self.case.arrays))

    def compare(self, with_gradients: bool) -> None:
        """Add the first difference to the report, or why there is no telling."""
        if self._report_side_effects():
            return
        same_heads = not any(adapters.adds_head for adapters in self.adapters)
        cotangents = Sides(Cotangents(), Cotangents())
        if with_gradients and same_heads:
            cotangents = self._draw_cotangents()
        keras = self.keras.backward(self.inputs.keras, cotangents.keras)
        torch = self.torch.backward(self.inputs.torch, cotangents.torch)
        failure = keras.failure or torch.failure
        if not (keras.outputs and torch.outputs):
            self._skip("training mode", failure)
            return
        outputs_agree = self._compare_outputs(keras, torch)
        if not (outputs_agree and with_gradients):
            return
        if failure:
            self._skip("gradients", failure)
        elif not same_heads:
            self._skip("gradients", "the two end in other heads")
        else:
            self._compare_gradients(keras, torch, cotangents.keras)

    def _report_side_effects(self) -> bool:
        """Whether either has random branches or state, which can be seen but not measured."""
        models, graphs, inputs = self.models, self.graphs, self.inputs
        keras = effects.find(models.keras, self.keras, graphs.keras, inputs.keras).notes
        torch = effects.find(models.torch, self.torch, graphs.torch, inputs.torch).notes
        message = (
            "In training it draws random numbers or keeps state, and the other model does not."
        )
        if keras and torch:
            self._skip(
                "training mode", f"{keras[0].layer} and {torch[0].layer} draw or keep values"
            )
        elif keras:
            self._add_finding(Cause.TRAINING_BRANCH, message, Sides(keras[0].layer, None))
        elif torch:
            self._add_finding(Cause.TRAINING_BRANCH, message, Sides(None, torch[0].layer))
        return bool(keras or torch)

    def _draw_cotangents(self) -> Sides[Cotangents]:
        """The same random gradient at each output of both, in each one's layout and order."""
        random, follower = np.random.default_rng(0), self.models.follower
        for_keras: Cotangents = [None for _ in self.adapters]
        for_torch: Cotangents = [None for _ in self.adapters]
        torch_outputs = follower(self.inputs.keras)
        for index, (output, adapters) in enumerate(
            zip(self.case.outputs, self.adapters, strict=True)
        ):
            if output.dtype.kind != "f":
                continue
            drawn = (COTANGENT_SIZE * random.normal(size=output.shape)).astype(np.float32)
            for_keras[index] = drawn
            if adapters.follower.is_channels_first:
                moved = np.moveaxis(drawn, -1, 1)
            else:
                moved = adapters.leader(drawn)
            for_torch[follower.output_indices[index]] = moved.reshape(torch_outputs[index].shape)
        return Sides(for_keras, for_torch)

    def _compare_outputs(self, keras: Pass, torch: Pass) -> bool:
        """Whether they agree."""
        if not len(keras.outputs) == len(torch.outputs) == len(self.adapters):
            self._add_finding(
                Cause.TRAINING_BRANCH, "In training, one of the two gives more outputs."
            )
            return False

        def adapted(keras_pass: Pass) -> dict[int, np.ndarray]:
            outputs = enumerate(zip(self.adapters, keras_pass.outputs, strict=False))
            return {i: np.squeeze(adapters.leader(output)) for i, (adapters, output) in outputs}

        def rerun(nudge: gradients.Nudge) -> dict[int, np.ndarray]:
            again = self.keras.backward(self.inputs.keras, [], (nudge,))
            return expected | adapted(again)  # a pass that fails gives nothing

        expected = adapted(keras)
        in_order = self.models.follower.in_leader_order(torch.outputs)
        actual = {i: np.squeeze(self.adapters[i].follower(y)) for i, y in enumerate(in_order)}
        gaps = gradients.judge(actual, expected, rerun)
        errors = [gap.error for gap in gaps.values() if not gap.ok]
        if errors:
            message = "In training mode the two give other outputs, with every dropout keeping all."
            self._add_finding(Cause.TRAINING_BRANCH, message, error=max(errors))
        return not errors

    def _compare_gradients(self, keras: Pass, torch: Pass, keras_cotangents: Cotangents) -> None:
        actual = self.weights.from_torch_gradients(torch.gradients)

        def also_in_torch(keras_pass: Pass) -> PairedArrays:
            paired = self._paired_gradients(keras_pass)
            return {pair: gradient for pair, gradient in paired.items() if pair in actual}

        def rerun(nudge: gradients.Nudge) -> PairedArrays:
            again = self.keras.backward(self.inputs.keras, keras_cotangents, (nudge,))
            return expected | also_in_torch(again)

        expected = also_in_torch(keras)
        gaps = gradients.judge(actual, expected, rerun)
        if wrong := [pair for pair, gap in gaps.items() if not gap.ok]:
            pair = wrong[-1]  # where the backward pass meets it first
            message = f"The same gradient at the outputs gives its {pair.role} another gradient."
            names = self.weights.layers[pair].names
            self._add_finding(Cause.CUSTOM_GRADIENT, message, names, gaps[pair].error)

    def _paired_gradients(self, keras_pass: Pass) -> PairedArrays:
        by_weight = {}
        for weight in self.weights.keras.values():
            name = weight.root.locations[0].name
            if name in keras_pass.gradients:
                by_weight[weight.root] = keras_pass.gradients[name]
        return self.weights.from_keras(by_weight)

    def _add_finding(
        self,
        cause: Cause,
        message: str,
        layers: Sides[str | None] = NO_NAMES,
        error: float | None = None,
    ) -> None:
        error = finite_or_none(error)
        finding = Finding(
            Scope.TRAINING, cause, layers.keras, layers.torch, message, FIX, error=error
        )
        self.report.findings.append(finding)

    def _skip(self, what: str, why: str) -> None:
        self.report.not_compared.append(f"{what}, since {why.rstrip('.')}")
