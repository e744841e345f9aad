"""Going down two aligned graphs, so that one fault neither hides nor multiplies the next."""

import contextlib
import dataclasses
from collections import ChainMap
from typing import Any

import numpy as np

from ports import tolerances
from ports.comparison.models import glue_causes, layer_causes
from ports.comparison.models.align import Alignment
from ports.comparison.models.arrangement import Arrangement, Pair, arrangements, as_output
from ports.comparison.models.findings import TRAINING_CAUSES, Findings, Mismatch
from ports.comparison.models.heads import logits_cause
from ports.comparison.models.tensors import Glue, Tensors, array_of
from ports.errors import ModelError
from ports.frameworks.torch.evaluate import evaluate
from ports.graph.core import Graph, Node, Unsupported, Value
from ports.ops.norm import BatchNorm
from ports.ops.recurrent import Recurrent
from ports.report.causes import Cause, Scope
from ports.report.result import Finding, Layer
from ports.tolerances import relative_error as distance

# What a layer may differ in and be right, if the steps after it are folded into it.
FOLDED_CAUSES = (Cause.WEIGHTS, Cause.BIAS)
BY_HAND = "Compare the two by hand from the layer before to this one."
ACROSS_THE_BATCH = "PyTorch's layer runs along the batch, and takes the steps for samples."


@dataclasses.dataclass
class OwnResult:
    """Of a PyTorch layer that has other weights."""

    array: np.ndarray
    findings: list[Finding]
    place: int  # among the layers


