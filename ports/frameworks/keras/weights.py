"""A live model's weights as plain records, with what its layers ask of training."""

from typing import Any

import numpy as np

from ports.frameworks.keras import layers
from ports.graph.core import Note, Weight


class Weights:
    def __init__(self, keras: Any, model: Any) -> None:
        self.by_variable: dict[int, Weight] = {}
        self.by_handle: dict[int, Weight] = {}
        self.layer_names: dict[Weight, str] = {}
        self.notes: list[Note] = []
        trainable = {id(variable) for variable in model.trainable_weights}
        for layer in filter(layers.is_layer, layers.operations(model)):
            initializers = layers.initializers(layer)
            for variable in layers.own_weights(layer):
                if id(variable) in self.by_variable:
                    continue
                name, array = layers.weight_name(variable), np.asarray(variable.numpy())
                initializer = layers.describe_initializer(
                    keras, initializers.get(name), array.shape
                )
                if not layers.stock_class(layer):  # whose code calls it by its attribute
                    name = next((k for k, v in vars(layer).items() if v is variable), name)
                weight = Weight(
                    name, array, id(variable) in trainable, initializer, variable=variable
                )
                self.by_variable[id(variable)] = self.by_handle[id(variable.handle)] = weight
                self.layer_names[weight] = layer.name
                if weight.trainable:
                    self._note_training(layer, variable, weight)
            if getattr(layer, "activity_regularizer", None):
                self._note(
                    layer, "activity_regularizer", "It has an activity regulariser.", ADD_TO_LOSS
                )

    def of(self, layer: Any) -> list[Weight]:
        return [self.by_variable[id(variable)] for variable in getattr(layer, "weights", ())]

    def _note_training(self, layer: Any, variable: Any, weight: Weight) -> None:
        stem = weight.name.removesuffix("_kernel")
        weight.regularizer = getattr(variable, "regularizer", None) or getattr(
            layer, f"{stem}_regularizer", None
        )
        if weight.regularizer or getattr(layer, "_callable_losses", None):
            self._note(layer, "regularizer", "Its weights have a regulariser.", ADD_TO_LOSS)
        if variable.constraint:
            fix = "Apply it after each optimizer step."
            self._note(layer, "constraint", "Its weights have a constraint.", fix)
        if weight.initializer is None:
            message = "Its initialiser is custom, so without weights the port starts otherwise."
            self._note(layer, "initializer", message, "Add it to `initialize` in model.py.")

    def _note(self, layer: Any, cause: str, message: str, fix: str) -> None:
        self.notes.append(Note(cause, layer.name, message, fix))


ADD_TO_LOSS = "Add the penalty to your loss: a module does not carry it."
