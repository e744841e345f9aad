"""Going down two aligned graphs, and comparing each pair of layers and the glue before it.

After each pair, PyTorch goes on from Keras's result, so one fault neither hides nor multiplies
the next.
"""

import dataclasses
from collections import ChainMap
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ports import tolerances
from ports.comparison.models import glue_causes, heads, layer_causes
from ports.comparison.models.arrangement import Arrangement, arrangements, as_torch_output
from ports.comparison.models.findings import Findings, Mismatch
from ports.comparison.models.matching import Matching
from ports.comparison.models.padding import Padding
from ports.comparison.models.pairs import LayerPair
from ports.comparison.models.sides import Sides
from ports.comparison.models.tensors import Arrays, Glue, GluePair, Tensors, array_of
from ports.errors import ModelError
from ports.frameworks.torch.evaluate import evaluate
from ports.graph.core import Node, Unsupported, Value
from ports.ops.norm import BatchNorm
from ports.report.causes import Cause, Scope
from ports.report.result import Finding, Layer
from ports.tolerances import relative_error

# What a layer may differ in and still be right, if the steps after it are folded into it.
FOLDING_CAUSES = (Cause.WEIGHTS, Cause.BIAS)
BY_HAND = "Compare the two by hand from the layer before to this one."


@dataclass
class Trial:
    """Two layers run on the same input. What could not be computed stays None."""

    inputs: Sides[np.ndarray] | None = None
    torch_result: np.ndarray | None = None
    error: float | None = None
    error_map: np.ndarray | None = None


@dataclass
class MaybeFolded:
    """A PyTorch layer whose weights differ, perhaps since a BatchNorm was folded into them."""

    result: np.ndarray
    findings: list[Finding]  # to withdraw if so
    index: int  # in `Walk.layers`


