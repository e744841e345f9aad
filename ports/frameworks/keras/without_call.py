"""A model that has a `train_step` and no `call`, as most VAEs and GANs do."""

from contextlib import suppress
from typing import Any

from ports.errors import ModelError, PortsError, users_code
from ports.frameworks.keras import layers, state
from ports.frameworks.keras.run import Source, blank


def lacks_a_call(source: Source) -> bool:
    is_inherited = type(source.model).call is source.keras.Model.call
    return is_inherited and "train_step" in state.own_methods(source.model)


def give_a_call(source: Source) -> str:
    """That of its first part to take the inputs, whose name this gives. It is done to a copy."""
    model, name = source.model, _first_part(source)

    def call(self: Any, inputs: Any, training: bool | None = None, **_: Any) -> Any:
        return getattr(self, name)(inputs, training=training)

    kind = type(model)
    members = {"call": call, "__module__": kind.__module__}
    source.model = object.__new__(type(kind.__name__, (kind,), members))
    vars(source.model).update(vars(model), built=True)
    # Keras notes which arguments `call` takes when a model is made.
    made = type("Blank", (source.keras.Model,), {"call": call})()
    vars(source.model).update({k: x for k, x in vars(made).items() if k.startswith("_call_")})
    return name


def _first_part(source: Source) -> str:
    inputs = source.packed([*map(blank, source.inputs)])
    for name, part in vars(source.model).items():
        if isinstance(part, source.keras.layers.Layer) and layers.all_weights(part):
            with suppress(ModelError), users_code():
                part(inputs, training=False)
                return name
    raise PortsError(
        f"{source.name} has no `call`, and none of its built parts takes those inputs.",
        "Give it a `call`, or pass an example of what `fit` gets.",
    )
