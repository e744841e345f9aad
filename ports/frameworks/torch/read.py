"""From traces of a live module to the graph.

Two traces at different sizes show which axes are open. A third, in training mode, gives the
dropout rates, and shows what else depends on the mode.
"""

import itertools
import linecache
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ports.errors import PortsError, reason
from ports.frameworks.structures import flatten, mapped, output_keys
from ports.frameworks.torch.run import Source
from ports.frameworks.torch.trace import Event, Length, Ref, Trace, Tracer
from ports.graph.core import SIZE, Graph, Note, Origin, Size, Unsupported, Value
from ports.ops import sizes
from ports.ops.custom import Parameter
from ports.ops.registry import TORCH_READERS, RefusedError
from ports.ops.torch_call import TorchCall

FIX_THE_SIZE = "If its size is fixed, give that in --input-shape."
# Calls whose plain arguments follow the mode. Their readers get those of training.
MODAL = re.compile(r"drop|_norm$|attention|^(lstm|gru|rnn_tanh|rnn_relu)$")


def read(source: Source, series: list[Iterator[list[np.ndarray]]]) -> Graph:
    """The two `series` of inputs differ in the batch size, and should in every open axis."""
    passing: set[str] = set()
    trace, first = _first_accepted(source, series[0], passing, None)
    other, _ = _first_accepted(source, series[1], passing, first)
    try:
        training = Tracer(source.model, True, passing).run(first, source.call)
    except Exception:  # it wants targets, say; all of it is then reported as differing
        training = Trace()
    return Reader(source, trace, other, training).read()


def read_one_path(source: Source, arrays: list[np.ndarray]) -> Graph:
    """For a model that cannot be read: the layers that it runs on these inputs. Its other steps
    may be wrong."""
    traces = [
        Tracer(source.model, mode, set(), follows_values=True).run(arrays, source.call)
        for mode in (False, True)
    ]
    traces[0].comparisons.clear()
    return Reader(source, traces[0], traces[0], traces[1]).read()


def _first_accepted(
    source: Source, series: Iterator[list[np.ndarray]], passing: set[str], unlike: Any
) -> tuple[Trace, list[np.ndarray]]:
    failure = ""
    for arrays in series:
        axes = (
            zip(v.shape, a.shape, b.shape, strict=True)
            for v, a, b in zip(source.inputs, arrays, unlike or (), strict=False)
        )
        if any(size is None and a == b for size, a, b in itertools.chain(*axes)):
            continue
        try:
            return Tracer(source.model, False, passing).run(arrays, source.call), arrays
        except PortsError:
            raise
        except Exception as error:  # the model rejects this size, in any way that it likes
            failure = (
                failure or f"{', '.join(str(array.shape) for array in arrays)}: {reason(error)}"
            )
    raise PortsError(
        f"PyTorch cannot run the model on inputs of {failure}",
        "--input-shape has no batch axis, and has the channels first. Integer inputs need :int64.",
    )


def _walk(events: list[Event]) -> Iterator[Event]:
    for event in events:
        yield event
        yield from _walk(event.inner)


def _refs(event: Event) -> list[Ref]:
    return [item for item in flatten((event.args, event.kwargs)) if isinstance(item, Ref)]


def _settings(event: Event) -> str:
    """Its arguments, with parameters and buffers by name."""
    return repr(mapped(lambda a: a.name if isinstance(a, Ref) else a, (event.args, event.kwargs)))


def _steps(events: list[Event], outputs: Any) -> Counter[tuple[str, str, str]]:
    """The work on data that reaches the outputs or a buffer, for comparing the two modes."""
    needed, found = set(flatten(outputs)), Counter[tuple[str, str, str]]()
    for event in reversed(events):
        refs = _refs(event)
        stores = refs and refs[0].name and getattr(event.function, "__name__", "").endswith("_")
        if stores or needed.intersection(event.results):
            needed.update(refs)
            if event.name != "dropping" and any(ref.array is None for ref in event.results):
                settings = "" if MODAL.search(event.name) else _settings(event)
                found[event.origin.name, event.name, settings] += 1
    return found


