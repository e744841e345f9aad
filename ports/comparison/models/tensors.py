"""Computing the tensors of two aligned graphs.

The Keras graph is run whole. The PyTorch graph is run piece by piece, each piece starting from
Keras's tensors, so that an early fault does not spoil what comes after it.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from types import UnionType
from typing import NamedTuple

import numpy as np

from ports import tolerances
from ports.comparison.models.padding import Padding
from ports.comparison.models.sides import Sides
from ports.frameworks.torch.evaluate import evaluate
from ports.graph.core import SIZE, Graph, Node, Op, Unsupported, Value
from ports.ops.sizes import Create, Length

LARGE = 12  # a size at which activations that agree near zero, as relu and relu6 do, differ
STAND_IN_LENGTH = 16

Arrays = MutableMapping[Value, np.ndarray]  # a value of dtype SIZE has an int


@dataclass
class Glue:
    """One graph's nodes from values that both graphs share up to a layer's input, or an output."""

    nodes: list[Node]
    starts: list[Value]
    end: Value
    arrays: Arrays
    result: np.ndarray  # the array at `end`, which the walk then rearranges to PyTorch's layout

    def nodes_of(self, kind: type[Op] | UnionType) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.op, kind)]

    def input_of(self, node: Node) -> np.ndarray:
        return array_of(node.inputs[0], self.arrays)


@dataclass
class GluePair:
    """The glue that leads to the same place in both graphs."""

    keras: Glue
    torch: Glue
    partners: Mapping[Value, Value]  # PyTorch's value for each of Keras's starts

    @property
    def error(self) -> float:
        return tolerances.relative_error(self.torch.result, self.keras.result)

    def nodes_of(self, kind: type[Op] | UnionType) -> Sides[list[Node]]:
        return Sides(self.keras.nodes_of(kind), self.torch.nodes_of(kind))


class Subgraph(NamedTuple):
    nodes: list[Node]
    starts: list[Value]


class Counterpart(NamedTuple):
    """The PyTorch value that stands for a Keras value, and Keras's array in its layout."""

    value: Value
    array: np.ndarray


def array_of(value: Value, arrays: Arrays) -> np.ndarray:
    return arrays[value] if value.constant is None else value.constant


