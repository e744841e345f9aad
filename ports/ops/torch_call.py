"""One call of a PyTorch function, and how its parameters become the weights of a layer."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ports.graph import mapping
from ports.graph.core import Value, Weight
from ports.graph.mapping import UNCHANGED, Location, Mapping
from ports.ops.registry import Call


@dataclass
class TorchCall(Call):
    inference: Any = ((), {})  # its arguments under `.eval()`; the reader gets those of training
    tied: set[str] = field(default_factory=set)  # parameters that other calls use in another way
    stored: set[Value] = field(default_factory=set)  # its parameters and buffers, as they are
    made: dict[Hashable, Any] = field(default_factory=dict)  # weights and joins, by all calls

    def whole(self, name: str, array: np.ndarray, trainable: bool) -> Weight:
        """A parameter as PyTorch holds it."""
        weight = Weight(name.rpartition(".")[2], array, trainable, None, (Location(name),))
        return self.made.setdefault(weight.locations, weight)

    def owns(self, *values: Value | None) -> bool:
        """Whether a stock layer can hold these: parameters of its own, all frozen or none."""
        given = [value for value in values if value]
        weights = [parameter(value) for value in given]
        own = all(weights) and not any(value.name in self.tied for value in given)
        return own and len({weight.trainable for weight in weights if weight}) <= 1

    def unless_idle(
        self, value: Value | None, neutral: float, beside: Value | None
    ) -> Value | None:
        """None for frozen zeros or ones beside a weight that trains, as ports from Keras have."""
        weight = parameter(value) if value else None
        idle = weight and not weight.trainable and np.all(weight.array == neutral)
        return None if idle and not self.owns(value, beside) else value

    def held(self, *parts: tuple[Value, Location]) -> Weight:
        """The weight, in Keras's layout, that PyTorch keeps in these parameters or buffers."""
        locations = tuple(location for _, location in parts)
        if locations not in self.made:
            weights = [parameter(value) for value, _ in parts]
            arrays = {
                value.name: weight.array if weight else value.constant
                for (value, _), weight in zip(parts, weights, strict=True)
            }
            trainable = any(weight and weight.trainable for weight in weights)
            name = locations[0].name.rpartition(".")[2]
            array = mapping.gather(locations, arrays)
            self.made[locations] = Weight(name, array, trainable, None, locations)
        return self.made[locations]

    def take(self, value: Value, way: Mapping = UNCHANGED) -> Weight:
        return self.held((value, Location(value.name, way)))

    def take_any(self, value: Value | None) -> Weight | None:
        return self.take(value) if value else None


def parameter(value: Value) -> Weight | None:
    """The weight that a value is, if it is a bare parameter."""
    return getattr(value.node.op, "weight", None) if value.node else None