class Reader:
    def __init__(self, source: Source, trace: Trace, other: Trace, training: Trace) -> None:
        self.source, self.trace, self.training = source, trace, training
        self.graph = Graph(source.name, inputs=source.inputs)
        self.parameters = dict(source.model.named_parameters())
        self.in_training = {event.key: event for event in _walk(training.events)}
        self.values = dict(zip(trace.inputs, source.inputs, strict=True))
        self.twins: dict[Any, Any] = dict(zip(trace.inputs, other.inputs, strict=True))
        self.made: dict[Any, Any] = {}
        self._pair(trace.events, other.events)
        for ref, value in self.values.items():
            value.examples = ref.shape, self.twins[ref].shape
        # A parameter that is used in two ways, as a tied one is, cannot belong to a stock layer.
        uses = {(r.name, e.name, _settings(e)) for e in trace.events for r in _refs(e) if r.name}
        self.tied = {name for name, count in Counter(use[0] for use in uses).items() if count > 1}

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
        self._read_all(
            self.trace.events, self.trace.outputs, self.training.events, self.training.outputs
        )
        refs = [item for item in flatten(self.trace.outputs) if item is not None]
        if not refs or not all(isinstance(item, Ref) for item in refs):
            raise PortsError("The model must give tensors, alone or in tuples, lists and dicts.")
        call = TorchCall("output", {}, {}, root, graph=graph)
        graph.outputs = [self._value(call, ref, ref) for ref in refs]
        graph.output_keys = output_keys(self.trace.outputs)
        self._check_comparisons()
        graph.prune()
        self._note_weights()
        return graph

    def _read_all(self, events: list[Event], outputs: Any, *in_training: Any) -> None:
        for event in events:
            self._read(event)
        ours, theirs = _steps(events, outputs), _steps(*in_training)
        names = dict.fromkeys(name for name, *_ in (ours - theirs) + (theirs - ours))
        message = "It computes something else in training; the port always does as in inference."
        for name in names:
            if name.rpartition(".")[0] not in names:
                fix = "Add that to the port by hand."
                self.graph.notes.append(Note("training_branch", name, message, fix))

    def _spec(self, ref: Ref) -> Value:
        examples = ref.shape, self.twins.get(ref, ref).shape
        shape = tuple(a if a == b else None for a, b in zip(*examples, strict=True))
        return Value(shape, ref.dtype, examples=examples)

    def _is_constant(self, ref: Ref) -> bool:
        other = self.twins.get(ref, ref).array
        return (
            ref.array is not None and other is not None and np.array_equal(ref.array, other, True)
        )

    def _read(self, event: Event) -> None:
        if all(map(self._is_constant, event.results)):
            return
        other, trained = self.twins[event], self.in_training.get(event.key, event)
        call = TorchCall(f"torch.{event.name}", {}, {}, event.origin, graph=self.graph)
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
            if event.name not in TORCH_READERS:
                raise RefusedError(f"it uses {event.name}, which has no port")
            results = TORCH_READERS[event.name](call, *args, **kwargs)
        except RefusedError as refusal:
            results = self._instead(event, trained, call, str(refusal))
        for result, like in zip(results, call.results, strict=True):
            result.examples = result.examples or like.examples
        self.values.update(zip(event.results, results, strict=True))
        self.graph.layer_outputs[event.ordinal] = event.origin, results

    def _instead(self, event: Event, trained: Event, call: TorchCall, why: str) -> list[Value]:
        """A function that is written in Python may still be read through the calls inside it."""
        if event.inner:
            start = len(self.graph.nodes)
            self._pair(event.inner, self.twins[event].inner)
            self._read_all(event.inner, event.inner_results, trained.inner, trained.inner_results)
            known = event.name in TORCH_READERS
            if not (known and any(isinstance(n.op, Unsupported) for n in self.graph.nodes[start:])):
                return [self._value(call, ref, ref) for ref in event.inner_results]
        tensors = [
            v for v in flatten(call.inference) if isinstance(v, Value) and v.constant is None
        ]
        return call.add_many(Unsupported(why), tensors, call.results)

    def _value(self, call: TorchCall, item: Any, other: Any) -> Any:
        if isinstance(item, Length):
            return self._size(call, item)
        if isinstance(item, int | float) and item != other and item == item:
            return self._computed(call, item, other)
        if not isinstance(item, Ref):
            return str(item).removeprefix("torch.") if isinstance(item, torch.dtype) else item
        if item.stale:
            why = "it uses a tensor that was changed in place through another view of it"
            return call.add(Unsupported(why), shape=item.shape, dtype=item.dtype)
        if item.name in self.parameters:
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
        value.name = item.name
        call.tied |= {item.name} & self.tied
        return value

    def _size(self, call: TorchCall, length: int) -> Size:
        if not isinstance(length, Length):
            return length
        if isinstance(ref := length.recipe[0], str):
            a, b = (self._size(call, operand) for operand in length.recipe[1:])
            return sizes.arithmetic(call, ref, a, b)
        axis = length.recipe[1]
        if self._spec(ref).shape[axis] is not None:
            return int(length)
        return call.add(sizes.Length(axis), self._value(call, ref, ref), shape=(), dtype=SIZE)

    def _computed(self, call: TorchCall, *numbers: float) -> Value:
        """A number that follows the sizes, by a way that left no trace, such as `len(x)`."""
        for value in self.graph.inputs:
            for axis, lengths in enumerate(zip(*value.examples, strict=True)):
                if lengths == numbers:
                    return call.add(sizes.Length(axis), value, shape=(), dtype=SIZE)
        why = "it takes a number that Python computed from an open size"
        return call.add(Unsupported(why), shape=(), dtype=SIZE)

    def _is_open(self, length: Any) -> bool:
        if not isinstance(length, Length):
            return False
        first, *rest = length.recipe
        if isinstance(first, str):
            return any(map(self._is_open, rest))
        return self._spec(first).shape[rest[0]] is None

    def _check_comparisons(self) -> None:
        """Refuse a choice by an open size, but for those that verification tries or that raise."""
        for length, place in self.trace.quotients if self.graph.has_open_axes else ():
            if place and self._is_open(length):
                raise PortsError(
                    f"{place} divides an open size with /. A port can follow only //.", FIX_THE_SIZE
                )
        for length, other, place in list(self.trace.comparisons):
            plain = length.recipe[0] not in ("%", "-", "//")
            alike = self._is_open(other) and int(length) == int(other)
            if self._is_open(length) and not (alike or (plain and int(other) <= 1)):
                file, _, line = place.rpartition(":")
                around = (linecache.getline(file, int(line or 0) + step) for step in (-1, 0, 1))
                if place and not re.search(r"assert|\n\s*raise ", "".join(around)):
                    raise PortsError(
                        f"{place} branches on the batch size or on the size of an open axis. "
                        "A port cannot follow that.",
                        FIX_THE_SIZE,
                    )

    def _note_weights(self) -> None:
        notes, weights = self.graph.notes, self.graph.weights()
        homes = Counter((home.name, home.rows) for weight in weights for home in weight.homes)
        if twice := [name for (name, _), count in homes.items() if count > 1]:
            raise PortsError(f"{twice[0]} is shared in a way that Keras's layers cannot be.")
        used = {name for name, _ in homes}
        for name, parameter in self.parameters.items():
            if parameter.requires_grad and name not in used:
                message = "It has weights that no output depends on, which the port leaves out."
                owner = name.rpartition(".")[0] or name
                notes.append(
                    Note("unused_weights", owner, message, "None is needed for inference.")
                )
        for name, module in self.source.model.named_modules():
            if getattr(module, "momentum", 0) is None and getattr(
                module, "track_running_stats", False
            ):
                message = "It averages all batches equally, which Keras cannot."
                notes.append(Note("momentum", name, message, "Choose its momentum in model.py."))


def _unless_tensor(ours: Any, trained: Any) -> Any:
    return ours if any(isinstance(item, Ref | Length) for item in flatten(trained)) else trained


def _evaluate(event: Event, x: np.ndarray) -> np.ndarray:
    return event.function(torch.tensor(x), *event.args[1:], **event.kwargs).numpy()
