"""From traces of a live module to the graph.

The first trace gives the steps. A second, at other sizes, shows what is random and gives each axis
a second length. A third, in training mode, gives the dropout rates, and shows what else depends on
the mode.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from ports.errors import PortsError
from ports.frameworks.names import add_module_calls
from ports.frameworks.structures import flatten, mapped, output_keys
from ports.frameworks.torch.copies import on_the_cpu
from ports.frameworks.torch.events import Event, Ref, Trace, unread_state, walk
from ports.frameworks.torch.guards import Guards
from ports.frameworks.torch.lengths import Length, sample_of
from ports.frameworks.torch.modes import BY_HAND, MODAL, Steps, differences, settings, with_dropouts
from ports.frameworks.torch.names import ConstantNames
from ports.frameworks.torch.read_gradients import GradientReader
from ports.frameworks.torch.run import Source
from ports.frameworks.torch.selections import example_shape
from ports.frameworks.torch.trace import Memory, Tracer
from ports.frameworks.torch.trace_gradients import add_hooks
from ports.frameworks.torch.tracing import Tracing, UnfollowedError
from ports.graph.core import (
    SIZE,
    Graph,
    Note,
    Origin,
    Size,
    Unsupported,
    Value,
    Weight,
    signature_taking,
)
from ports.graph.formulas import UNKNOWN
from ports.graph.mapping import Location
from ports.graph.signature import FIX_THE_SIZE, Condition, Shapes, Signature
from ports.ops import complex_torch, sizes
from ports.ops.custom import Parameter
from ports.ops.gradients import leave_unported
from ports.ops.registry import TORCH_READERS, RefusedError
from ports.ops.scalars import as_size
from ports.ops.shape import reshaped
from ports.ops.state import Update, acting, add_state
from ports.ops.torch_call import TorchCall
from ports.report.causes import Cause


def read(source: Source, attempts: Iterable[Iterable[Shapes]], follows_loops: bool = True) -> Graph:
    """Each attempt is a series of shapes to begin with, best first."""
    tracing = Tracing(source, follows_loops=follows_loops)
    return from_trace(tracing, tracing.first(attempts), Reader)


def from_trace(tracing: Tracing, trace: Trace, reader: Callable[..., "Reader"]) -> Graph:
    source = tracing.source
    if tracing.signature.unfollowed:
        raise PortsError(tracing.signature.unfollowed, FIX_THE_SIZE)
    other = tracing.second(trace)
    training, branches = tracing.in_training(trace)
    add_hooks(training, trace)
    add_hooks(training, other)
    graph = reader(source, tracing.signature, trace, other, training).read()
    graph.signature.unread_state = unread_state(trace)
    for place in dict.fromkeys(branch.place for branch in branches):
        message = f"In training it branches on an open size, at {place}; the port does not."
        graph.notes.append(Note(Cause.TRAINING_BRANCH, source.name, message, BY_HAND))
    return graph


def read_signature(source: Source, attempts: Iterable[Iterable[Shapes]]) -> Signature:
    """Also for a model whose ops have no reader, or that branches on values."""
    tracing = Tracing(source, follows_values=True, follows_loops=False)
    try:
        tracing.signature.unread_state = unread_state(tracing.first(attempts))
    except UnfollowedError as error:
        tracing.signature.unfollowed = error.args[0]
    return tracing.signature


def read_one_path(source: Source, arrays: list[np.ndarray]) -> Graph:
    """For a model that cannot be read: the layers that it runs on these inputs. Its other steps
    may be wrong."""
    inference, training = (
        Tracer(on_the_cpu(source.model), mode, Memory(), Guards({}), True).run(arrays, source.call)
        for mode in (False, True)
    )
    return Reader(source, signature_taking(source.inputs), inference, inference, training).read()


class Reader:
    def __init__(
        self, source: Source, signature: Signature, trace: Trace, other: Trace, training: Trace
    ) -> None:
        self.source, self.trace, self.traces = source, trace, (trace, other, training)
        self.graph = Graph(source.name, inputs=source.inputs, signature=signature)
        self.second_lengths = other.guards.lengths
        self.seem_fixed: dict[Condition, None] = {}
        self.parameters = dict(source.model.named_parameters())
        self.in_training = {event.key: event for event in walk(training.events)}
        self.values = dict(zip(trace.inputs, source.inputs, strict=True))
        self.twins: dict[Any, Any] = dict(zip(trace.inputs, other.inputs, strict=True))
        self.made: dict[Any, Any] = {}
        self.constant_names = ConstantNames(source.model)
        self.size_values: dict[int, list[Value]] = {}  # one for each use of a Length, by its id
        self.place = ""  # of the event that is being read
        tables = self.graph, self.values, self.twins, self.in_training, self.made
        self.gradients = GradientReader(*tables, self._value, self._read_all)
        for ref, value in self.values.items():
            value.examples = ref.shape, self.twins[ref].shape
        self.tied = tied_parameters(trace.events)

    def _pair(self, events: list[Event], others: list[Event]) -> None:
        for event, other in zip([*events, None], [*others, None], strict=False):
            outlines = [e and (e.name, [len(r.shape) for r in e.results]) for e in (event, other)]
            if outlines[0] != outlines[1]:
                origin = next(e.origin for e in (event, other) if e)
                raise PortsError(
                    f"{origin.place}: {origin.name} takes other steps at another batch size, or "
                    "another size of an open axis. A port cannot follow that.",
                    FIX_THE_SIZE,
                )
            if event and other:
                self.twins[event] = other
                self.twins |= zip(event.results, other.results, strict=True)

    def read(self) -> Graph:
        graph, root = self.graph, Origin(self.source.name, "model", 0)
        updates = [*map(self._unchanged_state, self.trace.state)]
        results = self._read_all(*((trace.events, trace.results) for trace in self.traces))
        count = len(results) - len(updates)
        refs = [item for item in results[:count] if item is not None]
        if not refs or not all(isinstance(item, Ref) for item in refs):
            raise PortsError("The model must give tensors, alone or in tuples, lists and dicts.")
        call = TorchCall("output", {}, {}, root, graph=graph)
        graph.outputs = [self._value(call, ref, ref) for ref in refs]
        graph.output_keys = output_keys(self.trace.outputs)
        graph.input_keys = self.source.input_naming.names if self.source.takes_a_dict else None
        graph.note_output_types()
        for update, ref in zip(updates, results[count:], strict=True):
            update.new = self._value(call, ref, self.twins.get(ref, ref))
        updates = acting(graph, updates)
        self._prune(updates)
        add_state(graph, updates)
        add_module_calls(graph, self.trace.names, self._values_of)
        self._require_fixed()
        self._note_weights()
        return graph

    def _prune(self, updates: list[Update]) -> None:
        self.graph.prune([update.new for update in updates])

    def _unchanged_state(self, name: str) -> Update:
        model, (path, _, attribute) = self.source.model, name.rpartition(".")
        module = model.get_submodule(path)
        number = list(model.modules()).index(module)
        owner = Origin(path, type(module).__name__, number, named=False)
        array = model.get_buffer(name).detach().numpy().copy()
        update = Update.unchanged(Weight(attribute, array, False, None, (Location(name),)), owner)
        self.values[self.trace.state[name][0]] = update.old
        return update

    def _values_of(self, record: Ref | Length) -> list[Value]:
        if isinstance(record, Length):
            return self.size_values.get(id(record), [])
        return [self.values[record]] if record in self.values else []

    def _read_all(self, first: Steps, second: Steps, training: Steps) -> list[Any]:
        """Read the calls of the first trace, and give their results."""
        first, second = with_dropouts(first, training), with_dropouts(second, training)
        self._pair(first[0], second[0])
        for event in first[0]:
            self._read(event)
            self.gradients.follow(event)
        self.graph.notes += differences(first, training)
        return flatten(first[1])

    def _spec(self, ref: Ref) -> Value:
        examples = (
            example_shape(ref, self.trace.guards.lengths, turn=0),
            example_shape(self.twins.get(ref, ref), self.second_lengths, turn=1),
        )
        shape = tuple(a if a == b else None for a, b in zip(*examples, strict=True))
        for size, length, second in zip(ref.sizes, shape, examples[1], strict=True):
            if size.is_known and size.at(self.second_lengths) != second:
                self.seem_fixed.setdefault(Condition(UNKNOWN, "==", self.place))  # it misled us
            elif length is not None and size.constant is None:
                self.seem_fixed.setdefault(Condition.that(size, "==", length, self.place))
        return Value(shape, ref.dtype, examples=examples)

    def _require_fixed(self) -> None:
        """An axis with one length in both traces was read as fixed, so the port checks that."""
        signature = self.graph.signature
        for condition in self.seem_fixed:
            if not condition.formula.is_known:
                if not any(isinstance(node.op, Unsupported) for node in self.graph.nodes):
                    problem = f"{condition.place} makes an axis whose size a port cannot follow."
                    raise PortsError(problem, FIX_THE_SIZE)
            elif condition not in signature.conditions:
                signature.conditions.append(condition)
                signature.note_thresholds([condition], signature.lengths(self.trace.shapes))

    def _is_constant(self, ref: Ref) -> bool:
        other = self.twins.get(ref, ref).array
        if ref.array is None or other is None or ref.follows_sizes:
            return False
        return np.array_equal(ref.array, other, True)

    def _read(self, event: Event) -> None:
        if all(map(self._is_constant, event.results)):
            self.constant_names.follow(event)
            return
        if _changes_nothing(event) and event.refs[0] in self.values:
            self.values[event.results[0]] = self.values[event.refs[0]]
            return
        other, trained = self.twins[event], self.in_training.get(event.key, event)
        call = TorchCall(f"torch.{event.name}", {}, {}, event.origin, graph=self.graph)
        self.place = event.origin.place or event.origin.name
        call.results, call.made = [*map(self._spec, event.results)], self.made
        call.evaluate = lambda x: [_evaluate(event, x)]
        given = event.args, event.kwargs
        call.inference = mapped(
            lambda a, b: self._value(call, a, b), given, (other.args, other.kwargs)
        )
        args, kwargs = call.inference
        if MODAL.search(event.name):
            args = [*map(_unless_tensor, args, trained.args)]
            kwargs = {k: _unless_tensor(kwargs.get(k), v) for k, v in trained.kwargs.items()}
        try:
            if complex_torch.involves_complex(call, *args, **kwargs):
                results = complex_torch.read_complex(call, *args, **kwargs)
            elif event.name not in TORCH_READERS:
                raise RefusedError(f"it uses {event.name}, which has no port")
            else:
                results = TORCH_READERS[event.name](call, *args, **kwargs)
        except RefusedError as refusal:
            results = self._instead(event, trained, call, str(refusal))
        for place, (like, ref) in enumerate(zip(call.results, event.results, strict=True)):
            results[place].examples = results[place].examples or like.examples
            results[place] = _with_fixed_axes(call, results[place], like, ref)
        self.values.update(zip(event.results, results, strict=True))
        # An empty result means that an input is too short, unless it is empty for every input.
        pairs = zip(call.results, results, strict=True)
        compared = [like if 0 in like.shape else result for like, result in pairs]
        self.graph.layer_outputs[event.ordinal] = event.origin, compared

    def _instead(self, event: Event, trained: Event, call: TorchCall, why: str) -> list[Value]:
        """A function may still be read through the calls that it is made of."""
        if event.inner:
            start = len(self.graph.nodes)
            events = event, self.twins[event], trained
            refs = self._read_all(*((each.inner, each.inner_results) for each in events))
            known = event.name in TORCH_READERS
            if not (known and any(isinstance(n.op, Unsupported) for n in self.graph.nodes[start:])):
                return [self._value(call, ref, ref) for ref in refs]
        elif not MODAL.search(event.name) or settings(event) == settings(trained):
            # It takes a second to import what decomposition needs, and most models need none.
            from ports.frameworks.torch.decomposition.dispatch import decomposed

            try:
                return decomposed(call, event, self.twins[event])
            except RefusedError as refusal:
                if event.name not in TORCH_READERS and str(refusal) != why:
                    why = f"it uses {event.name}, and there {refusal}"
        tensors = [
            v for v in flatten(call.inference) if isinstance(v, Value) and v.constant is None
        ]
        return call.add_many(Unsupported(why), tensors, call.results)

    def _value(self, call: TorchCall, item: Any, other: Any) -> Any:
        if isinstance(item, Length):
            return self._size(call, item)
        if isinstance(item, int | float) and item != sample_of(other) and item == item:
            why = "it takes a number that changes from call to call"
            return call.add(Unsupported(why), shape=(), dtype=SIZE)
        if not isinstance(item, Ref):
            return str(item).removeprefix("torch.") if isinstance(item, torch.dtype) else item
        if item.stale:
            why = "it uses a tensor that was changed in place through another view of it"
            return call.add(Unsupported(why), shape=item.shape, dtype=item.dtype)
        if item.name in self.parameters and item.array is None:
            parameter = self.parameters[item.name]
            weight = call.whole(item.name, parameter.detach().numpy(), parameter.requires_grad)
            value = call.add(Parameter(weight), shape=item.shape, dtype=item.dtype)
        elif item in self.values and not self._is_constant(item):
            return self.values[item]
        elif isinstance(other, Ref) and np.array_equal(item.array, other.array, True):  # type: ignore[arg-type]
            value = Value.of(item.array)
        else:
            why = "it uses a tensor that was made outside PyTorch, from the size of an input"
            return call.add(Unsupported(why), shape=item.shape, dtype=item.dtype)
        value.name = self.constant_names.of(item, call.origin)
        if item.name:
            call.stored.add(value)
        call.tied |= {item.name} & self.tied
        return value

    def _size(self, call: TorchCall, length: Any) -> Size:
        if not isinstance(length, Length):
            return length
        size = self._computed_size(call, length)
        if isinstance(size, Value):
            self.size_values.setdefault(id(length), []).append(size)
        return size

    def _computed_size(self, call: TorchCall, length: Length) -> Size:
        if isinstance(ref := length.recipe[0], str):
            a, b = (self._size(call, operand) for operand in length.recipe[1:])
            return sizes.arithmetic(call, ref, a, b)
        axis = length.recipe[1]
        if axis is None:
            return as_size(call, self._value(call, ref, ref))
        if self._spec(ref).shape[axis] is not None:
            return length.sample
        return call.add(sizes.Length(axis), self._value(call, ref, ref), shape=(), dtype=SIZE)

    def _note_weights(self) -> None:
        note_weights(self.graph, self.source)


def _changes_nothing(event: Event) -> bool:
    """As `x.view(-1, x.shape[1])` of a matrix, or `x[:, 0:]`."""
    if event.name == "getitem":
        items = flatten(event.args[1])
        is_idle = all(isinstance(item, slice) for item in items) and not event.takes_lengths
        is_idle &= not event.refs[1:]
    else:
        is_idle = event.name in ("view", "reshape")
    if not is_idle or event.refs[0].stale or event.refs[0].dtype != event.results[0].dtype:
        return False
    sizes = event.refs[0].sizes
    return sizes == event.results[0].sizes and all(size.is_known for size in sizes)


def tied_parameters(events: list[Event]) -> set[str]:
    """A parameter that is used in two ways, as a tied one is, cannot belong to a stock layer."""
    uses = {(r.name, e.name, settings(e)) for e in events for r in e.refs if r.name}
    return {name for name, count in Counter(use[0] for use in uses).items() if count > 1}


def note_weights(graph: Graph, source: Source) -> None:
    notes, weights = graph.notes, graph.weights()
    locations = Counter(
        (location.name, location.rows) for weight in weights for location in weight.locations
    )
    if twice := [name for (name, _), count in locations.items() if count > 1]:
        raise PortsError(f"{twice[0]} is shared in a way that Keras's layers cannot be.")
    used = {name for name, _ in locations}
    for name, parameter in source.model.named_parameters():
        if parameter.requires_grad and name not in used:
            message = "It has weights that no output depends on, which the port leaves out."
            owner = name.rpartition(".")[0] or name
            notes.append(
                Note(Cause.UNUSED_WEIGHTS, owner, message, "None is needed for inference.")
            )
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            leave_unported(graph, name, "a hook")
    for name, module in source.model.named_modules():
        if module._backward_hooks or module._backward_pre_hooks:
            leave_unported(graph, name or source.name, "a backward hook")
        if getattr(module, "momentum", 0) is None and getattr(module, "track_running_stats", False):
            message = "It averages all batches equally, which Keras cannot."
            notes.append(Note(Cause.MOMENTUM, name, message, "Choose its momentum in model.py."))


def _with_fixed_axes(call: TorchCall, result: Value, like: Value, ref: Ref) -> Value:
    """`x[:, :4]` has an open length to Keras. Where the port checks that it is 4, say so."""
    axes = zip(result.shape, like.shape, ref.sizes, strict=False)
    if not any(ours is None and fixed and size.constant is None for ours, fixed, size in axes):
        return result
    pairs = zip(like.shape, sizes.lengths_of(call, result), strict=True)
    fixed = reshaped(call, result, [length or open_length for length, open_length in pairs])
    fixed.examples = like.examples
    return fixed


def _unless_tensor(ours: Any, trained: Any) -> Any:
    return ours if any(isinstance(item, Ref | Length) for item in flatten(trained)) else trained


def _evaluate(event: Event, x: np.ndarray) -> np.ndarray:
    args, kwargs = mapped(sample_of, (event.args[1:], event.kwargs))
    return event.function(torch.tensor(x), *args, **kwargs).numpy()
