"""Rehearsing a Keras model: the source, or in the worker its written port."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from ports.errors import ModelError, our_code, users_code
from ports.frameworks import rehearsal
from ports.frameworks.keras import layers, listener
from ports.frameworks.keras.port_inputs import packed
from ports.frameworks.keras.run import Source
from ports.frameworks.keras.steady import steady
from ports.frameworks.loaded import LoadedPort
from ports.frameworks.rehearsal import Arrays, Cotangents, Journal, Pass, Step, Tensors
from ports.frameworks.rounding import Rounding
from ports.frameworks.slots import Access, Kind, Owner, State
from ports.frameworks.structures import flatten
from ports.graph.text import as_numbers

# What TensorFlow raises for a case that its CPU kernels lack.
NO_KERNEL = (tf.errors.UnimplementedError, tf.errors.InvalidArgumentError, tf.errors.NotFoundError)
ASSIGNING = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")


class Rehearsal(rehearsal.Rehearsal):
    def __init__(
        self, model: Any, invoke: Callable[[list[Any], bool], Any], tensors: dict[str, Any]
    ) -> None:
        self.model, self.invoke, self.tensors = model, invoke, tensors
        self.root = model.name
        self.trainable = {id(variable) for variable in model.trainable_weights}
        found = [item for item in layers.operations(model) if layers.is_layer(item)]
        self.seeds = {id(seed.state) for layer in found for seed in _seed_generators(layer)}
        self.state = State([*map(_owner, found)], self._access_to)

    def call(self, arrays: Arrays, training: bool, journal: Journal | None = None) -> Arrays:
        return [*map(np.asarray, self._forward([*map(tf.constant, arrays)], training, journal))]

    def _forward(
        self, inputs: list[tf.Tensor], training: bool, journal: Journal | None
    ) -> list[tf.Tensor]:
        with ExitStack() as stack:
            stack.enter_context(steady(self.model, keeping=True))
            # For the kernels that it finds where TensorFlow's own lack a case.
            stack.enter_context(layers.patched(listener.listening(self.model, None, None)))
            if journal:
                stack.enter_context(self._journalled(journal))
            with tf.device("CPU"), users_code():
                outputs = self.invoke(inputs, training)
                tensors = [tf.convert_to_tensor(y) for y in flatten(outputs) if y is not None]
        return [tf.constant(as_numbers(y.numpy())) if y.dtype == tf.string else y for y in tensors]

    def held(self) -> Tensors:
        frozen = {name: v for name, v in self.tensors.items() if id(v) not in self.trainable}
        return {name: np.array(variable.numpy()) for name, variable in frozen.items()}

    def _hold(self, values: Tensors) -> None:
        for name, array in values.items():
            self.tensors[name].assign(array)

    def _own_resets(self, names: tuple[str, ...] | None) -> Iterator[Callable[[], object]]:
        if names is None:
            yield self.model.reset_state
        for name in names or ():
            around = _layers_around(self.model, self.tensors[name])
            # The method of a stock model in Keras 2 only passes the call on, and not to all layers.
            own = (x for x in around if not (layers.stock_class(x) and hasattr(x, "layers")))
            yield from itertools.islice(filter(None, map(rehearsal.reset_method, own)), 1)

    def _rounding(self, rounding: Rounding) -> AbstractContextManager[None]:
        return layers.patched(listener.listening(self.model, None, rounding))

    def _differentiate(self, arrays: Arrays, cotangents: Cotangents, found: Pass) -> None:
        try:
            self._taped([*map(tf.constant, arrays)], cotangents, found)
        except ModelError as error:
            found.lacks_kernel = isinstance(error.__cause__, NO_KERNEL)
            raise

    def _taped(self, inputs: list[tf.Tensor], cotangents: Cotangents, found: Pass) -> None:
        floats = {place: x for place, x in enumerate(inputs) if x.dtype.is_floating}
        with tf.GradientTape() as tape:
            tape.watch(floats)
            outputs = self._forward(inputs, True, None)
        found.outputs = [*map(np.asarray, outputs)]
        weights = {name: v for name, v in self.tensors.items() if id(v) in self.trainable}
        found.statistics = self.held()
        if not (seeds := rehearsal.seeds(outputs, cotangents)):
            return
        targets, given = [y for y, _ in seeds], [tf.constant(c, y.dtype) for y, c in seeds]
        sources = [*weights.values(), *floats.values()]
        # Steady again, since `tf.recompute_grad` runs its block anew in the backward pass.
        with steady(self.model, keeping=True), tf.device("CPU"), users_code():
            gradients = tape.gradient(targets, sources, given)
        arrays = [*map(_dense, gradients, sources)]
        found.gradients = dict(zip(weights, arrays, strict=False))
        found.input_gradients = dict(zip(floats, arrays[len(weights) :], strict=True))

    @contextmanager
    def _journalled(self, journal: Journal) -> Iterator[None]:
        counts: Counter[int] = Counter()
        weights = {id(v.handle): v for v in self.model.weights if id(v) in self.trainable}

        def on_call(layer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with our_code():
                journal.enter(layer.name)
            results = call(*args, **kwargs)
            with our_code():
                journal.leave()
                for result in flatten(results) if journal.keeps_results else ():
                    if isinstance(result, tf.__internal__.EagerTensor) and result.dtype.is_floating:
                        counts[id(layer)] += 1
                        key = id(layer), counts[id(layer)]
                        journal.steps.append(Step.of(layer.name, key, result.numpy()))
            return results

        def on_op(
            kind: str | bytes, inputs: Sequence[tf.Tensor], *args: object, **kwargs: object
        ) -> None:
            with our_code():
                if tf.compat.as_str(kind).startswith(ASSIGNING):
                    journal.written.update(id(weights[id(x)]) for x in inputs if id(x) in weights)

        patches = [layers.listening(item, on_call) for item in layers.operations(self.model)]
        op_callbacks.add_op_callback(on_op)  # for this thread only
        try:
            with layers.patched(patches):
                yield
        finally:
            op_callbacks.remove_op_callback(on_op)

    def _access_to(self, item: Any) -> Access | None:
        # TensorFlow's, or Keras 3's. An optimizer has the method too.
        is_variable = hasattr(type(item), "assign_add") and hasattr(item, "dtype")
        if not is_variable or "string" in str(item.dtype):
            return None
        kind = Kind.WEIGHT if id(item) in self.trainable else Kind.VALUES
        kind = Kind.SEED if id(item) in self.seeds else kind
        return Access(kind, lambda: np.asarray(tf.convert_to_tensor(item)), item.assign)


def _layers_around(layer: Any, variable: Any) -> list[Any]:
    """From this layer in to the one that holds the variable."""
    if any(own is variable for own in (*layers.own_weights(layer), *layers.rnn_states(layer))):
        return [layer]
    for inner in layer._flatten_layers(include_self=False, recursive=False):
        if found := _layers_around(inner, variable):
            return [layer, *found]
    return []


def _seed_generators(layer: Any) -> list[Any]:
    return getattr(layer, "_seed_generators", [])


def _is_custom(layer: Any) -> bool:
    stock = layers.stock_class(layer)
    return stock is None or stock.__name__ == "Lambda" or getattr(layer, "stateful", False)


@functools.cache
def _internals(base: type) -> frozenset[str]:
    """The attributes that Keras gives every layer, or every model."""
    return frozenset(vars(base(name="blank")))


def _owner(layer: Any) -> Owner:
    variables = [*layers.own_weights(layer), *(seed.state for seed in _seed_generators(layer))]
    variables += layers.rnn_states(layer)
    variables += [v for metric in getattr(layer, "_metrics", ()) for v in metric.variables]
    namespaces = [{layers.weight_name(variable): variable} for variable in variables]
    if not _is_custom(layer):
        return Owner(layer.name, namespaces)
    stock = (base for base in type(layer).__mro__ if layers.STOCK_MODULES.match(base.__module__))
    base = next(base for base in stock if base.__name__ in ("Model", "Layer"))
    tracking = {name for name in vars(layer) if name.startswith("_self_")}  # TensorFlow's
    return Owner(layer.name, [*namespaces, vars(layer)], _internals(base) | tracking, type(layer))


def _dense(gradient: tf.Tensor | tf.IndexedSlices | None, like: Any) -> np.ndarray:
    if gradient is None:
        return np.zeros(like.shape, np.float32)
    return np.asarray(tf.convert_to_tensor(gradient))


def has_own_code(source: Source) -> bool:
    return any(map(_is_custom, filter(layers.is_layer, layers.operations(source.model))))


def of_source(source: Source) -> Rehearsal:
    states = (v for layer in layers.operations(source.model) for v in layers.rnn_states(layer))
    variables = {
        source.location_of(v).name: v for v in (*layers.all_weights(source.model), *states)
    }
    return Rehearsal(source.model, source.call, variables)


def of_port(port: LoadedPort) -> Rehearsal:
    model = port.model

    def invoke(inputs: list[Any], training: bool) -> Any:
        return model(packed(model, inputs), training=training)

    return Rehearsal(model, invoke, layers.port_variables(model))
