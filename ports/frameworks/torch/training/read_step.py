"""The whole of a training step as one graph, with every layer that it calls."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import nn

from ports.frameworks.torch import function_graph, read
from ports.frameworks.torch.copies import copy_sharing_parameters
from ports.frameworks.torch.events import Trace
from ports.frameworks.torch.names import has_own_forward
from ports.frameworks.torch.one_path import Path
from ports.frameworks.torch.run import Source
from ports.graph.core import Graph, Region, Unsupported, Value
from ports.graph.overlap import keeps_statistics
from ports.graph.signature import Signature
from ports.graph.training import UnportableError
from ports.ops.noise import Noise
from ports.ops.state import Update
from ports.report.causes import Cause

HELD = "held."  # what the names in the model begin with, while it is traced
OBSTACLES = (Cause.TRAINING_BRANCH, Cause.CUSTOM_GRADIENT, Cause.FROZEN_STATISTICS)


def read_step(
    step: Callable[..., Any], model: nn.Module, inputs: list[Value], title: str, written: Any
) -> Graph:
    """`step` takes a copy of the model, and a tensor for each of `inputs`."""

    def in_training(copied: nn.Module, *tensors: Any) -> Any:
        # The tracer sets the mode for the sake of stock layers. The author's code always trains.
        for ours, trains in zip(copied.modules(), modes, strict=True):
            if trains is not None:
                ours.training = trains
        return step(copied, *tensors)

    trained = copy_sharing_parameters(model).train()
    modes = [m.training if has_own_forward(m) and m._modules else None for m in trained.modules()]
    modes[0] = True
    source = function_graph.as_source(in_training, inputs, written, model)
    with function_graph.reading(title):
        path = Path.first(source, function_graph.attempts(inputs))
        if decision := next((each for each in path.decisions if not each.condition), None):
            raise UnportableError(f"{title} branches on values, at {decision.place}")
        graph = read.from_trace(path.tracing, path.trace, StepReader)
    _refuse_inexact(graph, title)
    for weight in dict.fromkeys(weight.root for weight in graph.weights()):
        places = weight.locations
        weight.locations = tuple(dataclasses.replace(at, name=_own(at.name)) for at in places)
    for node in graph.all_nodes():
        if isinstance(node.op, Noise):
            node.op = dataclasses.replace(node.op, always=False)
    function_graph.finish(graph, inputs)
    return graph


def _own(name: str) -> str:
    return name.removeprefix(HELD)


def _refuse_inexact(graph: Graph, title: str) -> None:
    for node in graph.all_nodes():
        if isinstance(node.op, Unsupported):
            raise UnportableError(
                f"{title} has no port at {_own(node.origin.name)}: {node.op.reason}"
            )
    if note := next((note for note in graph.notes if note.cause in OBSTACLES), None):
        raise UnportableError(f"{title} trains otherwise at {_own(note.layer)} ({note.cause})")


class StepReader(read.Reader):
    def __init__(self, source: Source, signature: Signature, *traces: Trace) -> None:
        super().__init__(source, signature, *traces)
        # A penalty on a layer's weights does not tie them to anything.
        self.tied = read.tied_parameters([e for e in traces[0].events if e.origin.layer])

    def _prune(self, updates: list[Update]) -> None:
        """A layer that the loss does not depend on still updates its statistics."""
        graph = self.graph
        for node in reversed([*filter(keeps_statistics, graph.nodes)]):
            if node.outputs[0] not in Region(graph.nodes, []).needs(graph.outputs):
                graph.outputs.append(node.outputs[0])
        super()._prune(updates)

    def _note_weights(self) -> None:
        """It may use a weight both in its layer and bare."""
