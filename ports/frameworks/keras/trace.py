"""Calling a model on symbolic tensors, and noting which layer made which ops.

A layer that has a reader is cut out whole: its results are replaced by placeholders. Everything
else, from `Add` to custom layers and Keras's own mask arithmetic, is left as TensorFlow ops.
"""

import dataclasses
import functools
import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import nn_ops

from ports.errors import our_code, users_code
from ports.frameworks.keras import (
    branches,
    cells,
    layers,
    plain_forms,
    registered,
    sampling,
    whole_functions,
)
from ports.frameworks.keras.names import attribute_paths, has_own_call, watch_call
from ports.frameworks.keras.open_sizes import Decision, Watcher
from ports.frameworks.keras.tables import learnt_options
from ports.frameworks.names import CallNames
from ports.graph.core import Origin, Value
from ports.ops import activation
from ports.ops.augmentation import in_either_mode
from ports.ops.custom import Registration, registration_of
from ports.ops.registry import READERS, Call
from ports.ops.sampling import TRACING_SEED

Key = tuple[int, int, bool]  # a layer, which of its calls, and whether inside TimeDistributed


@dataclass
class LayerCall:
    layer: Any
    key: Key
    origin: Origin
    graph: tf.Graph  # the model's, or that of a side of a branch
    start: int  # its ops are those of the graph from `start` up to `stop`
    stop: int = 0
    outputs: Any = None
    training: bool = False
    # For a layer that is read whole: its kind and options, and its tensors by parameter name.
    whole: Call | None = None
    names: CallNames | None = None  # for a custom layer


@dataclass
class AddedLoss:
    origin: Origin  # for an activity regulariser, the layer around the one that has it
    layer: str
    tensor: Any
    is_distributed: bool  # inside TimeDistributed


@dataclass
class Trace:
    graph: tf.Graph
    inputs: list[tf.Tensor] = field(default_factory=list)
    outputs: Any = None
    calls: list[LayerCall] = field(default_factory=list)  # in the order in which they began
    added_losses: list[AddedLoss] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    # Layers that Keras calls once for each step, and we on all the steps at once.
    stepwise: set[Key] = field(default_factory=set)


def spec_of(tensor: Any) -> Any:
    if not isinstance(tensor, tf.Tensor):
        return tensor
    return Value(tuple(tensor.shape) if tensor.shape.rank is not None else (), tensor.dtype.name)


