"""Adding to the graph what a trace says about gradients."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from ports.errors import PortsError
from ports.frameworks.torch.events import Backward, Event, Ref
from ports.frameworks.torch.listener import IN_PLACE
from ports.frameworks.torch.modes import Steps
from ports.graph.core import Graph, Region, Value
from ports.ops.gradients import leave_unported, stopped, takes_gradient, with_gradient
from ports.ops.torch_call import TorchCall


@dataclass
class GradientReader:
    """It works on the tables of a `Reader`, and with two of its methods."""

    graph: Graph
    values: dict[Ref, Value]
    twins: dict[Any, Any]
    in_training: dict[tuple[Hashable, ...], Event]
    made: dict[Any, Any]
    value_of: Callable[[TorchCall, Ref, Ref], Value]
    read_all: Callable[[Steps, Steps, Steps], list[Any]]
    _unstopped: list[Ref] = field(default_factory=list)  # made in the block that is still open
    _takes_gradient: dict[Value, bool] = field(default_factory=dict)

    def follow(self, event: Event) -> None:
        """After the event was read."""
        call = TorchCall("gradient", {}, {}, event.origin, graph=self.graph, made=self.made)
        if event.has_unread_backward:
            leave_unported(self.graph, event.origin.name, "a backward function or a hook")
        # A block may have gradients in one mode only, as by `set_grad_enabled(self.training)`.
        if not (event.has_gradient or self.in_training.get(event.key, event).has_gradient):
            if not self._keeps_history(event):
                self._unstopped += (ref for ref in event.results if ref in self.values)
            elif _writes(event) and self._passes_a_gradient(event.refs[0]):
                leave_unported(self.graph, event.origin.name, "a change in place under no_grad")
            return
        for ref in self._unstopped:
            if self._passes_a_gradient(ref):
                self.values[ref] = stopped(call, self.values[ref])
        self._unstopped = []
        for backward, twin in zip(event.backwards, self.twins[event].backwards, strict=False):
            if backward.result in self.values:
                self._replace(call, backward, twin)

    def _passes_a_gradient(self, ref: Ref) -> bool:
        return ref in self.values and takes_gradient(self.values[ref], self._takes_gradient)

    def _keeps_history(self, event: Event) -> bool:
        """A tensor that is changed in place, or given back as it is, still passes its gradient."""
        first = next(iter(event.refs), None)
        if first is None or first.array is not None or first in self._unstopped:
            return False
        function = getattr(event.function, "__name__", "")
        return _writes(event) or function in ("contiguous", "to", "float", "type_as", "cpu")

    def _replace(self, call: TorchCall, backward: Backward, twin: Backward) -> None:
        y, outer_nodes = self.values[backward.result], self.graph.nodes
        self.graph.nodes = []
        upstream = self.values[backward.upstream] = Value(y.shape, y.dtype, examples=y.examples)
        self.twins[backward.upstream] = twin.upstream
        ours, theirs = (backward.events, backward.gradients), (twin.events, twin.gradients)
        try:
            refs = self.read_all(ours, theirs, ours)
            region = Region(self.graph.nodes, [self._value(call, ref) for ref in refs], [upstream])
        except PortsError:
            return
        finally:
            self.graph.nodes = outer_nodes
        inputs = [self._value(call, ref) for ref in backward.inputs]
        self.values[backward.result] = with_gradient(call, y, inputs, region) or y

    def _value(self, call: TorchCall, ref: Ref) -> Value:
        return self.value_of(call, ref, self.twins.get(ref, ref))


def _writes(event: Event) -> bool:
    function = getattr(event.function, "__name__", "")
    return event.name == "setitem" or bool(IN_PLACE.fullmatch(function))
