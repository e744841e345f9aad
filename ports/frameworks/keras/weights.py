"""A live model's weights as plain records, with what its layers ask of training."""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

import numpy as np

from ports.frameworks.keras import cells, layers
from ports.frameworks.keras.layers import is_stock
from ports.frameworks.keras.run import Source
from ports.graph.core import Initializer, Note, Weight, WeightRule
from ports.report.causes import Cause

REGULARIZERS = ("L1", "L2", "L1L2")
CONSTRAINTS = ("MaxNorm", "MinMaxNorm", "UnitNorm", "NonNeg")
ZEROS = Initializer("constant", (0.0,))
RNN_STATES = ("hidden", "cell")
PENALISED = "Its weights have a regulariser."
ADD_TO_LOSS = "Add the penalty to your loss: a module does not carry it."


class Weights:
    def __init__(self, source: Source, known: Iterable[Weight] = ()) -> None:
        """`known` are those of a graph that was read from it already, and are used again."""
        by_location = {weight.locations: weight for weight in known}
        keras, model = source.keras, source.model
        self.by_variable: dict[int, Weight] = {}
        self.by_handle: dict[int, Weight] = {}
        self.layer_names: dict[Weight, str] = {}
        self.notes: list[Note] = []
        trainable = {id(variable) for variable in model.trainable_weights}
        every_layer = list(filter(layers.is_layer, layers.operations(model)))
        regularizers = _regularizers(model, every_layer)
        for layer in every_layer:
            initializers = layers.initializers(layer)
            for variable in layers.own_weights(layer):
                if id(variable) in self.by_variable:
                    continue
                name, array = layers.weight_name(variable), np.asarray(variable.numpy())
                initializer = layers.describe_initializer(
                    keras, initializers.get(name), array.shape
                )
                if name == "bias" and cells.opens_its_forget_gate(layer, every_layer):
                    initializer = Initializer("forget_gate") if initializer == ZEROS else None
                if not layers.stock_class(layer):  # whose code calls it by its attribute
                    name = next((k for k, v in vars(layer).items() if v is variable), name)
                weight = Weight(
                    name,
                    array,
                    id(variable) in trainable,
                    initializer,
                    locations=(source.location_of(variable),),
                    regularizer=_rule(regularizers.get(id(variable)), REGULARIZERS),
                    constraint=_rule(variable.constraint, CONSTRAINTS),
                )
                weight = by_location.get(weight.locations, weight)
                self.by_variable[id(variable)] = self.by_handle[id(variable.handle)] = weight
                self.layer_names[weight] = layer.name
                if weight.trainable:
                    self._note_training(layer, variable, weight)
            for place, variable in enumerate(layers.rnn_states(layer)):
                name = RNN_STATES[place] if place < len(RNN_STATES) else f"state_{place}"
                array, locations = np.array(variable.numpy()), (source.location_of(variable),)
                weight = Weight(name, array, False, None, locations)
                self.by_variable[id(variable)] = self.by_handle[id(variable.handle)] = weight
                self.layer_names[weight] = layer.name
            if getattr(layer, "_callable_losses", None) and layer.trainable_weights:
                self._note(layer, Cause.REGULARIZER, PENALISED, ADD_TO_LOSS)
            if getattr(layer, "activity_regularizer", None):
                message = "It has an activity regulariser."
                self._note(layer, Cause.ACTIVITY_REGULARIZER, message, ADD_TO_LOSS)

    def of(self, layer: Any) -> list[Weight]:
        return [self.by_variable[id(variable)] for variable in layers.all_weights(layer)]

    def _note_training(self, layer: Any, variable: Any, weight: Weight) -> None:
        if getattr(variable, "regularizer", None):
            self._note(layer, Cause.REGULARIZER, PENALISED, ADD_TO_LOSS)
        if weight.constraint:
            fix = "Apply it after each optimizer step."
            self._note(layer, Cause.CONSTRAINT, "Its weights have a constraint.", fix)
        if weight.initializer is None:
            message = "Its initialiser is custom, so without weights the port starts otherwise."
            self._note(layer, Cause.INITIALIZER, message, "Add it to `initialize` in model.py.")

    def _note(self, layer: Any, cause: Cause, message: str, fix: str) -> None:
        self.notes.append(Note(cause, layer.name, message, fix))


def _rule(item: Any, ported: tuple[str, ...]) -> WeightRule | None:
    if not item:
        return None
    kind = type(item).__name__
    if kind in ported and is_stock(type(item)):
        return WeightRule(kind, item.get_config())
    return WeightRule(getattr(item, "__name__", kind))


def _regularizers(model: Any, every_layer: list[Any]) -> dict[int, Any]:
    """Those that Keras adds to the loss, by the variable's id. Keras 2 adds frozen weights' too."""
    found = {id(v): getattr(v, "regularizer", None) for v in model.trainable_weights}
    for layer in every_layer:
        for entry in getattr(layer, "_callable_losses", ()):
            # Keras 2 keeps a regulariser only in a closure, which it binds to the variable.
            penalty = entry.args[0]
            if isinstance(penalty, functools.partial) and inspect.isfunction(penalty.func):
                enclosed = inspect.getclosurevars(penalty.func).nonlocals
                found |= {id(variable): enclosed.get("regularizer") for variable in penalty.args}
    return found
