"""How a Keras 2 or 3 model was made. Most layers keep their arguments, for `get_config`."""

import copy
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ports.errors import ModelError, users_code
from ports.frameworks.construction import (
    Outline,
    Settings,
    is_number,
    is_plain,
    named_parameters,
    numbers_in,
    settings_among,
)
from ports.frameworks.keras import function_calls, function_scopes, layers
from ports.frameworks.keras.names import has_own_call
from ports.frameworks.opened import keras_version
from ports.graph.core import Origin

PLUMBING: tuple[str, ...] = ("name", "dtype", "trainable", "autocast")
OF_KERAS = re.compile(r"(tf_)?keras\.src\.")
# Keras chooses these attributes, or changes them when a layer is built or compiled.
NOT_FROM_ARGUMENTS = re.compile(r"^_|^(name|build|call|loss)$|axis|axes|seed|_execution$|^jit_")

without_values = nullcontext  # a subclassed model has no weights until it is called
watched = function_calls.watched
knows_its_functions = function_scopes.is_watched
add_function_scopes = function_scopes.add_function_scopes


def building_quickly() -> AbstractContextManager[None]:
    """Keras 3 traces a layer before its first call, anew at each depth. The call alone will do."""
    module = sys.modules.get("keras.src.layers.layer")
    patch = module, "might_have_unbuilt_state", lambda layer: False
    return layers.patched([patch] if module else [])


def is_stock(model: Any) -> bool:
    return bool(OF_KERAS.match(type(model).__init__.__module__))


def make_like(model: Any, /, **arguments: Any) -> Any:
    made = type(model)(**arguments)
    setattr(made, "name" if keras_version(model) == 3 else "_name", model.name)
    return made


def copied(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: _copied(value) for name, value in arguments.items()}


def _copied(value: Any) -> Any:
    """Keras's own lists and dicts become plain ones, and a layer a new one of its kind."""
    if isinstance(value, Mapping):
        return copied(dict(value))
    if isinstance(value, list):
        return [_copied(item) for item in value]
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return tuple(_copied(item) for item in value)
    if _is_layer(value):
        return type(value).from_config(value.get_config())
    return copy.deepcopy(value)


def _is_layer(value: object) -> bool:
    return not isinstance(value, type) and keras_version(value) is not None


def recorded_arguments(model: Any) -> dict[str, Any]:
    config = _automatic_config(model)
    if config is None:
        # `get_config` may give a default only because its base class does.
        parameters = named_parameters(type(model))
        config = {
            name: value
            for name, value in _own_config(model).items()
            if name in parameters and repr(value) != repr(parameters[name].default)
        }
    return copied({name: value for name, value in config.items() if name not in PLUMBING})


def _automatic_config(layer: Any) -> dict[str, Any] | None:
    """What Keras noted of the call. For a Keras 3 model, that is always the defaults."""
    if keras_version(layer) == 3 and hasattr(layer, "compile"):
        return None
    automatic = getattr(layer, "_auto_config", None)
    return automatic.config if automatic else None


def _own_config(layer: Any) -> dict[str, Any]:
    """What the author's `get_config` gives, but for objects, which it has serialised."""
    if OF_KERAS.match(type(layer).get_config.__module__):
        return {}
    try:
        with users_code():
            config = dict(layer.get_config())
    except ModelError:
        return {}
    return {k: v for k, v in config.items() if is_plain(v) and "class_name" not in repr(v)}


def outline(model: Any) -> Outline:
    """Without weights, so that a model that was never called has part of a built one's."""
    return dict(_entries((), model, ()))


def _entries(place: tuple[Any, ...], value: Any, around: tuple[int, ...]) -> Iterator[Any]:
    if id(value) in around:  # a layer may refer to the model that holds it
        return
    yield from numbers_in(place, value)
    if inspect.isfunction(value):
        yield place, value.__name__
    if isinstance(value, str):
        yield place, value
    if _is_layer(value):
        yield (*place, "class"), type(value).__qualname__
        parts = {k: v for k, v in vars(value).items() if not NOT_FROM_ARGUMENTS.search(k)}
        for name in named_parameters(type(value)):  # attention keeps `_num_heads`
            if is_number(private := vars(value).get(f"_{name}")):
                parts[f"_{name}"] = private
        if not is_stock(value) and (automatic := getattr(value, "_auto_config", None)):
            given = automatic.config.items()
            parts["arguments"] = {name: item for name, item in given if is_number(item)}
        if layers.stock_class(value) and hasattr(value, "layers"):
            parts["layers"] = [x for x in value.layers if type(x).__name__ != "InputLayer"]
    elif isinstance(value, list | tuple) and value and not is_plain(value):
        yield (*place, "length"), len(value)
        parts = dict(enumerate(value))
    elif isinstance(value, Mapping):
        parts = dict(value)
    else:
        return
    for name, part in parts.items():
        yield from _entries((*place, name), part, (*around, id(value)))


def knows_its_settings(model: Any) -> bool:
    return True


def settings_of(model: Any) -> dict[str | int, Settings]:
    found: dict[str | int, Settings] = {}
    for layer in filter(layers.is_layer, layers.operations(model)):
        if not is_stock(layer):
            parameters = named_parameters(type(layer))
            defaults = {name: parameter.default for name, parameter in parameters.items()}
            # Keras 2 records only what was passed. Without a record, a default may be untrue.
            known = vars(layer) if _automatic_config(layer) is None else defaults
            settings = settings_among(type(layer), known | recorded_arguments(layer))
            found["" if layer is model else id(layer)] = settings
        elif has_own_call(layer):  # with a stock constructor: attention keeps `_num_heads`
            kept = {name.lstrip("_"): value for name, value in vars(layer).items()}
            found[id(layer)] = settings_among(type(layer), kept)
    return found


def key_of(scope: Origin) -> int:
    return scope.layer