@functools.cache
def _signature(call: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(call)


def _masked(arguments: dict[str, Any]) -> set[str]:
    return {name for name, x in arguments.items() if getattr(x, "_keras_mask", None) is not None}


def _calls_each_step(layer: Any) -> bool:
    """Keras 2 pools the steps for its own layers, and Keras 3 for none."""
    stock = layers.stock_class(layer)
    distributes = stock is not None and stock.__name__ == "TimeDistributed"
    return distributes and not getattr(layer, "_always_use_reshape", False)


class ListeningGraph(tf.__internal__.FuncGraph):
    def __init__(self, before_op: Callable[[], None]) -> None:
        super().__init__("model")
        self.before_op = before_op

    def _create_op_internal(self, *args: Any, **kwargs: Any) -> Any:
        self.before_op()
        return super()._create_op_internal(*args, **kwargs)


def _likeness(call: LayerCall, whole: Call, specs: dict[str, Any]) -> tuple[Any, ...]:
    """The same for calls whose results have the same shapes and types."""
    if whole.kind == "registered":  # its options need not be all that it goes by
        return call.key, repr([item for item in tf.nest.flatten(specs) if isinstance(item, Value)])
    options = {name: item for name, item in whole.options.items() if name != "name"}
    return type(call.layer), repr(options), repr(specs)


def _results(whole: Call, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if whole.kind == "registered":
        return registered.result_specs(run, args, kwargs)
    return tf.nest.map_structure(spec_of, run(*args, **kwargs))


class Tracer:
    def __init__(self, model: Any) -> None:
        self.model, self.operations = model, layers.operations(model)
        self.records = {id(item): self._record(item) for item in self.operations}
        self.attributes = attribute_paths(self.operations)
        self.known_results: dict[tuple[Any, ...], Any] = {}
        self.unmasked: dict[tuple[Any, ...], set[str]] = {}  # the arguments that lose their masks
        self.open: list[LayerCall] = []  # after a failure, the calls that it happened in

    def _record(self, layer: Any) -> tuple[str, dict[str, Any] | None]:
        """A layer's kind and, if it has a reader, its options."""
        if found := registration_of(layer, layer.name):
            return "registered", {"port": found.port, "arguments": found.settings(layer)}
        stock = layers.stock_class(layer)
        if stock is None:
            return type(layer).__name__, None
        if record := cells.as_stock_layer(layer, stock):
            return record
        kind = stock.__name__ if layers.is_layer(layer) else f"ops.{stock.__name__}"
        if kind not in READERS:
            return kind, None
        return kind, stock.get_config(layer) | learnt_options(kind, layer)

    def trace(
        self, call_model: Callable[..., Any], specs: list[Value], training: bool, watcher: Watcher
    ) -> Trace:
        graph = ListeningGraph(self._look)
        graph.seed = TRACING_SEED
        self.result, self.open = Trace(graph, decisions=watcher.decisions), []
        self.counts: Counter[tuple[int, bool]] = Counter()
        self.inside_whole, self.distributed = False, False
        patches = [layers.listening(item, self._on_call) for item in self.operations]
        patches += cells.plain_loops(self.operations)
        patches += plain_forms.patches()
        patches += sampling.spelled_out(self._draws_anew)
        patches.append((nn_ops, "_dropout", functools.partial(self._drop, nn_ops._dropout)))
        patches += whole_functions.patches(self._cut_out_function)
        for layer in filter(layers.is_layer, self.operations):
            patches.append((layer, "add_loss", functools.partial(self._on_loss, layer)))
            if callable(function := vars(layer).get("activation")) and not layers.is_layer(
                function
            ):
                patches.append((layer, "activation", functools.partial(self._activate, function)))
        with (
            layers.as_one_graph(self.model),
            layers.patched(patches),
            graph.as_default(),
            watcher.watching(graph),
            registered.functions_intercepted(self._on_function),
        ):
            inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
            with users_code():
                self.result.inputs, self.result.outputs = inputs, call_model(inputs, training)
        return self.result

    def _look(self) -> None:
        if self.open and (names := self.open[-1].names):
            names.look()

    def _on_loss(self, layer: Any, losses: Any = None, **kwargs: Any) -> None:
        if not self.inside_whole:
            origin = self.open[-1].origin if self.open else self._origin(self.model)
            tensors = tf.nest.flatten(kwargs.get("loss", losses))
            added = (AddedLoss(origin, layer.name, x, self.distributed) for x in tensors)
            self.result.added_losses += added

    @our_code()
    def _begin(self, layer: Any) -> LayerCall:
        self._look()
        self.counts[id(layer), self.distributed] += 1
        key = id(layer), self.counts[id(layer), self.distributed], self.distributed
        graph = tf.compat.v1.get_default_graph()
        call = LayerCall(layer, key, self._origin(layer), graph, graph.version)
        self.result.calls.append(call)
        if self.distributed and any(_calls_each_step(around.layer) for around in self.open):
            self.result.stepwise.add(key)
        self.open.append(call)
        return call

    def _origin(self, layer: Any) -> Origin:
        kind = type(layer).__name__
        if layer is self.model:
            return Origin(layer.name, kind, 0, named=False)
        around = self.open[-1].origin
        name, named, attribute = (
            layer.name,
            layers.is_named(layer),
            self.attributes.get(id(layer), ""),
        )
        if around.kind == "Bidirectional":
            direction = "forward" if layer is self.open[-1].layer.forward_layer else "backward"
            name, named = (
                f"{around.attribute or around.name}_{direction}",
                around.named or bool(around.attribute),
            )
        elif around.kind == "TimeDistributed" and (around.named or not named):
            name, named, attribute = around.name, around.named, around.attribute
        origin = Origin(name, kind, id(layer), around.scopes, named, attribute)
        composite = (
            hasattr(layer, "layers") or not layers.stock_class(layer) or cells.is_cell(layer)
        )
        if composite and self.records[id(layer)][0] != "registered":
            return dataclasses.replace(origin, scopes=(*around.scopes, origin))
        return origin

    def _is_read(self, graph: tf.Graph | None) -> bool:
        return branches.is_within(graph, self.result.graph)

    def _on_call(self, layer: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.inside_whole or not self._is_read(tf.compat.v1.get_default_graph()):
            return run(*args, **kwargs)
        call = self._begin(layer)
        kind, options = self.records[id(layer)]
        if options is None and kind != "TimeDistributed":
            if has_own_call(layer):
                with our_code():
                    call.names = watch_call(layer, args, kwargs)
            call.outputs = run(*args, **kwargs)
            if call.names:
                call.names.finish()
        else:
            bound = _signature(type(layer).call).bind(layer, *args, **kwargs)
            given = {**bound.arguments, **bound.kwargs}
            call.training = bool(given.pop("training", False))
            del given[next(iter(given))]
            given.pop("kwargs", None)
            if options is None:
                call.outputs = self._distribute(layer.layer, given, call.training)
            else:
                call.outputs = self._cut_out(
                    call, Call(kind, options, given, call.origin), run, bound
                )
        call.stop = call.graph.version
        self.open.pop()
        return call.outputs

    def _cut_out(
        self, call: LayerCall, whole: Call, run: Callable[..., Any], bound: inspect.BoundArguments
    ) -> Any:
        for name, item in list(whole.arguments.items()):
            if hasattr(item, "assign"):  # a layer may give back its weight as it is
                whole.arguments[name] = tf.identity(tf.convert_to_tensor(item))
                call.start = call.graph.version
            mask = getattr(item, "_keras_mask", None)  # attention takes its masks from its tensors
            if mask is not None and whole.arguments.get(f"{name}_mask") is None:
                whole.arguments[f"{name}_mask"] = mask
        specs = tf.nest.map_structure(spec_of, whole.arguments)
        with our_code():
            fits = READERS[whole.kind].when(Call(whole.kind, whole.options, specs, call.origin))
        if not fits:
            return run(*bound.args[1:], **bound.kwargs)

        # The real call tells the shapes of the results. A call that is like it need not ask again.
        likeness = _likeness(call, whole, specs)
        if likeness not in self.known_results:
            if "training" in bound.arguments:
                bound.arguments["training"] = False
            self.inside_whole, masked = True, _masked(whole.arguments)
            results = _results(whole, run, bound.args[1:], bound.kwargs)
            self.known_results[likeness] = in_either_mode(whole, results)
            self.inside_whole = False
            self.unmasked[likeness] = masked - _masked(whole.arguments)
        # Keras 3's attention takes the masks off its inputs, for the layers after it too.
        for name in self.unmasked[likeness]:
            whole.arguments[name]._keras_mask = None
        outputs = self._stand_in(call, whole, self.known_results[likeness])
        if "activation" in vars(call.layer) and whole.kind != "registered":
            whole.options = {k: v for k, v in whole.options.items() if k != "activation"}
            return call.layer.activation(outputs)
        return outputs

    @our_code()
    def _stand_in(self, call: LayerCall, whole: Call, specs: Any) -> Any:
        """Placeholders for the results, as a call of its own within `call`."""
        outputs = tf.nest.map_structure(lambda s: tf.compat.v1.placeholder(s.dtype, s.shape), specs)
        graph = tf.compat.v1.get_default_graph()
        stop = graph.version
        start = stop - 1 if whole.kind in ("activation", "dropout") else call.start
        inner = LayerCall(
            call.layer, call.key, call.origin, graph, start, stop, outputs, call.training, whole
        )
        self.result.calls.append(inner)
        return outputs

    def _on_function(
        self, registration: Registration, run: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.inside_whole or not self._is_read(tf.compat.v1.get_default_graph()):
            return run(*args, **kwargs)
        args, kwargs = tf.nest.map_structure(registered.as_tensor, (args, kwargs))
        graph, around = tf.compat.v1.get_default_graph(), self.open[-1]
        call = LayerCall(around.layer, around.key, around.origin, graph, graph.version)
        given = {"args": args, "kwargs": kwargs}
        whole = Call("registered", {"port": registration.port}, given, around.origin)
        self.inside_whole = True
        specs = registered.result_specs(run, args, kwargs)
        self.inside_whole = False
        return self._stand_in(call, whole, specs)

    def _cut_out_function(
        self,
        kind: str,
        options: dict[str, Any],
        tensors: dict[str, tf.Tensor],
        run: Callable[[], tf.Tensor],
    ) -> tf.Tensor:
        graph = tf.compat.v1.get_default_graph()
        if self.inside_whole or not self.open or not self._is_read(graph):
            return run()
        call = dataclasses.replace(self.open[-1], start=graph.version)
        return self._stand_in(call, Call(kind, options, tensors, call.origin), spec_of(run()))

    def _activate(self, function: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
        name = layers.activation_name(function)
        if self.inside_whole or name == "linear":
            return x
        symbolic = isinstance(x, tf.Tensor) and self._is_read(getattr(x, "graph", None))
        if args or kwargs or name not in activation.NAMES or not symbolic:
            return function(x, *args, **kwargs)
        call = self.open[-1]
        return self._stand_in(
            call, Call("activation", {"function": name}, {"x": x}, call.origin), spec_of(x)
        )

    def _draws_anew(self, seed: object) -> bool:
        """A generator that no layer holds may have been made in this call, with a fixed seed."""
        held = (g for layer in self.operations for g in getattr(layer, "_seed_generators", ()))
        is_ours = self._is_read(tf.compat.v1.get_default_graph())
        return is_ours and (seed is None or any(seed is generator for generator in held))

    @tf.autograph.experimental.do_not_convert
    def _drop(self, original: Callable[..., Any], x: Any, rate: Any, **options: Any) -> Any:
        """For the function that every dropout of TensorFlow and Keras ends in."""
        is_ours = self._is_read(tf.compat.v1.get_default_graph()) and not self.inside_whole
        if not is_ours or options["default_name"] == "stateless_dropout":
            return original(x=x, rate=rate, **options)
        call, x, shape = self.open[-1], tf.convert_to_tensor(x), options["noise_shape"]
        if shape is not None:
            shape = tf.convert_to_tensor(nn_ops._get_noise_shape(x, shape))
        given = {"x": x, "rate": tf.convert_to_tensor(rate), "noise_shape": shape}
        return self._stand_in(call, Call("dropout", {}, given, call.origin), spec_of(x))

    def _distribute(self, layer: Any, given: dict[str, Any], training: bool) -> Any:
        """TimeDistributed, as one call on a batch of all the steps, where Keras may loop."""
        x, mask = given["inputs"], given.get("mask")
        as_it_is = self.records[id(layer)][0] == "Dense"  # which takes any leading axes

        def merged(tensor: tf.Tensor) -> tf.Tensor:
            return tf.reshape(tensor, tf.concat([[-1], tf.shape(tensor)[2:]], 0))

        def parted(tensor: tf.Tensor) -> tf.Tensor:
            return tf.reshape(tensor, tf.concat([tf.shape(x)[:2], tf.shape(tensor)[1:]], 0))

        options = {"training": training}
        if mask is not None and mask.shape.rank > 2:
            options["mask"] = merged(mask)
        parameters = _signature(type(layer).call).parameters
        options = {name: value for name, value in options.items() if name in parameters}
        outer, self.distributed = self.distributed, True
        y = layer(x if as_it_is else tf.nest.map_structure(merged, x), **options)
        self.distributed = outer
        return y if as_it_is else tf.nest.map_structure(parted, y)
