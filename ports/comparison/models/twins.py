"""A Keras model and a PyTorch model, read, aligned, and able to take each other's weights."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ports import sources
from ports.checking.cases import Cases
from ports.checking.effects import stateless
from ports.codegen.plan import Plan
from ports.comparison.models import layer_causes, normal_form
from ports.comparison.models.align import Alignment, align
from ports.comparison.models.anchors import MAJOR
from ports.comparison.models.arrangement import Layouts, Pair
from ports.comparison.models.follower import Follower, unknown_inputs
from ports.errors import PortsError
from ports.framework import Framework
from ports.frameworks.keras.read import read_layers
from ports.frameworks.structures import flatten
from ports.frameworks.torch.read import read_one_path
from ports.frameworks.torch.run import Source as TorchSource
from ports.graph.core import Graph, Node, Value, Weight
from ports.graph.orders import channels_last, source_order
from ports.ops.recurrent import Recurrent
from ports.ops.shape import Transpose
from ports.ops.windows import ChannelOp
from ports.sources.given import Given
from ports.sources.reading import graph_of

NEUTRAL = {"bias": 0, "shift": 0, "scale": 1, "mean": 0, "variance": 1}


@dataclass
class Reading:
    """The PyTorch model at one size of input, beside the Keras model."""

    graph: Graph
    alignment: Alignment
    layouts: tuple[Layouts, Layouts]
    pairs: list[Pair]

    @property
    def weights_differ(self) -> bool:
        return any(cause for pair in self.pairs for cause in layer_causes.of_weights(pair))


class Twins:
    def __init__(
        self,
        keras: sources.Opened,
        torch: sources.Opened,
        given: Given,
        torch_first: bool,
        names: dict[str, str],
    ) -> None:
        self.opened, self.names = {Framework.KERAS: keras, Framework.TORCH: torch}, names
        self.unread: list[str] = []  # why a model's glue is not in its graph
        self.keras, given = _keras_source(keras, given, torch_first)
        with stateless(self.keras, given):
            try:
                self.graph = graph_of(self.keras, given)
            except PortsError as error:
                self.unread.append(error.args[0])
                self.graph = read_layers(self.keras)
        self.cases = Cases(self.keras, Plan(self.graph), given)
        normal_form.normalise(self.graph)
        self.torch = TorchSource(torch.model, unknown_inputs(self.keras))
        consumers = self.graph.consumers()
        images = [_is_image(value, consumers) for value in self.graph.inputs]
        self.follower = Follower(self.torch, self.cases, images, True, "The PyTorch model")
        self.follower.examine(self.cases)
        self.feeds, self.output_places = self.follower.feeds, self.follower.output_places

    def read(self, arrays: list[np.ndarray]) -> Reading:
        given = self.follower.fed(arrays)
        self.follower.describe_inputs([(None, *array.shape[1:]) for array in arrays])
        try:
            graph = graph_of(self.torch, Given(None, None))
        except PortsError as error:
            self.unread.append(error.args[0])
            graph = read_one_path(self.torch, given)
        if len(graph.outputs) == len(self.output_places):
            graph.outputs = [graph.outputs[place] for place in self.output_places]
        cells = Counter(
            n.op.directions
            for n in graph.nodes
            if isinstance(n.op, Recurrent) and n.inputs[0].shape[1] == 1
        )
        if max(cells.values(), default=0) > 1:
            self.unread.append("The PyTorch model steps a cell in a loop")
        normal_form.normalise(graph)
        normal_form.split_stacked(graph, self.graph)
        normal_form.split_stacked(self.graph, graph)
        back = (
            source_order(v.rank) if f.adds_channel else tuple(np.argsort(f.order))
            for v, f in zip(graph.inputs, self.feeds, strict=True)
        )
        layouts = (
            Layouts(
                {value: _image_order(value, self.graph) for value in self.graph.inputs},
                self.graph.consumers(),
            ),
            Layouts({}, graph.consumers()),
        )
        for ours, theirs, order in zip(self.graph.inputs, graph.inputs, back, strict=True):
            usual = layouts[0].inputs[ours] if ours.rank == theirs.rank else order
            layouts[1].inputs[theirs] = tuple(int(order[axis]) for axis in usual)
        alignment = align(self.graph, graph, self.names)
        return Reading(graph, alignment, layouts, [Pair(k, t, layouts) for k, t in alignment.pairs])

    def carry(self, reading: Reading, target: Framework) -> list[Weight]:
        """Fill the target's graph from the other, and give the weights that were filled."""
        filled = []
        for pair in (pair for pair in reading.pairs if pair.fits):
            for link in pair.links:
                ours, theirs = (
                    (link.torch, link.keras)
                    if target == Framework.TORCH
                    else (link.keras, link.torch)
                )
                if ours and not theirs:
                    filled.append(ours.fill(np.full_like(ours.array, NEUTRAL[link.role])))
                elif ours and theirs and link.fits:
                    filled.append(ours.fill(getattr(link, f"to_{target}")(theirs.array)))
        return list(dict.fromkeys(filled))

    @contextmanager
    def holding(self, weights: list[Weight], target: Framework) -> Iterator[None]:
        """The live target has these weights for a while, and then its own again."""
        source = self.keras if target == Framework.KERAS else self.torch
        restore = source.assign(weights)
        if target == Framework.KERAS:
            self.cases.forget()
        try:
            yield
        finally:
            restore()


def _keras_source(opened: sources.Opened, given: Given, torch_first: bool) -> tuple[Any, Given]:
    """The given inputs are in the first model's layout."""
    options = [given]
    if torch_first and given.specs:
        moved = given.moved(channels_last)
        options = (
            [moved, given] if any(v.rank > 3 for v in flatten(given.specs)) else [given, moved]
        )
    for option in options[:-1]:
        with suppress(PortsError):
            return sources.source_of(opened, option), option
    return sources.source_of(opened, options[-1]), options[-1]


def _first_channel_op(value: Value, consumers: dict[Value, list[Node]]) -> ChannelOp | None:
    while users := [
        node for node in consumers.get(value, ()) if node.outputs[0].rank == value.rank
    ]:
        if isinstance(users[0].op, ChannelOp):
            return users[0].op
        if isinstance(users[0].op, MAJOR | Transpose):
            break
        value = users[0].outputs[0]
    return None


def _is_image(value: Value, consumers: dict[Value, list[Node]]) -> bool:
    op = _first_channel_op(value, consumers)
    return op.channels_last if op else value.rank > 3


def _image_order(value: Value, graph: Graph) -> tuple[int, ...]:
    op = _first_channel_op(value, graph.consumers())
    return op.keras_order(value.rank) if op else source_order(value.rank)