class Tensors:
    def __init__(
        self,
        graphs: Sides[Graph],
        inputs: Sides[list[np.ndarray]],
        runnable: set[Node] | None,
        padding: Padding | None,
    ) -> None:
        """If any nodes are named as `runnable`, the others give noise."""
        self.runnable = runnable
        self.padding, self.keras_inputs = padding, inputs.keras
        self.batch_size = len(inputs.keras[0])
        self.node_order = {node: i for graph in graphs for i, node in enumerate(graph.nodes)}
        self.keras: Arrays = dict(zip(graphs.keras.inputs, inputs.keras, strict=True))
        self._compute(graphs.keras.nodes, self.keras)
        # Keras's arrays for PyTorch's inputs, and for the results of its aligned layers.
        self.shared: Arrays = dict(zip(graphs.torch.inputs, inputs.torch, strict=True))
        self.partners = dict(zip(graphs.keras.inputs, graphs.torch.inputs, strict=True))
        # The ends of glue that has been compared. Later glue, such as a skip connection's, may
        # start there, and so does not report the same fault again.
        self.compared: dict[Value, Counterpart] = {}
        self.compared_in_torch: set[Value] = set()
        # What PyTorch's own nodes gave. Later nodes may ask for the sizes.
        self.computed: dict[Value, np.ndarray] = {}

    def share(self, keras: Value, torch: Value, array: np.ndarray) -> None:
        """From now on, PyTorch's value has this array of Keras's."""
        self.partners[keras] = torch
        self.shared[torch] = array

    def mark_compared(self, glue: GluePair) -> None:
        self.compared[glue.keras.end] = Counterpart(glue.torch.end, glue.keras.result)
        self.compared_in_torch.add(glue.torch.end)

    def glue_before(self, keras_end: Value, torch_ends: list[Value]) -> GluePair:
        """Run the glue up to these values. Only the first of PyTorch's is to be compared."""
        torch_end = torch_ends[0]
        in_keras, torch_starts, met = self._common_starts(keras_end, torch_end)
        at_starts = {counterpart.value: counterpart.array for counterpart in met.values()}
        in_torch = self._trace_back(torch_ends, lambda x: x in at_starts or x in self.shared)

        results: dict[Value, np.ndarray] = {}
        arrays = ChainMap(results, at_starts, self.shared, self.computed)
        self._compute(in_torch.nodes, arrays)
        self.computed |= results

        keras_result, torch_result = array_of(keras_end, self.keras), array_of(torch_end, arrays)
        torch_result = self.but_for_padding(keras_end, keras_result, torch_result)
        partners = {value: counterpart.value for value, counterpart in met.items()}
        return GluePair(
            Glue(in_keras.nodes, in_keras.starts, keras_end, self.keras, keras_result),
            Glue(in_torch.nodes, torch_starts, torch_end, arrays, torch_result),
            ChainMap(partners, self.partners),
        )

    def but_for_padding(self, value: Value, keras: np.ndarray, torch: np.ndarray) -> np.ndarray:
        """PyTorch's array for a value of Keras's, with Keras's numbers at padded positions."""
        if self.padding is None:
            return torch
        return self.padding.hidden(value, keras, torch, self.keras_inputs)

    def _common_starts(
        self, keras_end: Value, torch_end: Value
    ) -> tuple[Subgraph, list[Value], dict[Value, Counterpart]]:
        """Keras's glue, PyTorch's starts, and the ends of earlier glue at which both start.

        Where only one side comes by such an end, it goes on past it.
        """
        passed: set[Value] = set()

        def starts_in_keras(value: Value) -> bool:
            return value in self.partners or (value in self.compared and value not in passed)

        def starts_in_torch(value: Value) -> bool:
            return value in self.shared or (value in self.compared_in_torch and value not in passed)

        while True:
            in_keras = self._trace_back([keras_end], starts_in_keras)
            torch_starts = self._trace_back([torch_end], starts_in_torch).starts
            met = {
                value: self.compared[value]
                for value in in_keras.starts
                if value in self.compared
                and value not in passed
                and self.compared[value].value in torch_starts
            }
            on_both_sides = {*met, *(counterpart.value for counterpart in met.values())}
            one_sided = {
                value
                for value in (*in_keras.starts, *torch_starts)
                if not (value in on_both_sides or value in self.partners or value in self.shared)
            }
            if not one_sided:
                return in_keras, torch_starts, met
            passed |= one_sided

    def _trace_back(self, ends: list[Value], is_start: Callable[[Value], bool]) -> Subgraph:
        """The nodes that compute `ends`, and the starts that their data comes from."""
        nodes: set[Node] = set()
        starts: list[Value] = []
        pending, seen = list(ends), set(ends)
        known = ChainMap(self.keras, self.shared, self.computed)
        while pending:
            value = pending.pop()
            if is_start(value):
                starts.append(value)
            elif node := value.node:
                nodes.add(node)
                uses = node.uses
                if isinstance(node.op, Create | Length) and node.inputs[0] in known:
                    uses = uses[1:]  # of which it takes no values
                pending += [used for used in dict.fromkeys(uses) if used not in seen]
                seen.update(uses)
        return Subgraph(sorted(nodes, key=lambda node: self.node_order[node]), starts)

    def rerun(
        self,
        glue: Glue,
        *,
        starts: dict[Value, np.ndarray] | None = None,
        nodes: dict[Node, Node] | None = None,
    ) -> np.ndarray:
        """The glue's result with other arrays at some starts, or with some nodes replaced."""
        arrays = ChainMap(dict(starts or {}), glue.arrays)
        self._compute(glue.nodes, arrays, replaced=nodes)
        return array_of(glue.end, arrays)

    def error_on_large_values(self, glue: GluePair) -> float:
        """How far apart the two results are on large values of both signs, in whatever order."""
        keras_starts, torch_starts = {}, {}
        for value in glue.keras.starts:
            if value.dtype == "float32" and (partner := glue.partners[value]) in glue.torch.starts:
                keras_starts[value] = self._enlarged(glue.keras.arrays[value], value)
                torch_starts[partner] = self._enlarged(glue.torch.arrays[partner], value)
        keras = self.rerun(glue.keras, starts=keras_starts)
        torch = self.rerun(glue.torch, starts=torch_starts)
        torch = self.but_for_padding(glue.keras.end, keras, torch)
        if keras.size != torch.size:  # a layer's padding makes up for that
            return 0.0
        return tolerances.relative_error(np.sort(torch, None), np.sort(keras, None))

    def _enlarged(self, array: np.ndarray, keras_value: Value) -> np.ndarray:
        """A function of each number alone, so that it is the same in either layout."""
        array = array / (float(self.keras[keras_value].std()) or 1)
        if keras_value in self.partners:  # an input or a layer's result, which may be anything
            array = np.sin(100 * array)
        return LARGE * array

    def _compute(
        self, nodes: list[Node], arrays: Arrays, replaced: dict[Node, Node] | None = None
    ) -> None:
        """Run the nodes, and add their results to `arrays`."""
        replaced = replaced or {}
        for node in nodes:
            if self._can_run(node):
                results = evaluate(replaced.get(node, node), arrays)
            else:
                results = [self._stand_in(value) for value in node.outputs]
            arrays.update(zip(node.outputs, results, strict=True))

    def _can_run(self, node: Node) -> bool:
        if isinstance(node.op, Unsupported):
            return False
        return not self.runnable or node in self.runnable

    def _stand_in(self, value: Value) -> np.ndarray | int:
        """Noise for what cannot be computed, so that the layers after it can still be tried."""
        if value.dtype == SIZE:
            return self.batch_size
        shape = [size or STAND_IN_LENGTH for size in value.shape]
        if shape and not value.shape[0]:
            shape[0] = self.batch_size
        noise = np.random.default_rng(0).normal(size=shape)
        return (noise if value.dtype == "float32" else noise > 0).astype(value.dtype)
