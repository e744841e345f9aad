"""Going down two aligned graphs. Each PyTorch step starts from Keras's values, so that one fault
neither hides nor multiplies the next."""

import contextlib
import dataclasses
from collections import ChainMap
from typing import Any

import numpy as np

from ports import tolerances
from ports.comparison import glue_causes, layer_causes
from ports.comparison.align import Alignment
from ports.comparison.arrangement import Arrangement, Pair, arrangements, as_output
from ports.comparison.findings import Cause, Findings
from ports.comparison.glue_causes import Glue
from ports.comparison.heads import logits_cause
from ports.frameworks.torch.evaluate import evaluate
from ports.graph.core import SIZE, Graph, Node, Unsupported, Value
from ports.ops.norm import BatchNorm
from ports.ops.recurrent import Recurrent
from ports.ops.sizes import Length
from ports.report.result import Layer

# What PyTorch raises where a tensor from the other model does not fit.
MISFITS = (RuntimeError, ValueError, IndexError)
UNKNOWN = "Compare the two by hand from the layer before to this one."
LOUD = 12  # a size at which activations that agree near zero, as relu and relu6 do, part


def distance(actual: np.ndarray, expected: np.ndarray) -> float:
    return tolerances.relative_error(actual, expected)


class Walk:
    def __init__(
        self,
        graphs: tuple[Graph, Graph],
        alignment: Alignment,
        findings: Findings,
        glue_is_read: bool,
    ) -> None:
        self.graphs, self.alignment, self.findings = graphs, alignment, findings
        self.glue_is_read = glue_is_read
        self.layers: list[Layer] = []
        self.not_compared: list[str] = []
        self.keras: dict[Value, Any] = {}
        self.torch: dict[Value, Any] = {}  # Keras's values at the inputs and after aligned layers
        self.partners: dict[Value, Value] = {}  # for those, from Keras's to PyTorch's
        # At the inputs of aligned layers. They serve where both sides pass through them again.
        self.settled: dict[tuple[Value, Value], np.ndarray] = {}
        self.latest: dict[Value, Any] = {}
        self.places = {node: place for graph in graphs for place, node in enumerate(graph.nodes)}
        self.anchors = {anchor.node for anchor in (*alignment.keras, *alignment.torch)}
        self.lone = {
            a.node for a in (*alignment.keras, *alignment.torch) if a not in alignment.partners
        }

    def run(
        self, pairs: list[Pair], inputs: tuple[list[np.ndarray], list[np.ndarray]], logits: bool
    ) -> None:
        keras, torch = self.graphs
        self.keras |= zip(keras.inputs, inputs[0], strict=True)
        self.torch |= zip(torch.inputs, inputs[1], strict=True)
        self.partners |= zip(keras.inputs, torch.inputs, strict=True)
        self._compute(keras.nodes, self.keras)
        for pair in sorted(pairs, key=lambda pair: self.places[pair.torch]):
            try:
                self._compare_layer(pair)
            except MISFITS:
                self._compare_alone(pair)
        for ours, theirs in zip(keras.outputs, torch.outputs, strict=False):
            try:
                self._compare_output(ours, theirs, logits)
            except MISFITS:
                self.not_compared.append("the steps after the last layer, whose shapes differ")

    def _compute(self, nodes: list[Node], arrays: Any, replaced: Any = None) -> None:
        for node in nodes:
            if isinstance(node.op, Unsupported) or (
                not self.glue_is_read and node not in self.anchors
            ):
                arrays.update((value, self._stand_in(value)) for value in node.outputs)
            else:
                arrays.update(
                    zip(
                        node.outputs,
                        evaluate((replaced or {}).get(node, node), arrays),
                        strict=True,
                    )
                )

    def _stand_in(self, value: Value) -> Any:
        """For what cannot be computed: the layers after it can still be tried on something."""
        batch = len(self.keras[self.graphs[0].inputs[0]])
        shape = [size or (16 if axis else batch) for axis, size in enumerate(value.shape)]
        values = np.random.default_rng(0).normal(size=shape)
        return (
            batch
            if value.dtype == SIZE
            else (values if value.dtype == "float32" else values > 0).astype(value.dtype)
        )

    def _back(self, ends: list[Value], stops: Any, known: Any) -> tuple[list[Node], list[Value]]:
        """The nodes that compute `ends` from `stops`, and the stops that their data comes from."""
        nodes, starts, pending, seen = set(), [], list(ends), set(ends)
        while pending:
            if (value := pending.pop()) in stops:
                starts.append(value)
            elif node := value.node:
                nodes.add(node)
                measured = isinstance(node.op, Length) and node.inputs[0] in known
                pending += (fresh := [v for v in node.uses if v not in seen and not measured])
                seen.update(fresh)
        return sorted(nodes, key=self.places.__getitem__), starts

    def _glues(
        self, ours: list[Value], theirs: list[Value]
    ) -> tuple[Glue, Glue, dict[Value, Value]]:
        """Both sides' steps to these values, the first of which is the result."""
        usable = dict(self.settled)
        while True:
            stops = [
                ChainMap(dict.fromkeys(pair[side] for pair in usable), shared)
                for side, shared in enumerate((self.partners, self.torch))
            ]
            keras_nodes, keras_starts = self._back(ours[:1], stops[0], self.keras)
            torch_starts = self._back(theirs[:1], stops[1], ChainMap(self.latest, self.torch))[1]
            met = [p for p in usable if p[0] in keras_starts or p[1] in torch_starts]
            one_sided = [p for p in met if not (p[0] in keras_starts and p[1] in torch_starts)]
            if not one_sided:
                break
            usable = {pair: array for pair, array in usable.items() if pair not in one_sided}
        shared = {pair[1]: usable[pair] for pair in met}
        arrays: Any = ChainMap({}, shared, self.torch, self.latest)
        nodes = self._back(theirs, ChainMap(shared, self.torch), ChainMap(self.latest, self.torch))[
            0
        ]
        self._compute(nodes, arrays)
        self.latest |= arrays.maps[0]
        result = arrays[theirs[0]] if theirs[0].constant is None else theirs[0].constant
        expected = self.keras[ours[0]] if ours[0].constant is None else ours[0].constant
        keras, torch = (
            Glue(keras_nodes, keras_starts, self.keras, expected),
            Glue(nodes, torch_starts, arrays, result),
        )
        return keras, torch, self.partners | dict(met)

    def _compare_layer(self, pair: Pair) -> None:
        if not pair.keras.inputs or not self.glue_is_read:
            return self._compare_alone(pair)
        keras, torch, partners = self._glues(pair.keras.uses, pair.torch.uses)
        given, recurrent = keras.result, isinstance(pair.keras.op, Recurrent)
        options = list(arrangements(pair, given, torch.result, pair.is_pointwise or recurrent))
        way = min(options, key=lambda way: distance(torch.result, way.apply(given, True)))
        keras.result, near = way.apply(given, True), (pair.keras, pair.torch)
        entering = distance(torch.result, keras.result)
        if recurrent and way.places == (1, 0):
            message = "PyTorch's layer runs along the batch, and takes the steps for samples."
            self.findings.add(Cause("batch_first", message, *near, "Pass batch_first=True."), near)
            torch.result = torch.result.swapaxes(0, 1)
            return self._compare_alone(pair, way)

        expected = way.apply(self.keras[pair.keras.outputs[0]], False)
        if entering > tolerances.OUTPUTS:
            with contextlib.suppress(*MISFITS):  # the layer may make up for it, as by its padding
                if (
                    error := distance(evaluate(pair.torch, torch.arrays)[0], expected)
                ) <= tolerances.OUTPUTS:
                    self._report_glue(keras, torch, partners, near, 0.0)
                    return self._finish(
                        pair,
                        way,
                        error,
                        [
                            c
                            for c in layer_causes.of_settings(pair, None)
                            if c.slug in ("frozen", "momentum")
                        ],
                    )
        self._report_glue(keras, torch, partners, near, entering)
        if keras.result.shape == torch.result.shape or keras.result.ndim == torch.result.ndim:
            self.settled[pair.keras.inputs[0], pair.torch.inputs[0]] = keras.result
        self._compare_alone(pair, way, torch.arrays)

    def _compare_alone(
        self, pair: Pair, way: Arrangement | None = None, arrays: Any = None
    ) -> None:
        """The two layers on Keras's input."""
        error, inputs, where = None, None, None
        if not pair.keras.inputs:
            link = pair.links[0]
            if link.keras and link.fits:
                self.torch[pair.torch.outputs[0]] = link.to_torch(link.keras.array)
                self.partners[pair.keras.outputs[0]] = pair.torch.outputs[0]
        else:
            x = pair.keras.inputs[0]
            given, way = (
                self.keras[x] if x.constant is None else x.constant,
                way or Arrangement(pair),
            )
            plain = (
                dataclasses.replace(way, places=None, shape=None)
                if isinstance(pair.keras.op, Recurrent)
                else way
            )
            with contextlib.suppress(*MISFITS, KeyError):
                inputs = given, plain.apply(given, True)
                alone = (
                    pair.torch
                    if arrays
                    else dataclasses.replace(pair.torch, inputs=pair.torch.inputs[:1])
                )
                actual = evaluate(alone, ChainMap({pair.torch.inputs[0]: inputs[1]}, arrays or {}))[
                    0
                ]
                expected = plain.apply(self.keras[pair.keras.outputs[0]], False)
                error, where = (
                    distance(actual, expected),
                    _where(actual, expected, pair.channels[1]),
                )
        causes = [*layer_causes.of_settings(pair, inputs), *layer_causes.of_weights(pair)]
        if (
            error
            and error > tolerances.OUTPUTS
            and all(c.slug in ("frozen", "momentum", "dropout") for c in causes)
        ):
            causes.append(
                Cause(
                    "unknown",
                    "The two layers give other results on one input.",
                    pair.keras,
                    pair.torch,
                    UNKNOWN,
                )
            )
        self._finish(pair, way, error, causes, where)

    def _finish(
        self,
        pair: Pair,
        way: Arrangement | None,
        error: float | None,
        causes: list[Cause],
        where: Any = None,
    ) -> None:
        for cause in causes:
            self.findings.add(cause, (pair.keras, pair.torch), error, where)
        finite = error if error is not None and np.isfinite(error) else None
        self.layers.append(
            Layer(
                pair.keras.origin.name, pair.torch.origin.name, finite, type(pair.keras.op).__name__
            )
        )
        for place, (ours, theirs) in enumerate(
            zip(pair.keras.outputs, pair.torch.outputs, strict=False)
        ):
            if way:
                self.torch[theirs] = (
                    self.keras[ours] if place else way.apply(self.keras[ours], False)
                )
                self.partners[ours] = theirs

    def _compare_output(self, ours: Value, theirs: Value, logits: bool) -> None:
        near = ours.node, theirs.node
        if head := logits_cause(ours, theirs):
            cause, ours, theirs = head
            if not logits:
                self.findings.add(cause, near)
        if self.glue_is_read:
            keras, torch, partners = self._glues([ours], [theirs])
            keras.result = as_output(keras.result, torch.result)
            self._report_glue(keras, torch, partners, near, distance(torch.result, keras.result))

    def _report_glue(
        self, keras: Glue, torch: Glue, partners: dict[Value, Value], near: Any, error: float
    ) -> None:
        # What is missing is placed at the layer that it should follow.
        after = self._layer_before(keras) or near[0], self._layer_before(torch) or near[1]
        for cause in glue_causes.dropouts(keras, torch):
            self.findings.add(cause, after)
        nodes = *keras.nodes, *torch.nodes
        unread = [
            f"the steps through {n.origin.name}: {n.op.reason}"
            for n in nodes
            if isinstance(n.op, Unsupported)
        ]
        if unread:
            self.not_compared += unread
            return
        lone = [node for node in nodes if node in self.lone]
        causes = [_alone(node, node in keras.nodes) for node in lone]
        if error <= tolerances.OUTPUTS:
            # An untrained BatchNorm does nothing until it is trained.
            pairs = zip(causes, lone, strict=True)
            causes = [
                dataclasses.replace(c, slug="frozen")
                for c, n in pairs
                if isinstance(n.op, BatchNorm)
            ]
            if quiet := glue_causes.unlike_ops(keras, torch):
                error = self._when_loud(keras, torch, partners)
                causes += quiet if error > tolerances.PAIR_OUTPUTS else []
        else:

            def rerun(node: Node, changed: Node) -> np.ndarray:
                arrays: Any = ChainMap({}, torch.arrays)
                self._compute(torch.nodes, arrays, {node: changed})
                return arrays[next(v for v in arrays.maps[0] if torch.arrays[v] is torch.result)]

            causes += glue_causes.explain(keras, torch, partners, rerun)
            shapes = f": {keras.result.shape} and {torch.result.shape}" * (
                keras.result.shape != torch.result.shape
            )
            causes = causes or [
                Cause("unknown", f"The steps up to here give other results{shapes}.", fix=UNKNOWN)
            ]
        for cause in causes:
            place = after if cause.keras or cause.torch else near
            self.findings.add(cause, place, error, _where(torch.result, keras.result, 1))

    def _layer_before(self, glue: Glue) -> Node | None:
        made = (value.node for value in glue.starts if value.node)
        node = max(made, key=self.places.__getitem__, default=None)
        while node and node not in self.anchors:
            node = next((value.node for value in node.inputs if value.node), None)
        return node

    def _when_loud(self, keras: Glue, torch: Glue, partners: dict[Value, Value]) -> float:
        """How far apart the two sides' steps are on large values of both signs, in any order."""
        starts = [v for v in keras.starts if v.dtype == "float32" and partners[v] in torch.starts]

        def loud(value: Value, array: np.ndarray) -> np.ndarray:
            # A function of each value alone, so that it is the same in either layout.
            array = array / (float(self.keras[value].std()) or 1)
            return LOUD * (np.sin(100 * array) if value in self.partners else array)

        results = []
        for glue, own in ((keras, starts), (torch, [partners[value] for value in starts])):
            changed = {b: loud(a, glue.arrays[b]) for a, b in zip(starts, own, strict=True)}
            arrays: Any = ChainMap(changed, glue.arrays)
            self._compute(glue.nodes, arrays)
            last = glue.nodes[-1].outputs[0] if glue.nodes else glue.starts[0]
            results.append(np.sort(arrays[last], None))
        return distance(*results) if results[0].shape == results[1].shape else 0.0


def _alone(node: Node, is_keras: bool) -> Cause:
    kind, side = type(node.op).__name__, "Keras" if is_keras else "PyTorch"
    return Cause(
        "missing_layer",
        f"Only {side} has this {kind}.",
        *((node, None) if is_keras else (None, node)),
    )


def _where(actual: np.ndarray, expected: np.ndarray, channels: int) -> np.ndarray | None:
    """For images, the largest difference at each pixel."""
    if (
        actual.ndim != 4
        or actual.shape != expected.shape
        or distance(actual, expected) <= tolerances.OUTPUTS
    ):
        return None
    return np.abs(actual - expected).max((0, channels))
