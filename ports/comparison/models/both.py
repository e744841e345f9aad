"""A live Keras model and a live PyTorch model that run on the same inputs, and their graphs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ports import sources
from ports.checking.cases import Case, Cases
from ports.checking.effects import refuse_rare_updates, stateless
from ports.codegen.plan import Plan
from ports.comparison.models import bare_weights, normal_form
from ports.comparison.models.chance import leave_out_chance, unread_in_training
from ports.comparison.models.follower import Follower, unknown_inputs
from ports.comparison.models.layouts import Consumers, Layouts, first_channel_op
from ports.comparison.models.matching import Matching
from ports.comparison.models.roles import Roles
from ports.comparison.models.sides import Sides
from ports.errors import PortsError
from ports.framework import Framework
from ports.frameworks.adapter import TORCH
from ports.frameworks.keras.read import read_layers
from ports.frameworks.keras.run import Source as KerasSource
from ports.frameworks.replay import activated
from ports.frameworks.structures import flatten
from ports.frameworks.torch.read import read_one_path
from ports.frameworks.torch.run import Source as TorchSource
from ports.graph.core import Graph, Value, Weight
from ports.graph.orders import Order, channels_last, source_order
from ports.graph.text import has_text
from ports.ops.recurrent import Recurrent
from ports.sources.given import Given
from ports.sources.reading import graph_of


class OnlyOutputsError(Exception):
    """The models take or give text, so the PyTorch model cannot be read into a graph."""


class BothModels:
    """Whichever of the two is the port, Keras leads, since a Keras model knows its inputs."""

    def __init__(
        self,
        original: sources.Opened,
        port: sources.Opened,
        given: Given,
        layer_map: dict[str, str],
    ) -> None:
        """`given` is in the original's layout. `layer_map` is as in `align`."""
        self.port = port.framework
        self.opened = (
            Sides(port, original) if self.port is Framework.KERAS else Sides(original, port)
        )
        self.layer_map = layer_map
        self.unread_glue: list[str] = []  # why a graph holds only its model's layers

        self.keras, given = self._open_keras(given)
        self.keras_graph = self._read_keras(given)
        if has_text([*self.keras.inputs, *self.keras_graph.outputs]):
            raise OnlyOutputsError
        self.roles, torch_inputs = None, unknown_inputs(self.keras)
        if Roles.are_needed(self.opened.torch):
            self.roles = Roles(self.opened.torch, self.keras, self.keras_graph, given, layer_map)
            given = self.roles.given
            torch_inputs = {name: Value((None,), name=name) for name in self.roles.inputs.values()}
        self.padding = self.roles.padding if self.roles else None
        self.cases = Cases(self.keras, Plan(self.keras_graph), given)
        self.noisy_in_training = leave_out_chance(self.keras_graph)
        self.unread_in_training = unread_in_training(self.keras_graph)
        normal_form.close_branches(self.keras_graph)
        normal_form.normalise(self.keras_graph)

        self.torch = TORCH.source(self.opened.torch, torch_inputs, closes_axes=False)
        consumers = self.keras_graph.consumers()
        self.follower = Follower(
            self.torch,
            self.cases,
            title="The PyTorch model",
            are_images=[_is_image(value, consumers) for value in self.keras_graph.inputs],
            leader_is_channels_last=True,
        )
        if self.roles:
            self.roles.pair_outputs(self.follower, self.cases[0].arrays)
            ends = self.roles.inputs | self.roles.outputs
            self.layer_map = {name: layer_map[name] for name in layer_map if name not in ends}

    @property
    def sample(self) -> Case:
        """The ordinary inputs on which the layers are compared, with Keras's outputs."""
        return self.cases[1]

    def source(self, framework: Framework) -> KerasSource | TorchSource:
        return self.keras if framework is Framework.KERAS else self.torch

    def match(self, arrays: list[np.ndarray]) -> Matching:
        """Read the PyTorch model at the size of these inputs, and align it with the Keras model."""
        graphs = Sides(self.keras_graph, self._read_torch(arrays))
        bare_weights.make_alike(graphs)
        normal_form.split_query_key_value(graphs.torch, like=graphs.keras)
        normal_form.split_query_key_value(graphs.keras, like=graphs.torch)
        return Matching.of(graphs, self._layouts(graphs), self.layer_map, self.unread_in_training)

    @contextmanager
    def lending(self, weights: list[Weight], borrower: Framework) -> Iterator[None]:
        """The borrower's live model has these weights for a while, and then its own again."""
        restore = self.source(borrower).assign(weights)
        if borrower is Framework.KERAS:
            self.cases.forget()  # their outputs came from its own weights
        try:
            yield
        finally:
            restore()

    def _open_keras(self, given: Given) -> tuple[KerasSource, Given]:
        """The model, and the inputs in the layout that it takes."""
        if self.port is Framework.TORCH or not given.specs:
            return self._keras_source(given), given
        likelier, other = given, given.moved(channels_last)
        if any(value.rank > 3 for value in flatten(given.specs)):  # PyTorch's images
            likelier, other = other, likelier
        try:
            return self._keras_source(likelier), likelier
        except PortsError:
            return self._keras_source(other), other

    def _keras_source(self, given: Given) -> KerasSource:
        source = sources.source_of(self.opened.keras, given)
        assert isinstance(source, KerasSource)
        return source

    @activated(None)  # a replay would hide the draws from the reader
    def _read_keras(self, given: Given) -> Graph:
        with stateless(self.keras, given):
            try:
                graph = graph_of(self.keras, given)
            except PortsError as error:
                self.unread_glue.append(error.args[0])
                graph = read_layers(self.keras)
        refuse_rare_updates(graph.signature)
        return graph

    @activated(None)
    def _read_torch(self, arrays: list[np.ndarray]) -> Graph:
        torch_arrays = self.follower.adapt_inputs(arrays)
        self.follower.describe_inputs([(None, *array.shape[1:]) for array in arrays])
        try:
            graph = graph_of(self.torch, Given(None, None))
        except PortsError as error:
            self.unread_glue.append(error.args[0])
            graph = read_one_path(self.torch, torch_arrays)
        leave_out_chance(graph)
        graph.outputs = self.follower.in_leader_order(graph.outputs)
        if _steps_a_cell_in_a_loop(graph):
            self.unread_glue.append("The PyTorch model steps a cell in a loop")
        normal_form.normalise(graph)
        if normal_form.mark_rearranged_steps(graph, self.keras_graph):
            self.unread_glue.append("The PyTorch model rearranges the steps for a recurrent layer")
        return graph

    def _layouts(self, graphs: Sides[Graph]) -> Sides[Layouts]:
        keras = Layouts({}, graphs.keras.consumers())
        torch = Layouts({}, graphs.torch.consumers())
        inputs = zip(graphs.keras.inputs, graphs.torch.inputs, self.follower.adapters, strict=True)
        for keras_input, torch_input, adapter in inputs:
            keras.inputs[keras_input] = order = _input_order(keras_input, keras.consumers)
            if adapter.adds_channel:
                torch.inputs[torch_input] = source_order(torch_input.rank)
            else:
                torch.inputs[torch_input] = tuple(adapter.order.index(axis) for axis in order)
        return Sides(keras, torch)


def _steps_a_cell_in_a_loop(graph: Graph) -> bool:
    """Whether one recurrent layer is called several times, on one step each."""
    calls = Counter(
        node.op.directions
        for node in graph.nodes
        if isinstance(node.op, Recurrent) and node.inputs[0].shape[1] == 1
    )
    return any(count > 1 for count in calls.values())


def _is_image(value: Value, consumers: Consumers) -> bool:
    """Whether an input of the Keras model has channels, on its last axis."""
    op = first_channel_op(value, consumers)
    return op.channels_last if op else value.rank > 3


def _input_order(value: Value, consumers: Consumers) -> Order:
    op = first_channel_op(value, consumers)
    return op.keras_order(value.rank) if op else source_order(value.rank)
