"""Compiling a user's model for a while, with nothing left of that afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ports.errors import users_code
from ports.frameworks.keras import layers, state
from ports.frameworks.keras.run import Source
from ports.frameworks.keras.training import losses
from ports.frameworks.opened import Compiled


@contextmanager
def compiled_anew(
    source: Source, compiled: Compiled | None, optimizer: Any, eagerly: bool = True
) -> Iterator[None]:
    """With the losses in `compiled`, if that is given."""
    arguments = losses.compile_arguments(source, compiled) if compiled else {}
    # An own step finds as much in `self.metrics` as it does in `fit`, though none is computed.
    has_metrics = compiled and (compiled.metrics or compiled.weighted_metrics)
    arguments["metrics"] = [] if has_metrics else None
    attributes = attributes_of_compile(source, optimizer, run_eagerly=eagerly, **arguments)
    patches = [(source.model, name, value) for name, value in attributes.items()]
    with state.restoring(source.model), layers.patched(patches):
        yield


def attributes_of_compile(source: Source, optimizer: Any, **arguments: Any) -> dict[str, Any]:
    """The attributes that `compile` would set on the source. A blank model takes them instead."""
    names: list[str] = []

    class Blank(source.keras.Model):  # type: ignore[name-defined]
        def __setattr__(self, name: str, value: Any) -> None:
            names.append(name)
            super().__setattr__(name, value)

    blank = Blank(dtype="float32")  # or under a global policy it would scale the loss
    blank.output_names = getattr(source.model, "output_names", None)
    names.clear()
    with users_code():
        blank.compile(optimizer, jit_compile=False, **arguments)
    return {name: value for name, value in vars(blank).items() if name in names}
