"""A `tf.Module`, live or saved, as a Keras model that calls it and has its variables as weights."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from ports.codegen.names import Namespace, class_name, identifier
from ports.errors import PortsError, explained
from ports.frameworks.keras.inlining import op_by_op

ENDPOINTS = ("__call__", "serve")  # the second is what `model.export` writes
MAX_PARTS_OF_A_NAME = 2

Specs = dict[str, tf.TensorSpec]  # of the inputs, by name
Function = Callable[[list[tf.Tensor], bool], Any]  # of the inputs, and of whether it trains


def of_live(module: tf.Module) -> keras.Model:
    if not callable(module):
        raise PortsError(f"{type(module).__name__} is a tf.Module without `__call__`.")
    name, method = type(module).__name__, module.__call__
    if getattr(method, "input_signature", None):
        with explained(f"{name} cannot be traced with its input signature"):
            function = method.get_concrete_function()
        return _of_concrete(name, module, function)
    has_modes = "training" in inspect.signature(method).parameters

    def call(inputs: list[tf.Tensor], training: bool) -> Any:
        return module(*inputs, training=training) if has_modes else module(*inputs)

    return _as_model(name, module, call, {})


def of_saved(loaded: Any, folder: Path) -> keras.Model:
    name = class_name(folder.resolve().name, "Model")
    return _of_concrete(name, loaded, _endpoint(loaded, folder))


def _of_concrete(name: str, module: Any, function: Any) -> keras.Model:
    function.owner = module  # whose variables and tables would go with it
    signature = function.structured_input_signature
    leaves = tf.nest.flatten(signature)

    def call(inputs: list[tf.Tensor], training: bool) -> Any:
        if not tf.executing_eagerly():
            return op_by_op(function, inputs)
        remaining = iter(inputs)
        given = [next(remaining) if isinstance(leaf, tf.TypeSpec) else leaf for leaf in leaves]
        args, kwargs = tf.nest.pack_sequence_as(signature, given)
        return function(*args, **kwargs)

    specs = _named([leaf for leaf in leaves if isinstance(leaf, tf.TypeSpec)])
    return _as_model(name, module, call, specs)


def _endpoint(loaded: Any, folder: Path) -> Any:
    """The one function that the model is called by."""
    for name in ENDPOINTS:
        functions = getattr(getattr(loaded, name, None), "concrete_functions", [])
        if len(functions) == 1:
            return functions[0]
    signatures = loaded.signatures
    if "serving_default" in signatures:
        return signatures["serving_default"]
    if len(signatures) == 1:
        return next(iter(signatures.values()))
    raise PortsError(
        f"{folder} has {len(signatures)} signatures, so it is not clear how to call it.",
        "Save it with the function to convert as `signatures=`.",
    )


def _named(specs: list[tf.TypeSpec]) -> Specs:
    names, found = Namespace(), {}
    for spec in specs:
        if type(spec) is not tf.TensorSpec or not spec.shape.rank:
            raise PortsError(f"An input is {spec}, and not a dense batch of a known rank.")
        found[names.claim(identifier(spec.name or "", "inputs"))] = spec
    return found


def _as_model(name: str, module: Any, function: Function, specs: Specs) -> keras.Model:
    if keras.backend.backend() != "tensorflow":
        raise PortsError(
            f"Keras runs on {keras.backend.backend()} here, and a tf.Module is read on TensorFlow.",
            "Save it with `tf.saved_model.save`, and convert that with `ports convert`.",
        )

    def call(self: keras.Model, inputs: Any, training: bool = False) -> Any:
        return function(tf.nest.flatten(inputs), training)

    model = type(name, (keras.Model,), {"call": call})()
    names = Namespace(dir(model))
    for wanted, variable in _variables(module):
        attribute = names.claim(identifier(wanted, "weight"))
        # Given a variable of TensorFlow's, Keras wraps it and makes no copy.
        shape, dtype, trainable = variable.shape, variable.dtype.name, variable.trainable
        weight = keras.Variable(variable, shape, dtype, trainable, name=attribute)
        setattr(model, attribute, weight)
    model.built = True
    model.inputs = [
        keras.Input(batch_shape=spec.shape, dtype=spec.dtype.name, name=input_name)
        for input_name, spec in specs.items()
    ]
    # A function checks its signature, as a Keras model does not.
    model.only_batch_size = next((x.shape[0] for x in model.inputs if x.shape[0]), None)
    return model


def _variables(module: Any) -> list[tuple[str, tf.Variable]]:
    """Each with the end of its own name, or of the path of attributes that leads to it."""
    found, seen = [], {id(module)}
    pending: list[tuple[list[str], Any]] = [([], module)]
    while pending:
        path, item = pending.pop(0)
        if isinstance(item, tf.Variable):
            own = item.name.removesuffix(":0").split("/")
            is_listed = path[0].endswith("variables")  # as by Keras, where the path says nothing
            found.append(("_".join(own[-MAX_PARTS_OF_A_NAME:] if is_listed else path), item))
            continue
        for attribute, child in tf.train.TrackableView.children(item).items():
            if id(child) not in seen:
                seen.add(id(child))
                pending.append(([*path, attribute], child))
    return found