class Walk:
    def __init__(
        self,
        graphs: tuple[Graph, Graph],
        alignment: Alignment,
        inputs: tuple[Any, Any],
        findings: Findings,
        glue_is_read: bool,
    ) -> None:
        self.graphs, self.findings, self.glue_is_read = graphs, findings, glue_is_read
        anchors = *alignment.keras, *alignment.torch
        self.anchors = {anchor.node for anchor in anchors}
        self.lone = {anchor.node for anchor in anchors if anchor not in alignment.partners}
        self.tensors = Tensors(graphs, inputs, None if glue_is_read else self.anchors)
        self.layers: list[Layer] = []
        self.not_compared: list[str] = []
        self.maybe_folded: dict[Value, OwnResult] = {}

    def run(self, pairs: list[Pair], logits: bool) -> None:
        for pair in sorted(pairs, key=lambda pair: self.tensors.places[pair.torch]):
            if not pair.keras.inputs:
                self._compare_parameter(pair)
                continue
            try:
                self._compare_with_glue(pair) if self.glue_is_read else self._compare_alone(pair)
            except ModelError:
                self.not_compared.append(
                    f"the steps before {pair.torch.origin.name}, whose shapes differ"
                )
                self._compare_alone(pair)
        for ours, theirs in zip(*(graph.outputs for graph in self.graphs), strict=False):
            try:
                self._compare_output(ours, theirs, logits)
            except ModelError:
                self.not_compared.append("the steps after the last layer, whose shapes differ")

    def _compare_parameter(self, pair: Pair) -> None:
        link = pair.links[0]
        if link.keras and link.fits:
            array = link.to_torch(link.keras.array)
            self.tensors.share(pair.keras.outputs[0], pair.torch.outputs[0], array)
        self._enter(pair, [*layer_causes.of_settings(pair, None), *layer_causes.of_weights(pair)])

    def _compare_with_glue(self, pair: Pair) -> None:
        keras, torch, partners = self.tensors.glues(pair.keras.inputs[0], pair.torch.uses)
        near, recurrent = (pair.keras, pair.torch), isinstance(pair.keras.op, Recurrent)
        ways = arrangements(pair, keras.result, torch.result, pair.is_pointwise or recurrent)
        errors = {}
        for way in ways:
            errors[way] = distance(torch.result, way.apply(keras.result, True))
            if errors[way] <= tolerances.OUTPUTS:
                break
        way = min(errors, key=errors.__getitem__)
        keras.result = way.apply(keras.result, True)
        if recurrent and way.places == (1, 0):
            self.findings.add(
                Mismatch(Cause.BATCH_FIRST, ACROSS_THE_BATCH, *near, "Pass batch_first=True."), near
            )
            self._compare_alone(pair, way)
            return
        differs = errors[way] > tolerances.OUTPUTS
        if differs and (error := self._through(pair, way, torch)) <= tolerances.OUTPUTS:
            # The layer makes up for the difference, by its padding or in its weights.
            self._report_glue(keras, torch, partners, near, 0.0)
            self._enter(pair, list(layer_causes.in_training(pair)), error)
            self._hand_on(pair, way)
        else:
            self._report_glue(keras, torch, partners, near, errors[way])
            if keras.result.ndim == torch.result.ndim:
                self.tensors.settle(keras, torch)
            self._compare_alone(pair, way, torch.arrays)

    def _expected(self, pair: Pair, way: Arrangement) -> np.ndarray:
        return way.apply(self.tensors.keras[pair.keras.outputs[0]], False)

    def _through(self, pair: Pair, way: Arrangement, torch: Glue) -> float:
        """The error after the layer, where it gets what PyTorch's own steps give."""
        with contextlib.suppress(ModelError):
            return distance(evaluate(pair.torch, torch.arrays)[0], self._expected(pair, way))
        return np.inf

    def _compare_alone(
        self, pair: Pair, way: Arrangement | None = None, arrays: Any = None
    ) -> None:
        """Both layers on Keras's input. Without `arrays`, PyTorch's gets no initial state."""
        way = way or Arrangement(pair)
        plain = Arrangement(pair) if isinstance(pair.keras.op, Recurrent) else way
        node = (
            pair.torch if arrays else dataclasses.replace(pair.torch, inputs=pair.torch.inputs[:1])
        )
        given = array_of(pair.keras.inputs[0], self.tensors.keras)
        actual, error, inputs, where = None, None, None, None
        with contextlib.suppress(ModelError):  # Keras's tensor does not fit the layer
            inputs = given, plain.apply(given, True)
            known = ChainMap({node.inputs[0]: inputs[1]}, arrays or {})
            if all(value in known or value.constant is not None for value in node.uses):
                actual = evaluate(node, known)[0]
                error = distance(actual, expected := self._expected(pair, plain))
                where = _error_map(actual, expected, pair.channels[1], error)
        causes = [*layer_causes.of_settings(pair, inputs), *layer_causes.of_weights(pair)]
        if error and error > tolerances.OUTPUTS and all(c.cause in TRAINING_CAUSES for c in causes):
            message = "The two layers give other results on one input."
            causes.append(Mismatch(Cause.UNKNOWN, message, pair.keras, pair.torch, BY_HAND))
        earlier = len(self.findings.found)
        self._enter(pair, causes, error, where)
        found = [f for f in self.findings.found[earlier:] if f.scope == Scope.INFERENCE]
        if actual is not None and found and all(f.cause in FOLDED_CAUSES for f in found):
            own = OwnResult(actual, found, len(self.layers) - 1)
            self.maybe_folded[pair.torch.outputs[0]] = own
        self._hand_on(pair, way)

    def _enter(
        self, pair: Pair, causes: list[Mismatch], error: float | None = None, where: Any = None
    ) -> None:
        for cause in causes:
            self.findings.add(cause, (pair.keras, pair.torch), error, where)
        names, kind = (pair.keras.origin.name, pair.torch.origin.name), type(pair.keras.op).__name__
        self.layers.append(Layer(*names, None if error == np.inf else error, kind))

    def _hand_on(self, pair: Pair, way: Arrangement) -> None:
        """PyTorch goes on from Keras's results."""
        states = (self.tensors.keras[value] for value in pair.keras.outputs[1:])
        for row in zip(
            pair.keras.outputs,
            pair.torch.outputs,
            (self._expected(pair, way), *states),
            strict=False,
        ):
            self.tensors.share(*row)

    def _compare_output(self, ours: Value, theirs: Value, logits: bool) -> None:
        near = ours.node, theirs.node
        if (head := logits_cause(ours, theirs)) and not self._agree(ours, theirs):
            cause, ours, theirs = head
            if not logits:
                self.findings.add(cause, near)
        if self.glue_is_read:
            keras, torch, partners = self.tensors.glues(ours, [theirs])
            keras.result = as_output(keras.result, torch.result)
            self._report_glue(keras, torch, partners, near, distance(torch.result, keras.result))

    def _agree(self, ours: Value, theirs: Value) -> bool:
        """They may, where one has a step after its head that changes nothing."""
        if not self.glue_is_read:
            return False
        with contextlib.suppress(ModelError):
            keras, torch, _ = self.tensors.glues(ours, [theirs])
            error = distance(torch.result, as_output(keras.result, torch.result))
            return error <= tolerances.OUTPUTS
        return False

    def _report_glue(
        self, keras: Glue, torch: Glue, partners: Any, near: Any, error: float
    ) -> None:
        nodes = *keras.nodes, *torch.nodes
        unread = [(n.origin.name, n.op.reason) for n in nodes if isinstance(n.op, Unsupported)]
        if unread:
            self.not_compared += (f"the steps through {name}: {why}" for name, why in unread)
            return
        lone = [node for node in nodes if node in self.lone]
        causes = list(glue_causes.dropouts(keras, torch))
        if error > tolerances.OUTPUTS:
            error = min(error, self._error_if_folded(keras, torch))
        if error > tolerances.OUTPUTS:
            found = [_only(node, node in keras.nodes, Cause.MISSING_LAYER) for node in lone]
            found += glue_causes.explain(keras, torch, partners, self.tensors)
            shapes = keras.result.shape, torch.result.shape
            message = (
                "The steps up to here give other results"
                + f": {shapes[0]} and {shapes[1]}" * (shapes[0] != shapes[1])
            )
            causes += found or [Mismatch(Cause.UNKNOWN, f"{message}.", fix=BY_HAND)]
        else:
            # An untrained BatchNorm does nothing until it is trained.
            causes += (
                _only(n, n in keras.nodes, Cause.FROZEN)
                for n in lone
                if isinstance(n.op, BatchNorm)
            )
            if quiet := glue_causes.unlike_ops(keras, torch):
                error = self.tensors.distance_when_loud(keras, torch, partners)
                causes += quiet if error > tolerances.PAIR_OUTPUTS else []
        # What one side lacks is placed at the layer that it should follow.
        after = self._layer_before(keras) or near[0], self._layer_before(torch) or near[1]
        for cause in causes:
            where = _error_map(torch.result, keras.result, 1, error)
            self.findings.add(cause, after if cause.keras or cause.torch else near, error, where)

    def _error_if_folded(self, keras: Glue, torch: Glue) -> float:
        """Other weights are right where they make up for the steps after them, as for BatchNorm."""
        folded = {v: self.maybe_folded[v] for v in torch.starts if v in self.maybe_folded}
        if not folded:
            return np.inf
        starts = {value: own.array for value, own in folded.items()}
        error = distance(self.tensors.rerun(torch, starts, {}), keras.result)
        if error > tolerances.OUTPUTS:
            return np.inf
        for own in folded.values():
            self.findings.found[:] = (f for f in self.findings.found if f not in own.findings)
            self.layers[own.place] = dataclasses.replace(self.layers[own.place], error=error)
        return error

    def _layer_before(self, glue: Glue) -> Node | None:
        made = (value.node for value in glue.starts if value.node)
        node = max(made, key=self.tensors.places.__getitem__, default=None)
        while node and node not in self.anchors:
            node = next((value.node for value in node.inputs if value.node), None)
        return node


def _only(node: Node, in_keras: bool, slug: Cause) -> Mismatch:
    message = f"Only {'Keras' if in_keras else 'PyTorch'} has this {type(node.op).__name__}."
    return Mismatch(slug, message, node, None) if in_keras else Mismatch(slug, message, None, node)


def _error_map(actual: np.ndarray, expected: np.ndarray, channels: int, error: float) -> Any:
    """For images that differ, the largest difference at each pixel."""
    if actual.ndim == 4 and actual.shape == expected.shape and error > tolerances.OUTPUTS:
        gaps = np.abs(actual - expected).max((0, channels))
        return gaps if gaps.any() else None
    return None