class Walk:
    def __init__(
        self,
        matching: Matching,
        inputs: Sides[list[np.ndarray]],
        findings: Findings,
        compares_glue: bool,
        padding: Padding | None,
    ) -> None:
        """Without `compares_glue`, only PyTorch's layers are run, each on Keras's input.

        What the glue gives at positions of `padding` is left out.
        """
        self.matching = matching
        self.findings = findings
        self.compares_glue = compares_glue
        alignment = matching.alignment
        anchors = alignment.keras + alignment.torch
        self.anchors = {anchor.node for anchor in anchors}
        self.unpaired = {anchor.node for anchor in anchors if anchor not in alignment.partners}
        # The nodes of a Keras graph are right even where it is not whole.
        trusted = None if compares_glue else {*self.anchors, *matching.graphs.keras.nodes}
        self.tensors = Tensors(matching.graphs, inputs, trusted, padding)
        self.layers: list[Layer] = []
        self.not_compared: list[str] = []
        self.maybe_folded: dict[Value, MaybeFolded] = {}  # by the layer's output

    def run(self, accept_logits: bool) -> None:
        """With `accept_logits`, a head that only one model has is no finding."""
        node_order = self.tensors.node_order
        for pair in sorted(self.matching.pairs, key=lambda pair: node_order[pair.torch]):
            self._compare_pair(pair)
        graphs = self.matching.graphs
        for keras, torch in zip(graphs.keras.outputs, graphs.torch.outputs, strict=False):
            try:
                self._compare_outputs(Sides(keras, torch), accept_logits)
            except ModelError:
                self.not_compared.append("the steps after the last layer, whose shapes differ")

    def _compare_pair(self, pair: LayerPair) -> None:
        if not pair.keras.inputs:
            self._compare_parameters(pair)
            return
        try:
            if self.compares_glue:
                self._compare_glue_and_layers(pair)
            else:
                self._compare_layers(pair, Arrangement(pair))
        except ModelError:
            self.not_compared.append(f"the steps before {pair.names.torch}, whose shapes differ")
            self._compare_layers(pair, Arrangement(pair))

    def _compare_parameters(self, pair: LayerPair) -> None:
        """For bare parameters, which take no input."""
        weights = pair.weights[0]
        if weights.keras and weights.fits:
            array = weights.to_torch(weights.keras.array)
            self.tensors.share(pair.keras.outputs[0], pair.torch.outputs[0], array)
        mismatches = [*layer_causes.of_settings(pair, None), *layer_causes.of_weights(pair)]
        self._record_layers(pair, mismatches, Trial())

    def _compare_glue_and_layers(self, pair: LayerPair) -> None:
        glue = self.tensors.glue_before(pair.keras.inputs[0], pair.torch.uses)
        arrangement = _best_arrangement(pair, Sides(glue.keras.result, glue.torch.result))
        glue.keras.result = arrangement.of_input(glue.keras.result)
        if pair.is_recurrent and arrangement.swaps_batch_and_steps:
            message = "PyTorch's layer runs along the batch, and takes the steps for samples."
            mismatch = Mismatch(Cause.BATCH_FIRST, message, pair.nodes, "Pass batch_first=True.")
            self.findings.add(mismatch, pair.nodes)
            self._compare_layers(pair, arrangement)
            return

        error_before = glue.error
        if error_before > tolerances.OUTPUTS:
            error_after = self._error_after_layers(pair, arrangement, glue.torch.arrays)
            if error_after <= tolerances.OUTPUTS:
                # The layer makes up for the difference, by its padding or in its weights.
                self._report_glue(glue, pair.nodes, error=0.0)
                mismatches = list(layer_causes.of_training_settings(pair))
                self._record_layers(pair, mismatches, Trial(error=error_after))
                self._share_results(pair, arrangement)
                return
        self._report_glue(glue, pair.nodes, error_before)
        if glue.keras.result.ndim == glue.torch.result.ndim:
            self.tensors.mark_compared(glue)
        self._compare_layers(pair, arrangement, glue.torch.arrays)

    def _keras_result(self, pair: LayerPair, arrangement: Arrangement) -> np.ndarray:
        return arrangement.of_output(self.tensors.keras[pair.keras.outputs[0]])

    def _error_after_layers(
        self, pair: LayerPair, arrangement: Arrangement, torch_arrays: Arrays
    ) -> float:
        """Where PyTorch's layer gets what its own glue gave."""
        try:
            actual = evaluate(pair.torch, torch_arrays)[0]
            return relative_error(actual, self._keras_result(pair, arrangement))
        except ModelError:
            return np.inf

    def _compare_layers(
        self, pair: LayerPair, arrangement: Arrangement, torch_arrays: Arrays | None = None
    ) -> None:
        """Both layers on Keras's input. `torch_arrays` hold any further inputs, such as a state."""
        # An RNN must get the steps where it looks for them, wherever the glue had put them.
        trial = self._try(
            pair, Arrangement(pair) if pair.is_recurrent else arrangement, torch_arrays
        )
        mismatches = [*layer_causes.of_settings(pair, trial.inputs), *layer_causes.of_weights(pair)]
        is_explained = any(mismatch.scope is Scope.INFERENCE for mismatch in mismatches)
        if trial.error is not None and trial.error > tolerances.OUTPUTS and not is_explained:
            message = "The two layers give other results on one input."
            mismatches.append(Mismatch(Cause.UNKNOWN, message, pair.nodes, BY_HAND))

        count_before = len(self.findings.found)
        self._record_layers(pair, mismatches, trial)
        added = self.findings.found[count_before:]
        faults = [finding for finding in added if finding.scope is Scope.INFERENCE]
        only_weights = faults and all(finding.cause in FOLDING_CAUSES for finding in faults)
        if only_weights and trial.torch_result is not None:
            layer = MaybeFolded(trial.torch_result, faults, index=len(self.layers) - 1)
            self.maybe_folded[pair.torch.outputs[0]] = layer
        self._share_results(pair, arrangement)

    def _try(self, pair: LayerPair, arrangement: Arrangement, torch_arrays: Arrays | None) -> Trial:
        node = pair.torch
        if torch_arrays is None:
            node, torch_arrays = dataclasses.replace(node, inputs=node.inputs[:1]), {}
        keras_input = array_of(pair.keras.inputs[0], self.tensors.keras)
        trial = Trial()
        with suppress(ModelError):  # Keras's tensor does not fit the layer
            trial.inputs = Sides(keras_input, arrangement.of_input(keras_input))
            known = ChainMap({node.inputs[0]: trial.inputs.torch}, torch_arrays)
            if all(value in known or value.constant is not None for value in node.uses):
                trial.torch_result = actual = evaluate(node, known)[0]
                expected = self._keras_result(pair, arrangement)
                trial.error = relative_error(actual, expected)
                if trial.error > tolerances.OUTPUTS:
                    trial.error_map = _error_map(actual, expected, pair.channel_axes.torch)
        return trial

    def _record_layers(self, pair: LayerPair, mismatches: list[Mismatch], trial: Trial) -> None:
        for mismatch in mismatches:
            self.findings.add(mismatch, pair.nodes, trial.error, trial.error_map)
        error = None if trial.error == np.inf else trial.error
        self.layers.append(Layer(*pair.names, error, kind=pair.keras.op.describe()))

    def _share_results(self, pair: LayerPair, arrangement: Arrangement) -> None:
        """Let PyTorch go on from Keras's result, and from its final states."""
        keras, torch = pair.keras.outputs, pair.torch.outputs
        self.tensors.share(keras[0], torch[0], self._keras_result(pair, arrangement))
        for keras_state, torch_state in zip(keras[1:], torch[1:], strict=False):
            self.tensors.share(keras_state, torch_state, self.tensors.keras[keras_state])

    def _compare_outputs(self, outputs: Sides[Value], accept_logits: bool) -> None:
        near = Sides(outputs.keras.node, outputs.torch.node)
        keras, torch = heads.before_squeeze(outputs.keras), heads.before_squeeze(outputs.torch)
        both_heads = Sides(heads.head_of(keras), heads.head_of(torch))
        # The outputs may agree all the same, where a step that changes nothing hides one head.
        if heads.differ_by_convention(both_heads) and not self._outputs_agree(outputs):
            if not accept_logits:
                nodes = Sides(keras.node, torch.node)
                mismatch = Mismatch(Cause.LOGITS, heads.describe(both_heads), nodes, heads.FIX)
                self.findings.add(mismatch, near)
            outputs = Sides(heads.without_head(keras), heads.without_head(torch))
        if self.compares_glue:
            glue = self._glue_before_outputs(outputs)
            self._report_glue(glue, near, glue.error)

    def _outputs_agree(self, outputs: Sides[Value]) -> bool:
        if not self.compares_glue:
            return False
        try:
            return self._glue_before_outputs(outputs).error <= tolerances.OUTPUTS
        except ModelError:
            return False

    def _glue_before_outputs(self, outputs: Sides[Value]) -> GluePair:
        glue = self.tensors.glue_before(outputs.keras, [outputs.torch])
        glue.keras.result = as_torch_output(glue.keras.result, glue.torch.result)
        return glue

    def _report_glue(self, glue: GluePair, near: Sides[Node | None], error: float) -> None:
        """Add the findings in the glue that leads to the nodes `near`."""
        unread = [
            f"the steps through {node.origin.name}: {node.op.reason}"
            for node in glue.keras.nodes + glue.torch.nodes
            if isinstance(node.op, Unsupported)
        ]
        if unread:
            self.not_compared += unread
            return

        mismatches = self._of_dropouts(glue)
        if error > tolerances.OUTPUTS:
            error = min(error, self._accept_if_folded(glue))
        if error > tolerances.OUTPUTS:
            mismatches += self._explain(glue)
        else:
            # A new BatchNorm does nothing until it is trained.
            norms = [node for node in self._unpaired_in(glue) if isinstance(node.op, BatchNorm)]
            mismatches += [_only_on_one_side(Cause.FROZEN, node, glue) for node in norms]
            if suspects := glue_causes.unlike_ops(glue):
                error = self.tensors.error_on_large_values(glue)
                if error > tolerances.PAIR_OUTPUTS:
                    mismatches += suspects

        # A mismatch that has a node is placed at the layer that the node follows.
        layers_before = Sides(
            self._layer_before(glue.keras) or near.keras,
            self._layer_before(glue.torch) or near.torch,
        )
        error_map = None
        if error > tolerances.OUTPUTS:
            error_map = _error_map(glue.torch.result, glue.keras.result, channel_axis=1)
        for mismatch in mismatches:
            place = layers_before if any(mismatch.nodes) else near
            self.findings.add(mismatch, place, error, error_map)

    def _of_dropouts(self, glue: GluePair) -> list[Mismatch]:
        mismatches = glue_causes.of_dropouts(glue)
        layers = {node.origin.layer for node in glue.keras.nodes}
        if layers.isdisjoint(self.matching.unread_in_training):
            return mismatches
        seen = [mismatch for mismatch in mismatches if mismatch.nodes.keras]
        if seen != mismatches:
            self.not_compared.append("dropout in Keras layers that take other steps in training")
        return seen

    def _unpaired_in(self, glue: GluePair) -> list[Node]:
        """An anchor that has no partner is run as part of the glue."""
        return [node for node in glue.keras.nodes + glue.torch.nodes if node in self.unpaired]

    def _explain(self, glue: GluePair) -> list[Mismatch]:
        """At least one mismatch, for glue whose results differ."""
        unpaired = self._unpaired_in(glue)
        mismatches = [_only_on_one_side(Cause.MISSING_LAYER, node, glue) for node in unpaired]
        mismatches += glue_causes.explain(glue, self.tensors)
        if mismatches:
            return mismatches
        message = "The steps up to here give other results"
        keras_shape, torch_shape = glue.keras.result.shape, glue.torch.result.shape
        if keras_shape != torch_shape:
            message += f": {keras_shape} and {torch_shape}"
        return [Mismatch(Cause.UNKNOWN, f"{message}.", fix=BY_HAND)]

    def _accept_if_folded(self, glue: GluePair) -> float:
        """Withdraw the findings of earlier layers whose other weights make up for this glue.

        Gives the error with those layers' own results, or infinity if they do not make up for it.
        """
        starts = [value for value in glue.torch.starts if value in self.maybe_folded]
        if not starts:
            return np.inf
        own_results = {value: self.maybe_folded[value].result for value in starts}
        result = self.tensors.rerun(glue.torch, starts=own_results)
        error = relative_error(result, glue.keras.result)
        if error > tolerances.OUTPUTS:
            return np.inf
        for value in starts:
            layer = self.maybe_folded[value]
            self.findings.withdraw(layer.findings)
            self.layers[layer.index] = dataclasses.replace(self.layers[layer.index], error=error)
        return error

    def _layer_before(self, glue: Glue) -> Node | None:
        """The latest anchor that feeds the glue."""
        sources = [value.node for value in glue.starts if value.node]
        node = max(sources, key=lambda source: self.tensors.node_order[source], default=None)
        while node and node not in self.anchors:
            node = next((value.node for value in node.inputs if value.node), None)
        return node


def _best_arrangement(pair: LayerPair, inputs: Sides[np.ndarray]) -> Arrangement:
    """The first that makes Keras's input PyTorch's, or else the one that comes closest."""
    errors = {}
    for arrangement in arrangements(pair, inputs):
        errors[arrangement] = relative_error(inputs.torch, arrangement.of_input(inputs.keras))
        if errors[arrangement] <= tolerances.OUTPUTS:
            return arrangement
    return min(errors, key=lambda arrangement: errors[arrangement])


def _only_on_one_side(cause: Cause, node: Node, glue: GluePair) -> Mismatch:
    if node in glue.keras.nodes:
        return Mismatch(cause, f"Only Keras has this {node.op.describe()}.", Sides(node, None))
    return Mismatch(cause, f"Only PyTorch has this {node.op.describe()}.", Sides(None, node))


def _error_map(actual: np.ndarray, expected: np.ndarray, channel_axis: int) -> np.ndarray | None:
    """The largest difference at each pixel, if these are images."""
    if actual.ndim != 4 or actual.shape != expected.shape:
        return None
    gaps = np.abs(actual - expected).max((0, channel_axis))
    return gaps if gaps.any() else None
