"""A model's own `train_step` or `compute_loss`, as a graph that shares the model's weights."""

import copy
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from ports.errors import ModelError, PortsError
from ports.frameworks.keras import state
from ports.frameworks.keras.assignments import assigned
from ports.frameworks.keras.open_sizes import Watcher
from ports.frameworks.keras.owners import owned_ops, with_sides
from ports.frameworks.keras.reader import Reader
from ports.frameworks.keras.run import Source
from ports.frameworks.keras.trace import LayerCall, Trace, Tracer
from ports.frameworks.keras.training import compiling, tapes
from ports.frameworks.keras.training.step_stand_ins import StandIns, Unlogged
from ports.frameworks.keras.training.trace_step import StepTracer, is_event
from ports.frameworks.keras.weights import Weights
from ports.frameworks.opened import Compiled
from ports.frameworks.structures import as_one, flatten
from ports.graph import targets
from ports.graph.core import Graph, Region, Unsupported, Value, walk
from ports.graph.signature import Shapes
from ports.graph.step import StepGraph, StepTarget, target_forms
from ports.graph.training import UnportableError
from ports.ops.idioms import recognise_idioms
from ports.ops.registry import Call
from ports.ops.training_step import CallModel, Mode
from ports.report.causes import Cause

READABLE = ("train_step", "compute_loss")


def add_step(source: Source, graph: Graph, compiled: Compiled, examples: list[np.ndarray]) -> None:
    """`examples` are the user's, of the targets. Raises `UnportableError`."""
    model, own = source.model, state.own_methods(source.model)
    if others := [name for name in own if name not in READABLE]:
        raise UnportableError(f"the model has its own {' and '.join(others)}")
    if getattr(model, "run_eagerly", False):
        raise UnportableError(
            f"its own {own[0]} runs eagerly, and so its Python may do otherwise in a later step; "
            "compile it without `run_eagerly`"
        )
    with compiling.compiled_anew(source, compiled, getattr(model, "optimizer", None) or "sgd"):
        reading = StepReading(source, graph, is_whole="train_step" in own)
        forms = target_forms(graph, examples)
        if not reading.is_whole:  # Keras's own step takes targets for each output
            places = [*range(len(graph.outputs))]
            forms = (form for form in forms if [target.place for target in form] == places)
        step = reading.read(reading.first_taken(forms))
    tapes.for_autograd(step, graph)
    tapes.lift_heads(step, graph)
    graph.step = step
    graph.module_calls |= step.module_calls
    if not any(isinstance(node.op, CallModel) and node.op.adds_loss for node in step.nodes):
        graph.added_losses = []
        graph.prune()
    noted = {(note.cause, note.layer) for note in graph.notes}
    graph.notes += (note for note in step.notes if (note.cause, note.layer) not in noted)
    used = {reading.weights.layer_names.get(weight.root) for weight in step.weights()}
    graph.notes = [n for n in graph.notes if n.cause != Cause.UNUSED_WEIGHTS or n.layer not in used]


