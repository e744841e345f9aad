"""From one trace to a graph: each layer call and op in turn, with the regions inside them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from ports.errors import PortsError
from ports.frameworks.keras import added_losses, layers, precision
from ports.frameworks.keras.branches import (
    is_assertion,
    is_in_loop,
    is_side,
    loop_graphs,
    sides_of,
    unique_name,
)
from ports.frameworks.keras.conditions import Conditions
from ports.frameworks.keras.gradients import has_own_gradient, traced_backward
from ports.frameworks.keras.loops import read_loop
from ports.frameworks.keras.modes import TRAINING_ONLY
from ports.frameworks.keras.names import constant_name, tensors_of
from ports.frameworks.keras.owners import owned_ops
from ports.frameworks.keras.places import at_its_line
from ports.frameworks.keras.raw_ops import evaluate, read_raw
from ports.frameworks.keras.run import Source
from ports.frameworks.keras.trace import Key, LayerCall, Trace, spec_of
from ports.frameworks.keras.weights import Weights
from ports.frameworks.names import add_module_calls
from ports.frameworks.structures import flatten, output_keys
from ports.graph.core import Graph, Origin, Region, Unsupported, Value, signature_taking
from ports.graph.signature import Shapes
from ports.ops import complex_keras, conv_lstm, text
from ports.ops.activation import Activation
from ports.ops.custom import Parameter
from ports.ops.elementwise import compute
from ports.ops.gradients import leave_unported, with_gradient
from ports.ops.recurrent import STOCK, stateful_recurrent
from ports.ops.registry import READERS, Call, RefusedError
from ports.ops.state import Update, acting, add_state

# What each does with the old value and the given one.
ASSIGNMENTS = {
    "AssignVariableOp": None,
    "AssignAddVariableOp": "AddV2",
    "AssignSubVariableOp": "Sub",
}


class Reader:
    def __init__(self, source: Source, weights: Weights, trace: Trace) -> None:
        self.source, self.weights, self.trace = source, weights, trace
        self.float_type = precision.float_type(source.model)
        self.trains: set[Key] = set()
        self.always_trains: set[Key] = set()
        self.adds_losses = False
        # The custom layers' calls, by the origins that stand for them in `Origin.scopes`.
        self.custom_calls = {
            call.origin.scopes[-1] if call.origin.scopes else call.origin: call
            for call in trace.calls
            if call.names
        }
        self._name_inputs()
        self.graph = Graph(
            source.name, inputs=source.inputs, signature=signature_taking(source.inputs)
        )
        self.assertions: list[tuple[tf.Operation, Origin]] = []
        self.values = {t.name: v for t, v in zip(trace.inputs, source.inputs, strict=True)}
        self.captured = {inner.name: outer for outer, inner in trace.graph.captures}
        self.outer: dict[str, tf.Tensor] = {}  # what each input of a side stands for
        self.read_graphs: set[tf.Graph] = set()
        self.root = Origin(source.model.name, type(source.model).__name__, 0, named=False)
        self.updates = {update.tensor: update for update in self._unchanged_state()}

    def _unchanged_state(self) -> Iterator[Update]:
        owners = {call.layer.name: call.origin for call in self.trace.calls}
        for variable in self.source.state_variables:
            if weight := self.weights.by_variable.get(id(variable)):
                owner = owners.get(self.weights.layer_names[weight], self.root)
                yield Update.unchanged(weight, owner)

    def _refuse_state_of_our_making(self, updates: list[Update]) -> None:
        """Our call, on a batch of one, gave it its shape and has already changed it."""
        for update in updates:
            if id(self.source.variable_of(update.tensor)) in self.source.made_by_us:
                raise PortsError(
                    f"{update.owner.name} keeps {update.tensor.name} between calls, and is not "
                    "built yet.",
                    "Build the model beforehand, with the batch size that it is to have.",
                )

    def _name_inputs(self) -> None:
        """Those of a subclassed model, after the parameters of its `call`."""
        model_call = self.trace.calls[0] if self.trace.calls else None
        if model_call and model_call.names:
            names = {id(tensor): name for name, tensor in model_call.names.arguments().items()}
            for tensor, value in zip(self.trace.inputs, self.source.inputs, strict=True):
                value.name = value.name or names.get(id(tensor), "")

    def read(self, raises: Callable[[int], bool], shapes: Shapes) -> Graph:
        self._read_ops(self.trace.graph)
        graph, outputs = self.graph, self.trace.outputs
        graph.input_keys = output_keys(self.source.structure)
        graph.output_keys = output_keys(outputs)
        graph.outputs = [self._value(tensor) for tensor in flatten(outputs)]
        if not graph.outputs or not all(isinstance(value, Value) for value in graph.outputs):
            raise PortsError("The model must give tensors, and nothing else.")
        graph.outputs = [complex_keras.unless_complex(graph, value) for value in graph.outputs]
        ending = Call("outputs", {}, {}, self.root, graph=graph)
        graph.outputs = [*map(ending.as_tensor, graph.outputs)]
        uncounted = self._uncounted_layers()
        for call in self.trace.calls:
            if statistics := layers.adapted_statistics(call.layer):
                graph.adapted[call.origin.layer] = statistics
            is_counted = call.origin.layer not in uncounted and not call.key[2]
            if not call.whole and call.origin.layer and is_counted:
                results = [self._value(item) for item in flatten(call.outputs)]
                graph.layer_outputs[call.key[:2]] = call.origin, results
                last = getattr(results[0], "node", None) if results else None
                if last and isinstance(last.op, Activation):
                    graph.layer_outputs[call.key[:2], "logits"] = call.origin, [*last.inputs]
        if self.adds_losses:
            added_losses.enter(graph, self.trace, self._value)
        graph.note_output_types()
        updates = acting(graph, list(self.updates.values()))
        self._refuse_state_of_our_making(updates)
        graph.prune([update.new for update in updates])
        graph.straighten()
        add_state(graph, updates)
        names = {origin: call.names for origin, call in self.custom_calls.items() if call.names}
        add_module_calls(graph, names, self._values_of)

        conditions = Conditions(graph, self.trace.graph, self.values)
        conditions.from_decisions(self.trace.decisions, raises)
        for assertion in self.assertions:
            conditions.from_assertion(*assertion)
        conditions.from_nodes()
        conditions.settle(shapes)
        return graph

    def _read_ops(self, graph: tf.Graph, around: LayerCall | None = None) -> None:
        self.read_graphs.add(graph)
        for index, (op, call) in enumerate(owned_ops(self.trace, graph, around)):
            if not (call and call.whole):
                self._read_op(op, call)
            elif index == call.stop - 1:
                self._read_layer(call, call.whole)

    def _region(
        self, graph: tf.Graph, given: list[Value | tf.Tensor], around: LayerCall | None
    ) -> Region:
        for inner, item in zip(graph.inputs, given, strict=True):
            if isinstance(item, Value):
                self.values[unique_name(inner)] = item
            else:
                self.outer[unique_name(inner)] = self._outermost(item)
        outer_nodes, self.graph.nodes = self.graph.nodes, []
        self._read_ops(graph, around)
        tensors = [tensor for tensor in graph.outputs if tensor.dtype != tf.resource]
        region = Region(self.graph.nodes, [*map(self._value, tensors)])
        self.graph.nodes = outer_nodes
        return region

    def _outermost(self, tensor: tf.Tensor) -> tf.Tensor:
        return self.outer.get(unique_name(tensor), tensor)

    def _has_mask(self, tensor: tf.Tensor) -> bool:
        tensor = self._outermost(tensor)
        if getattr(tensor, "_keras_mask", None) is not None:
            return True
        return tensor.op.type == "Identity" and self._has_mask(tensor.op.inputs[0])

    def _uncounted_layers(self) -> set[int]:
        """Those whose calls a real run may number otherwise, since it takes only one side."""
        calls = self.trace.calls
        repeated = {call.origin.layer for call in calls if call.key[1] > 1}
        on_a_side = {call.origin.layer for call in calls if is_side(call.graph)}
        unread = {call.origin.layer for call in calls if call.graph not in self.read_graphs}
        in_a_loop = {call.origin.layer for call in calls if is_in_loop(call.graph)}
        return (repeated & on_a_side) | unread | in_a_loop

    def _values_of(self, record: Any) -> list[Value]:
        tensors = [tensor for tensor in tensors_of(record) if tensor.graph in self.read_graphs]
        return [self.values[name] for name in map(unique_name, tensors) if name in self.values]

    def _name_constant(self, value: Value, origin: Origin) -> None:
        if value.constant is not None and not value.name:
            scopes = [scope for scope in reversed(origin.scopes) if scope in self.custom_calls]
            owners = [self.custom_calls[scope].layer for scope in scopes]
            value.name = constant_name(value.constant, [*owners, self.source.model])

    def _value(self, item: Any) -> Any:
        if isinstance(item, tf.__internal__.EagerTensor | np.ndarray):
            return Value.of(item)
        if not isinstance(item, tf.Tensor):
            return item
        name = unique_name(self._outermost(item))
        if name in self.captured and name not in self.values:
            if tf.is_symbolic_tensor(self.captured[name]):  # of an earlier trace
                raise PortsError(
                    "A layer keeps a tensor or a size of one call in an attribute, and uses it in "
                    "the next. A port cannot follow that.",
                    "Keep it in a non-trainable weight, or pass it in and out as a tensor.",
                )
            self.values[name] = Value.of(self.captured[name])
        return self.values[name]

    def _apply(
        self, call: Call, outputs: list[tf.Tensor], read: Callable[[Call], list[Value]]
    ) -> None:
        call.results, call.graph = [spec_of(tensor) for tensor in outputs], self.graph
        call.keras_version = self.source.version
        try:
            # An op may give further results only for its own backward pass.
            used = [*outputs[:1], *(tensor for tensor in outputs[1:] if tensor.consumers())]
            if any(tensor.shape.rank is None for tensor in used):
                raise RefusedError("the rank of its result is unknown")
            results = read(call)
        except RefusedError as refusal:
            inputs = [v for v in tf.nest.flatten(call.arguments) if isinstance(v, Value)]
            inputs = [v for v in inputs if v.constant is None and v.dtype != "variant"]
            is_op = call.kind.startswith("tf.")
            why = at_its_line(outputs[0].op, str(refusal)) if is_op else str(refusal)
            results = call.add_many(Unsupported(why), inputs, call.results)
        self.values.update(zip(map(unique_name, outputs), results, strict=True))

    def _read_layer(self, traced: LayerCall, whole: Call) -> None:
        layer = traced.layer
        arguments = {
            name: tf.nest.map_structure(self._value, item) for name, item in whole.arguments.items()
        }
        for item in flatten(arguments):
            if isinstance(item, Value):
                self._name_constant(item, traced.origin)
        call = dataclasses.replace(whole, arguments=arguments, weights=self.weights.of(layer))
        is_norm = call.kind == "BatchNormalization"
        call.trains = traced.key in self.trains and (not is_norm or layer.trainable)
        call.always_trains = traced.key in self.always_trains

        def read(call: Call) -> list[Value]:
            if call.kind != "registered":
                text.refuse_unexpected(call)
                options = (call.options.get(key) for key in ("dropout", "recurrent_dropout"))
                random = is_norm or any(options) or any(word in call.kind for word in TRAINING_ONLY)
                is_dropout = call.kind.startswith(("Dropout", "SpatialDropout"))
                if random and call.trains and call.always_trains and not is_dropout:
                    raise RefusedError(
                        "it is always called with training=True, so it cannot be verified"
                    )
                if call.weights and "vocabulary" not in call.options:
                    precision.refuse_other_type(layer.dtype_policy.name, self.float_type)
            if not self.updates.keys().isdisjoint(call.weights):
                raise RefusedError("its weights are assigned to in inference")
            states = (self.weights.by_variable.get(id(v)) for v in layers.rnn_states(layer))
            updates = [self.updates[state] for state in states if state in self.updates]
            is_stock = call.kind in (*STOCK, *conv_lstm.KINDS)
            if updates and is_stock and len(updates) == len(layers.rnn_states(layer)):
                return stateful_recurrent(call, updates)
            return READERS[call.kind](call)

        self._apply(call, tf.nest.flatten(traced.outputs), read)

    def _read_op(self, op: tf.Operation, owner: LayerCall | None) -> None:
        origin = owner.origin if owner else self.root
        if is_assertion(op):
            self.assertions.append((op, origin))
        if op.type in ASSIGNMENTS and (update := self._update_of(op.inputs[0])):
            self._read_assignment(op, update, origin)
        if op.type == "Placeholder" or not op.outputs:
            return
        if op.type == "Const":
            array = tf.make_ndarray(op.get_attr("value"))
            self.values[unique_name(op.outputs[0])] = Value.of(array)
            return
        arguments = {str(i): self._operand(tensor, origin) for i, tensor in enumerate(op.inputs)}
        for value in arguments.values():
            self._name_constant(value, origin)
        call = Call(
            f"tf.{op.type}", {}, arguments, origin, evaluate=functools.partial(evaluate, op)
        )
        if sides_of(op):
            self._apply(call, list(op.outputs), functools.partial(self._read_branch, op, owner))
        elif loop_graphs(op):
            self._apply(call, list(op.outputs), functools.partial(self._read_loop, op, owner))
        elif has_own_gradient(op):
            read = functools.partial(self._read_custom_gradient, op, owner)
            self._apply(call, list(op.outputs), read)
        else:
            self._apply(call, list(op.outputs), functools.partial(read_raw, op))

    def _read_custom_gradient(
        self, op: tf.Operation, owner: LayerCall | None, call: Call
    ) -> list[Value]:
        backward = traced_backward(op)
        if not backward:
            leave_unported(self.graph, call.origin.name, "a backward function")
            return read_raw(op, call)
        upstream = Value(call.x.shape, call.x.dtype)
        used = [op.graph.capture(tensor) for tensor in backward.graph.external_captures]
        self.captured |= {inner.name: outer for outer, inner in self.trace.graph.captures}
        region = self._region(backward.graph, [upstream, *used], owner)
        region.parameters = [upstream]
        result = with_gradient(call, call.x, [*map(self._value, backward.inputs)], region)
        return [result, *call.inputs[1:]] if result else read_raw(op, call)

    def _update_of(self, handle: tf.Tensor) -> Update | None:
        variable = self.captured.get(unique_name(self._outermost(handle)))
        weight = self.weights.by_handle.get(id(variable))
        return self.updates.get(weight) if weight else None

    def _read_assignment(self, op: tf.Operation, update: Update, origin: Origin) -> None:
        call = Call(f"tf.{op.type}", {}, {}, origin, [update.old], graph=self.graph)
        given = self._value(op.inputs[1])
        if op.graph is not self.trace.graph:
            return  # in a branch, which `_refuse_writes` names
        name = ASSIGNMENTS[op.type]
        update.assign(call, compute(call, name, update.new, given) if name else given)

    def _read_branch(self, op: tf.Operation, owner: LayerCall | None, call: Call) -> list[Value]:
        if owner and owner.key in self.trace.stepwise:
            raise RefusedError("it branches inside TimeDistributed, and so anew for each step")
        then, otherwise = (self._region(side, op.inputs[1:], owner) for side in sides_of(op))
        if any(self._has_mask(result) for side in sides_of(op) for result in side.outputs):
            raise RefusedError("a side of its branch gives a mask, which only eager calls keep")
        call.options = {"then": then, "otherwise": otherwise}
        return READERS[call.kind](call)

    def _read_loop(self, op: tf.Operation, owner: LayerCall | None, call: Call) -> list[Value]:
        results = read_loop(op, functools.partial(self._region, around=owner), self._value, call)
        ops = (result.node.op for result in results if result.node)
        if owner and owner.key in self.trace.stepwise and any(len(op.regions) > 1 for op in ops):
            raise RefusedError(
                "its loop has a condition, which TimeDistributed tests for each step"
            )
        return results

    def _operand(self, tensor: tf.Tensor, origin: Origin) -> Value:
        name = unique_name(self._outermost(tensor))
        if tensor.dtype != tf.resource or name not in self.captured:
            return self._value(tensor)
        if update := self._update_of(tensor):
            return update.new  # as it is at this point of the call
        call = Call("variable", {}, {}, origin, graph=self.graph)
        weight = self.weights.by_handle.get(id(self.captured[name]))
        if weight is None:
            unknown = Unsupported("it uses a variable that is not among the model's weights")
            return call.add(unknown, shape=(), dtype="float32")
        if weight.array.dtype.name == self.float_type:
            return call.add(Parameter(weight), shape=weight.array.shape, dtype=self.float_type)
        if weight.trainable:
            return call.add(
                Unsupported(f"its weights are {weight.array.dtype}"), shape=(), dtype="float32"
            )
        return dataclasses.replace(Value.of(weight.array), name=weight.name)
