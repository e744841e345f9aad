"""The models that a model holds and trains in its own step, as a GAN does."""

from typing import Any

from ports.errors import PortsError
from ports.frameworks.keras import state
from ports.frameworks.keras.run import Source
from ports.frameworks.structures import flatten


def parts_of(model: Any) -> dict[str, Source]:
    """By attribute. There are none unless they hold all that trains, and know their inputs."""
    held = {name: x for name, x in vars(model).items() if hasattr(type(x), "fit") and x.weights}
    in_parts = {id(weight) for part in held.values() for weight in part.weights}
    has_own_step = "train_step" in state.own_methods(model)
    if not (has_own_step and in_parts.issuperset(map(id, model.trainable_weights))):
        return {}
    try:
        return {name: Source(part, None, closes_axes=False) for name, part in held.items()}
    except PortsError:
        return {}


def side_by_side(parts: dict[str, Source]) -> Any:
    """A model that takes the inputs of all in one list, and gives their outputs in another."""
    base: Any = next(iter(parts.values())).keras.Model

    class Parts(base):
        def call(self, inputs: list[Any], training: bool | None = None) -> list[Any]:
            remaining, outputs = iter(inputs), []
            for part in parts.values():
                own = part.packed([next(remaining) for _ in part.inputs])
                outputs += flatten(part.model(own, training=training))
            return outputs

    model = Parts()
    for name, part in parts.items():
        setattr(model, name, part.model)
    return model