class StepReading:
    def __init__(self, source: Source, graph: Graph, is_whole: bool) -> None:
        self.source, self.graph, self.is_whole = source, graph, is_whole
        self.model, self.title = source.model, f"its own {READABLE[not is_whole]}"
        self.unlogged: list[str] = []

    @functools.cached_property
    def weights(self) -> Weights:
        """Once the step has been traced, which builds the parts that only it calls."""
        return Weights(self.source, known=[weight.root for weight in self.graph.weights()])

    def first_taken(self, forms: Iterator[list[StepTarget]]) -> list[StepTarget]:
        """Tried at a batch size that no other axis has, so that a wrong form cannot broadcast.

        One that sets each sample against each other, as (N,) does with (N, 1), comes last.
        """
        ends = (*self.graph.inputs, *self.graph.outputs)
        rows, failure = targets.unlike({size for value in ends for size in value.shape}), None
        crossing: list[tuple[int, list[StepTarget]]] = []
        for form in forms:
            specs = [Value((rows, *value.shape[1:]), value.dtype) for value in self._inputs(form)]
            try:
                *_, trace = self._trace(specs, len(form))
            except ModelError as error:
                if isinstance(error.__cause__, UnportableError):
                    raise UnportableError(f"{self.title} has no port: {error.__cause__}") from error
                failure = failure or error
            else:
                shapes = (y.shape for op in trace.graph.get_operations() for y in op.outputs)
                if not (count := sum(bool(s.rank) and s.as_list().count(rows) > 1 for s in shapes)):
                    return form
                crossing.append((count, form))
        if crossing:
            return min(crossing, key=operator.itemgetter(0))[1]
        raise UnportableError(
            f"{self.title} cannot be traced with the usual targets; if it takes others, "
            f"{targets.PASS_TARGETS}: {failure}"
        )

    def read(self, form: list[StepTarget]) -> StepGraph:
        inputs = self._inputs(form)
        try:
            tracer, stand_ins, trace = self._trace(inputs, len(form))
            self._refuse_assignments(trace)
            step = self._graph(tracer, trace, inputs)
        except (ModelError, PortsError) as error:
            raise UnportableError(f"{self.title} cannot be read: {error.args[0]}") from error
        step.is_whole, step.targets, step.unlogged = self.is_whole, form, self.unlogged
        self._drop_unported_logs(step)
        self._refuse_unported(step)
        held = {weight.root for weight in (*self.graph.weights(), *step.weights())}
        for name, variables in stand_ins.updated.items():
            weights = (self.weights.by_handle.get(id(variable.handle)) for variable in variables)
            step.updated[name] = [weight for weight in weights if weight and weight in held]
        if self.is_whole and not step.updated:
            raise UnportableError(f"{self.title} gives no gradients to an optimizer")
        recognise_idioms(step)
        return step

    def _inputs(self, form: list[StepTarget]) -> list[Value]:
        graph = self.graph
        inputs = [Value(value.shape, value.dtype) for value in graph.inputs]
        for target in form:
            like = target.like(graph.inputs, graph.outputs)
            inputs.append(target.form.value(like.shape, name=""))
        return inputs

    def _shapes(self, inputs: list[Value]) -> Shapes:
        """Likely ones, for a branch on a size."""
        known = self.graph.signature.traced_at
        rest = inputs[len(known) :]
        return [*known, *((known[0][0], *(n or 8 for n in value.shape[1:])) for value in rest)]

    def _trace(self, inputs: list[Value], count: int) -> tuple[StepTracer, StandIns, Trace]:
        """The last `count` of the inputs are targets."""
        tracer = StepTracer(self.model, self.graph, self.source.keras)
        stand_ins, split = StandIns(tracer), len(inputs) - count
        written = getattr(self.model, READABLE[not self.is_whole])

        def run(tensors: list[Any], training: bool) -> Any:
            x = self.source.packed(tensors[:split])
            y = as_one(tensors[split:], self.graph.output_keys)
            take = self._logs if self.is_whole else self._loss_and_outputs
            with stand_ins.in_place():
                return tracer.as_root(written, lambda: take(x, y))

        return tracer, stand_ins, tracer.trace(run, inputs, True, Watcher(self._shapes(inputs)))

    def _logs(self, x: Any, y: Any) -> dict[str, Any]:
        logs = dict(self.model.train_step(x if y is None else (x, y)) or {})
        self.unlogged = [str(key) for key, item in logs.items() if isinstance(item, Unlogged)]
        tensors = {str(key): item for key, item in logs.items() if tf.is_symbolic_tensor(item)}
        if not tensors:
            raise UnportableError("it logs no loss, by which it could be checked")
        return {
            key: tf.stop_gradient(tf.reduce_mean(item) if item.shape.rank else item)
            for key, item in tensors.items()
        }

    def _loss_and_outputs(self, x: Any, y: Any) -> list[Any]:
        compute_loss: Callable[..., Any] = self.model.compute_loss
        has_mode = "training" in inspect.signature(compute_loss).parameters
        y_pred = self.model(x, training=True)
        loss = compute_loss(x, y, y_pred, None, **({"training": True} if has_mode else {}))
        if loss.shape.rank:
            raise UnportableError("it gives more than one number")
        return [loss, *flatten(y_pred)]

    def _refuse_assignments(self, trace: Trace) -> None:
        for op, call in with_sides(trace, owned_ops(trace, trace.graph)):
            if not (call and call.whole) and [*assigned(op)]:
                raise UnportableError(
                    f"{self.title} assigns to a variable, as for an average or a counter"
                )

    def _graph(self, tracer: StepTracer, trace: Trace, inputs: list[Value]) -> StepGraph:
        source = copy.copy(self.source)
        source.inputs, source.structure = inputs, inputs
        reader = StepReader(source, self.weights, trace)
        reader.graph = step = StepGraph(**vars(reader.graph))

        # A layer is read as in the model, which has it train if any call does.
        specs, shapes = self.source.inputs, self.graph.signature.traced_at
        in_training, in_inference = (
            Tracer(self.model).trace(self.source.call, specs, mode, Watcher(shapes)).calls
            for mode in (True, False)
        )
        tracer.trained = {id(c.layer) for c in (*in_training, *trace.calls) if c.training}
        tracer.trained |= {id(self.model), *(n for modes in tracer.modes for n in modes.training)}
        always = {id(call.layer) for call in in_inference if call.training}
        reader.trains = {call.key for call in trace.calls if id(call.layer) in tracer.trained}
        reader.always_trains = {call.key for call in trace.calls if id(call.layer) in always}
        reader.read(lambda decision: False, self._shapes(inputs))
        return step

    def _drop_unported_logs(self, step: StepGraph) -> None:
        if not step.output_keys:
            return
        logs = dict(zip(step.output_keys, step.outputs, strict=True))
        for key, value in [*logs.items()]:
            needed = Region(step.nodes, [value]).needs([value])
            nodes = walk([node for node in step.nodes if needed.intersection(node.outputs)])
            if len(logs) > 1 and any(isinstance(node.op, Unsupported) for node in nodes):
                step.unlogged.append(key)
                del logs[key]
        step.output_keys, step.outputs = [*logs], [*logs.values()]
        step.prune()

    def _refuse_unported(self, step: StepGraph) -> None:
        for node in step.all_nodes():
            if isinstance(node.op, Unsupported):
                where = node.origin.name if node.origin.layer else self.title
                raise UnportableError(f"{where} has no port: {node.op.reason}")
            if node.op == Mode(False) and not self.is_whole:
                raise UnportableError(f"{self.title} calls a layer in inference mode")
        conditions = (c for c in step.signature.conditions if c.place and not c.equates_inputs)
        if condition := next(conditions, None):
            raise UnportableError(f"{self.title} branches on a size, at {condition.place}")


class StepReader(Reader):
    def _read_layer(self, traced: LayerCall, whole: Call) -> None:
        if not is_event(traced):
            super()._read_layer(traced, whole)
        elif op := whole.options["make_op"]():
            inputs = [*map(self._value, whole.arguments["tensors"])]

            def read(call: Call) -> list[Value]:
                results = call.add_many(op, inputs, call.results)
                if whole.options["is_effect"]:
                    self.graph.effects += results
                return results

            self._apply(Call(whole.kind, {}, {}, traced.origin), traced.outputs, read)
