"""The tensors of two aligned graphs. PyTorch's steps start from Keras's values where they can."""

from collections import ChainMap
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np

from ports import tolerances
from ports.frameworks.torch.evaluate import evaluate
from ports.graph.core import SIZE, Graph, Node, Unsupported, Value
from ports.ops.sizes import Length

LOUD = 12  # a size at which activations that agree near zero, as relu and relu6 do, part
STAND_IN_LENGTH = 16


@dataclass
class Glue:
    """One side's steps, from values that both sides share to the input of a layer."""

    nodes: list[Node]
    starts: list[Value]
    arrays: Any  # by value
    end: Value
    result: np.ndarray  # as PyTorch has it

    def of(self, kind: Any) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.op, kind)]

    def input_of(self, node: Node) -> np.ndarray:
        return array_of(node.inputs[0], self.arrays)


def array_of(value: Value, arrays: Any) -> np.ndarray:
    return arrays[value] if value.constant is None else value.constant


class Tensors:
    def __init__(
        self, graphs: tuple[Graph, Graph], inputs: tuple[Any, Any], trusted: Container[Node] | None
    ) -> None:
        """Only the `trusted` nodes are run, if any are named. The others give noise."""
        keras, torch = graphs
        self.trusted, self.batch = trusted, len(inputs[0][0])
        self.places = {node: place for graph in graphs for place, node in enumerate(graph.nodes)}
        self.keras: dict[Value, Any] = dict(zip(keras.inputs, inputs[0], strict=True))
        self.compute(keras.nodes, self.keras)
        # Keras's arrays for PyTorch's inputs, and for the results of its aligned layers.
        self.shared: dict[Value, Any] = dict(zip(torch.inputs, inputs[1], strict=True))
        self.partners = dict(zip(keras.inputs, torch.inputs, strict=True))
        # The same at the inputs of aligned layers, for where both sides come by them again.
        self.settled: dict[Value, tuple[Value, np.ndarray]] = {}
        self.settled_in_torch: set[Value] = set()
        self.computed: dict[Value, Any] = {}  # PyTorch's own, which still give their sizes

    def share(self, ours: Value, theirs: Value, array: np.ndarray) -> None:
        self.partners[ours], self.shared[theirs] = theirs, array

    def settle(self, keras: Glue, torch: Glue) -> None:
        self.settled[keras.end] = torch.end, keras.result
        self.settled_in_torch.add(torch.end)

    def compute(self, nodes: list[Node], arrays: Any, replaced: Any = None) -> None:
        for node in nodes:
            if isinstance(node.op, Unsupported) or (self.trusted and node not in self.trusted):
                results = [*map(self._stand_in, node.outputs)]
            else:
                results = evaluate((replaced or {}).get(node, node), arrays)
            arrays.update(zip(node.outputs, results, strict=True))

    def _stand_in(self, value: Value) -> Any:
        """For what cannot be computed, so that the layers after it can still be tried."""
        if value.dtype == SIZE:
            return self.batch
        shape = [
            n or (STAND_IN_LENGTH if axis else self.batch) for axis, n in enumerate(value.shape)
        ]
        noise = np.random.default_rng(0).normal(size=shape)
        return (noise if value.dtype == "float32" else noise > 0).astype(value.dtype)

    def _back(
        self, ends: list[Value], *stops: Container[Value], past: Container[Value] = ()
    ) -> Any:
        """The nodes that compute `ends`, and the stops that their data comes from."""
        nodes, starts, pending, seen = set(), [], list(ends), set(ends)
        measurable = ChainMap(self.keras, self.shared, self.computed)
        while pending:
            value = pending.pop()
            if value in stops[0] or (value not in past and any(value in group for group in stops)):
                starts.append(value)
            elif node := value.node:
                nodes.add(node)
                if not (isinstance(node.op, Length) and node.inputs[0] in measurable):
                    pending += (v for v in dict.fromkeys(node.uses) if v not in seen)
                    seen.update(node.uses)
        return sorted(nodes, key=self.places.__getitem__), starts

    def glues(self, ours: Value, theirs: list[Value]) -> tuple[Glue, Glue, Any]:
        """Both sides' steps to these values, of which the first counts; and partners of starts."""
        past: set[Value] = set()
        while True:
            keras_nodes, keras_starts = self._back([ours], self.partners, self.settled, past=past)
            torch_starts = self._back(theirs[:1], self.shared, self.settled_in_torch, past=past)[1]
            met = {
                v: self.settled[v]
                for v in keras_starts
                if v in self.settled and v not in past and self.settled[v][0] in torch_starts
            }
            shared = dict(met.values())
            one_sided = {*keras_starts, *torch_starts} - {*met, *shared}
            one_sided = {v for v in one_sided if v not in self.partners and v not in self.shared}
            if not one_sided:
                break
            past |= one_sided
        arrays = ChainMap({}, shared, self.shared, self.computed)
        nodes = self._back(theirs, ChainMap(shared, self.shared))[0]
        self.compute(nodes, arrays)
        self.computed |= arrays.maps[0]
        keras = Glue(keras_nodes, keras_starts, self.keras, ours, array_of(ours, self.keras))
        torch = Glue(nodes, torch_starts, arrays, theirs[0], array_of(theirs[0], arrays))
        return (
            keras,
            torch,
            ChainMap({value: pair[0] for value, pair in met.items()}, self.partners),
        )

    def rerun(
        self, glue: Glue, starts: dict[Value, np.ndarray], nodes: dict[Node, Node]
    ) -> np.ndarray:
        """Its result with some starts or nodes replaced."""
        arrays = ChainMap(dict(starts), glue.arrays)
        self.compute(glue.nodes, arrays, nodes)
        return array_of(glue.end, arrays)

    def distance_when_loud(self, keras: Glue, torch: Glue, partners: Any) -> float:
        """How far apart the two are on large values of both signs, in whatever order."""
        starts = [v for v in keras.starts if v.dtype == "float32" and partners[v] in torch.starts]

        def loud(value: Value, array: np.ndarray) -> np.ndarray:
            # A function of each number alone, so that it is the same in either layout.
            array = array / (float(self.keras[value].std()) or 1)
            return LOUD * (np.sin(100 * array) if value in self.partners else array)

        ours = self.rerun(keras, {v: loud(v, keras.arrays[v]) for v in starts}, {})
        theirs = self.rerun(
            torch, {partners[v]: loud(v, torch.arrays[partners[v]]) for v in starts}, {}
        )
        if ours.size != theirs.size:  # a layer's padding makes up for that
            return 0.0
        return tolerances.relative_error(np.sort(theirs, None), np.sort(ours, None))
