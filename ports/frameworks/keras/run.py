"""A live Keras model, called on flat lists of tensors."""

import importlib
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ports.errors import PortsError, explained, users_code
from ports.framework import Framework
from ports.frameworks.keras import layers, thresholds
from ports.frameworks.keras.branches import bounded_loops
from ports.frameworks.keras.listener import listening
from ports.frameworks.opened import keras_version
from ports.frameworks.rounding import Rounding
from ports.frameworks.source import InputSpecs, OnLayer
from ports.frameworks.structures import Naming, flatten, in_order
from ports.frameworks.thresholds import Thresholds
from ports.graph.core import Value, Weight
from ports.graph.mapping import Location
from ports.graph.text import PLAIN_TEXT, TEXT, as_numbers


class Source:
    framework = Framework.KERAS

    def __init__(self, model: Any, given: InputSpecs, closes_axes: bool) -> None:
        """`given` is the inputs as Values, in a list or a dict; None takes the model's own.

        Unless it `closes_axes`, an axis that the model declares open stays open.
        """
        self.model, self.version = model, keras_version(model) or 3
        self.keras = importlib.import_module("tf_keras" if self.version == 2 else "keras")
        if self.version == 3 and self.keras.backend.backend() != "tensorflow":
            raise PortsError(
                f"Keras runs on {self.keras.backend.backend()} here, and is read on TensorFlow.",
                "Save the model, and convert the file with the `ports convert` command.",
            )
        self.name = type(model).__name__
        if layers.stock_class(model) is not None:  # whose class says nothing of it
            self.name = model.name if layers.is_named(model) else ""
        self.structure, self.inputs = self._inputs(given, closes_axes)
        self.input_naming = Naming([value.name for value in self.inputs])
        if isinstance(self.structure, dict):
            self.input_naming = Naming.of(self.structure)
        self.output_naming = Naming()
        self.state: list[str] = []
        self.adds_losses = False  # whether its graph is to have what its layers add to the loss
        self._locations: dict[int, Location] = {}  # by the variable's id
        self._variables: dict[Location, Any] = {}
        self.made_by_us: set[int] = set()  # the variables that our call in `build` made, by id

    def location_of(self, variable: Any) -> Location:
        """Variables are numbered as they are met, since Keras's own names need not be unique."""
        if id(variable) not in self._locations:
            location = Location(f"{layers.weight_name(variable)}#{len(self._locations)}")
            self._locations[id(variable)] = location
            self._variables[location] = variable
        return self._locations[id(variable)]

    def variable_of(self, weight: Weight) -> Any:
        """For a weight of a graph that was read from this source."""
        (location,) = weight.locations
        return self._variables[location]

    @property
    def state_variables(self) -> list[Any]:
        return [self._variables[Location(name)] for name in self.state]

    def _inputs(self, given: InputSpecs, closes_axes: bool) -> tuple[Any, list[Value]]:
        declared = self._declared()
        if declared is None and given is None:
            declared = self._built_with()
        if declared is None and given is None:
            raise PortsError(
                f"{self.model.name} does not say what it takes. Pass --input-shape or --example."
            )
        if declared is None:
            only = flatten(given)
            structure = only[0] if len(only) == 1 else given
            return structure, flatten(structure)
        own = flatten(declared)
        if given is None:
            return declared, own
        given = in_order(given, own)
        for value, other in zip(own, given, strict=True):
            if other.dtype == TEXT and (other.rank, value.shape[1:]) == (1, (1,)):
                continue  # a list of texts, for one column
            pairs = zip(value.shape, other.shape, strict=False)
            if value.rank != other.rank or any(a and b and a != b for a, b in pairs):
                raise PortsError(f"{value.name} has shape {value.shape}, not {other.shape}.")
            if closes_axes:
                value.shape = tuple(a or b for a, b in zip(value.shape, other.shape, strict=True))
        return declared, own

    def _declared(self) -> Any:
        model = self.model
        if tensors := getattr(model, "inputs", None) if model.built else None:
            structure = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", tensors))
            structure = (
                structure[0] if isinstance(structure, list) and len(tensors) == 1 else structure
            )
            return tf.nest.map_structure(_describe, structure)
        return None

    def _built_with(self) -> Value | None:
        """A subclassed model remembers the shape of its first input, but not its type."""
        shape = (self.model.get_build_config() or {}).get("input_shape")
        flat = shape and all(size is None or isinstance(size, int) for size in shape)
        return Value((None, *shape[1:])) if shape and flat else None

    def packed(self, tensors: list[Any]) -> Any:
        """Nested as the model takes them."""
        by_input = dict(zip(self.inputs, tensors, strict=True))
        return tf.nest.map_structure(by_input.__getitem__, self.structure)

    def call(self, tensors: list[Any], training: bool = False) -> Any:
        packed = self.packed(tensors)
        parameters = inspect.signature(type(self.model).call).parameters.values()
        required = [
            p for p in parameters if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD
        ]
        separate = len([p for p in required if p.name not in ("self", "training", "mask")]) > 1
        with bounded_loops(tensors):
            return self.model(*(tensors if separate else [packed]), training=training)

    def build(self) -> None:
        """Give a model that was never called its weights."""
        if self.model.built and all(map(_needs_no_building, self.model._flatten_layers())):
            return
        blanks = [*map(blank, self.inputs)]
        before = self._frozen_variables()
        problem = f"{self.model.name} cannot be called on inputs of that shape"
        with layers.keeping(before), explained(problem):
            self.call(blanks)
        self.made_by_us = {*map(id, self._frozen_variables())} - {*map(id, before)}

    def _frozen_variables(self) -> list[Any]:
        every = filter(layers.is_layer, layers.operations(self.model))
        held = (v for x in every for v in (*layers.own_weights(x), *layers.rnn_states(x)))
        return [variable for variable in held if not variable.trainable]

    def assign(self, weights: list[Weight], for_good: bool = False) -> Callable[[], object]:
        """Put these into the live model, and give a function that puts back what was there."""
        variables = [self.variable_of(weight) for weight in weights]
        before = [(variable, np.array(variable.numpy())) for variable in variables]
        for variable, weight in zip(variables, weights, strict=True):
            variable.assign(weight.array)
        return lambda: [variable.assign(array) for variable, array in before]

    def unfilled(self, weights: list[Weight]) -> list[str]:
        """A fixed table in a custom layer, as of rotary frequencies, is the code's."""
        filled = {id(self.variable_of(weight)) for weight in weights}
        return [
            f"{layer.name}/{layers.weight_name(variable)}"
            for layer in filter(layers.is_layer, layers.operations(self.model))
            for variable in layers.own_weights(layer)
            if id(variable) not in filled and "float" in str(variable.dtype)
            if variable.trainable or not layer.trainable or layers.stock_class(layer)
        ]

    def save_weights(self, path: Path) -> None:
        (self.model.save if path.suffix == ".keras" else self.model.save_weights)(str(path))

    def run(
        self,
        arrays: list[np.ndarray],
        on_layer: OnLayer | None = None,
        rounding: Rounding | None = None,
    ) -> list[np.ndarray]:
        """The outputs, from Keras itself on the CPU."""
        with layers.patched(listening(self.model, on_layer, rounding)), tf.device("CPU"):
            tensors = [tf.constant(array) for array in arrays]
            with layers.keeping(self.state_variables), users_code():
                outputs = self.call(tensors)
                # Before the state is put back, since a layer may give its variable as it is.
                results = [as_numbers(np.asarray(y)) for y in flatten(outputs) if y is not None]
        self.output_naming = Naming.of(outputs)
        layer_names = getattr(self.model, "output_names", None) or ()
        if not self.output_naming.keyed and len(layer_names) == len(self.output_naming.names):
            self.output_naming = Naming(list(layer_names))
        return results

    def watching(self, found: Thresholds) -> AbstractContextManager[None]:
        return thresholds.watching(found)

    def caveats(self, arrays: list[np.ndarray]) -> list[str]:
        return []


def _needs_no_building(layer: Any) -> bool:
    """The lookup inside a `TextVectorization` never counts as built."""
    return getattr(layer, "built", True) or hasattr(layer, "lookup_table")


def blank(value: Value) -> tf.Tensor:
    """One row of zeros, or of text."""
    shape = [1, *(size or 32 for size in value.shape[1:])]
    return tf.fill(shape, PLAIN_TEXT) if value.dtype == TEXT else tf.zeros(shape, value.dtype)


def _describe(tensor: Any) -> Value:
    dtype = tf.as_dtype(tensor.dtype).name
    if getattr(tensor, "sparse", False) or getattr(tensor, "ragged", False):
        raise PortsError(
            f"The input {tensor.name} is sparse or ragged; a port takes dense tensors and text."
        )
    return Value((None, *tensor.shape[1:]), dtype, tensor._keras_history[0].name)
