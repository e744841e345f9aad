"""Tracing a model's own `train_step` or `compute_loss`.

The layers that it calls are traced as they are in the model. A call of the model itself, and
whatever else is no arithmetic, is an *event*: it is cut out, and becomes one node of the graph.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from ports.errors import our_code
from ports.frameworks.keras import layers
from ports.frameworks.keras.modes import TRAINING_ONLY
from ports.frameworks.keras.names import watch_function
from ports.frameworks.keras.trace import LayerCall, Tracer, spec_of
from ports.frameworks.structures import flatten, mapped
from ports.graph.core import Graph, Op, Value
from ports.graph.training import UnportableError
from ports.ops.activation import Activation
from ports.ops.registry import Call
from ports.ops.training_step import CallModel, Mode

EVENT = "event"
HEADS = ("softmax", "sigmoid")


@dataclass
class Modes:
    """The layers inside one call that do something else in training, by their ids."""

    training: set[int] = field(default_factory=set)
    inferring: set[int] = field(default_factory=set)

    def switch(self, trained: set[int]) -> Mode | None:
        """`trained` are the layers that the port has in training mode when the model is."""
        idle = self.inferring & trained
        if self.training and idle:
            raise UnportableError("it calls a part with some layers in training and others not")
        return Mode(bool(self.training)) if self.training or idle else None


class StepTracer(Tracer):
    def __init__(self, model: Any, graph: Graph, keras: Any) -> None:
        """`graph` is the model's."""
        super().__init__(model)
        self.graph, self.keras = graph, keras
        self.modes: list[Modes] = []  # of each call that the step makes
        self.trained: set[int] = set()  # as `Modes.switch` takes them, once the trace has ended
        self.added: list[tuple[Any, Any]] = []  # the terms of `add_loss`, each after its layer

    def as_root(self, written: Callable[..., Any], run: Callable[[], Any]) -> Any:
        """Runs the step as a call of the model, whose variables have the names in `written`."""
        root = self._begin(self.model)
        with our_code():
            root.names = watch_function(written)
        root.outputs = run()
        root.names.finish()
        root.stop = self.open.pop().graph.version
        return root.outputs

    @property
    def is_at_the_top(self) -> bool:
        """Whether the step's own code is running, and no layer's."""
        return len(self.open) == 1 and not self.inside_whole

    def event(
        self,
        make_op: Callable[[], Op | None],
        tensors: list[Any],
        results: list[Value] | None = None,
        start: int | None = None,
    ) -> list[Any]:
        """`make_op` is called once the whole step is known. An event without results is an effect.

        The ops from `start` on are part of it.
        """
        graph = tf.compat.v1.get_default_graph()
        if graph is not self.result.graph:
            raise UnportableError("it calls the model or an optimizer inside a branch or a loop")
        tensors = [*map(tf.convert_to_tensor, tensors)]
        call = dataclasses.replace(self.open[0], start=graph.version if start is None else start)
        options = {"make_op": make_op, "is_effect": not results}
        whole = Call(EVENT, options, {"tensors": tensors}, call.origin)
        return self._stand_in(call, whole, results or [Value(())])

    def _on_call(self, layer: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_at_the_top and layers.is_layer(layer):
            _refuse_spare_inputs(layer, args)
            self.modes.append(modes := Modes())
            inside = {*map(id, layers.operations(layer))}
            self.added = [item for item in self.added if id(item[0]) not in inside]  # as Keras does
            self.event(lambda: modes.switch(self.trained), [])
            if layer is self.model:
                return self._call_model(run, args, kwargs)
        if self.modes and not self.inside_whole and self._depends_on_the_mode(layer):
            modes = self.modes[-1]
            (modes.training if kwargs.get("training") else modes.inferring).add(id(layer))
        outputs = super()._on_call(layer, run, *args, **kwargs)
        if self.records[id(layer)][0] == "Softmax" and kwargs.get("mask") is None and args:
            outputs._keras_logits = args[0]
        return outputs

    def _depends_on_the_mode(self, layer: Any) -> bool:
        kind, options = self.records[id(layer)]
        drops = any((options or {}).get(key) for key in ("dropout", "recurrent_dropout"))
        is_norm = kind == "BatchNormalization" and layer.trainable
        return drops or is_norm or any(word in kind for word in TRAINING_ONLY)

    def _call_model(self, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """It is traced through as well, which shows what Keras attaches to its outputs."""
        graph, calls = self.graph, self.result.calls
        start, known, added = self.result.graph.version, len(calls), len(self.added)
        self.open.append(self.open[0])
        real = run(*args, **kwargs)
        self.open.pop()
        if kwargs.get("training") or any(call.training for call in calls[known:]):
            self.modes[-1].training.add(id(self.model))
        else:
            self.modes[-1].inferring.add(id(self.model))
        adds_loss = len(self.added) > added
        del calls[known:], self.added[added:]

        given = [args[0][key] for key in graph.input_keys] if graph.input_keys else flatten(args)
        if len(given) != len(graph.inputs):
            raise UnportableError("it gives the model other inputs than those of the example")
        outputs = [y for y in flatten(real) if y is not None]
        if any(getattr(y, "_keras_mask", None) is not None for y in outputs):
            raise UnportableError("the model's output has a mask, which its step may use")
        if adds_loss and not graph.added_losses:
            raise UnportableError("a term that a layer adds to the loss has no port")
        heads = [*map(_head, graph.outputs)]
        keys = tuple(graph.output_keys) if graph.output_keys else None
        op = CallModel(any(heads), keys, adds_loss)
        specs = [*map(spec_of, outputs), *([Value(())] if adds_loss else [])]
        results = self.event(lambda: op, given, specs, start)
        if adds_loss:
            *results, term = results
            self.added.append((self.model, term))
        finished = iter([*map(self._finished, results, heads, outputs)])
        return mapped(lambda y: y if y is None else next(finished), real)

    def _finished(self, scores: Any, head: Activation | None, real: Any) -> Any:
        if not head:
            return scores
        options = {} if head.axis is None else {"axis": head.axis}
        y = getattr(self.keras.activations, head.name)(scores, **options)
        has_logits = hasattr(real, "_keras_logits") or real.op.type.lower() in HEADS
        return y if has_logits else tf.reshape(y, tf.shape(y))

    def _activate(self, function: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras's cross-entropies find the logits through this attribute."""
        y = super()._activate(function, x, *args, **kwargs)
        if layers.activation_name(function) in HEADS and y is not x and not self.distributed:
            y._keras_logits = x
        return y

    def _on_loss(self, layer: Any, losses: Any = None, **kwargs: Any) -> None:
        if not self.inside_whole:
            self.added += ((layer, x) for x in tf.nest.flatten(kwargs.get("loss", losses)))

    @tf.autograph.experimental.do_not_convert
    def _drop(self, original: Callable[..., Any], x: Any, rate: Any, **options: Any) -> Any:
        if self.is_at_the_top:
            self.event(lambda: Mode(True), [])
        elif self.modes and not self.inside_whole:
            self.modes[-1].training.add(id(self.open[-1].layer))
        return super()._drop(original, x, rate, **options)


def _refuse_spare_inputs(layer: Any, args: Any) -> None:
    """A Sequential model drops them with a warning, so a batch of the wrong form would pass."""
    expected = getattr(getattr(layer, "_functional", None), "inputs", None)
    if expected and args and isinstance(args[0], tuple) and len(args[0]) > len(expected):
        raise ValueError(f"{layer.name} is given {len(args[0])} inputs")


def _head(output: Value) -> Activation | None:
    op = output.node.op if output.node else None
    return op if isinstance(op, Activation) and op.name in HEADS else None


def is_event(call: LayerCall) -> bool:
    return call.whole is not None and call.whole.kind == EVENT
