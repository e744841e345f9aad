"""Facts about live layers, the same for Keras 2 and 3, and a way to listen to their calls."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from ports.graph.core import Initializer

STOCK_MODULES = re.compile(r"(tf_)?keras\.src\.(layers|legacy|ops|engine|models)\.")
# A subclass that changes only these still computes what its stock base does.
HARMLESS = {"__init__", "get_config", "from_config", "compute_output_shape", "compute_mask"}
NOT_THERE = object()

Patch = tuple[Any, str, Any]


def operations(model: Any) -> list[Any]:
    """The model, every layer in it, and Keras 3's `keras.ops` nodes."""
    layers = list(model._flatten_layers()) if is_layer(model) else [model]
    nodes = (node for layer in layers for node in getattr(layer, "_operations", ()))
    return list({id(item): item for item in (*layers, *nodes)}.values())


def is_layer(item: object) -> bool:
    return hasattr(item, "weights")


def is_stock(item: Any) -> bool:
    """Whether it is Keras's own, live or as it is saved. Older files do not name the module."""
    module = item.get("module", "keras") if isinstance(item, dict) else item.__module__
    return (module or "").partition(".")[0] in ("keras", "tf_keras", "tensorflow")


def stock_class(layer: Any) -> Any:
    """The Keras class that a layer behaves as, or None for a custom layer."""
    return _stock_base(layer.__class__)


@functools.cache
def _stock_base(kind: type) -> type | None:
    for index, base in enumerate(kind.__mro__):
        if STOCK_MODULES.match(base.__module__):
            added = (item for own in kind.__mro__[:index] for item in vars(own).items())
            changed = {
                name for name, item in added if inspect.isfunction(item) and hasattr(base, name)
            }
            return None if changed - HARMLESS else base
    return None


def is_named(layer: Any) -> bool:
    """Whether a person chose its name."""
    plain = re.sub(r"_\d+$|_", "", layer.name).lower()
    kind = type(layer).__name__.replace("_", "").lower()
    generic = plain in (kind, "model", "functional") or plain.startswith(("tf.", "tfoplayer"))
    return not generic


def adapted_statistics(layer: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """The mean and variance of a `Normalization` layer, unless its constructor was given them."""
    stock = stock_class(layer)
    if stock is None or stock.__name__ != "Normalization" or layer.input_mean is not None:
        return None
    return np.asarray(layer.mean), np.asarray(layer.variance)


def activation_name(function: Any) -> str | None:
    module = getattr(function, "__module__", None) or ""
    return function.__name__ if re.match(r"(tf_)?keras\.src\.activations", module) else None


@contextmanager
def patched(patches: list[Patch]) -> Iterator[None]:
    """Set attributes on these objects alone, past Keras's tracking, and put everything back."""
    before = [(item, name, vars(item).get(name, NOT_THERE)) for item, name, _ in patches]
    try:
        for item, name, value in patches:
            item.__dict__[name] = value
        yield
    finally:
        for item, name, value in reversed(before):
            if value is NOT_THERE:
                item.__dict__.pop(name, None)
            else:
                item.__dict__[name] = value


def listening(layer: Any, listener: Callable[..., Any]) -> Patch:
    """A patch that sends the layer's calls to `listener(layer, call, *args, **kwargs)`."""
    call = layer.call

    @functools.wraps(call)
    def listen(*args: Any, **kwargs: Any) -> Any:
        return listener(layer, call, *args, **kwargs)

    return layer, "call", tf.autograph.experimental.do_not_convert(listen)


def own_weights(layer: Any) -> list[Any]:
    if hasattr(layer, "_trainable_variables"):
        return [*layer._trainable_variables, *layer._non_trainable_variables]
    return [*filter(_is_variable, (*layer._trainable_weights, *layer._non_trainable_weights))]


def all_weights(layer: Any) -> list[Any]:
    """With those of the layers in it."""
    return [*filter(_is_variable, getattr(layer, "weights", ()))]


def _is_variable(weight: Any) -> bool:
    """Keras 2 also lists a lookup's table."""
    return hasattr(weight, "assign")


def rnn_states(layer: Any) -> list[Any]:
    """The variables of a stateful recurrent layer, which are not among its weights."""
    if not (getattr(layer, "stateful", False) and hasattr(layer, "cell")):
        return []
    return [state for state in tf.nest.flatten(layer.states) if hasattr(state, "assign")]


@contextmanager
def keeping(variables: list[Any]) -> Iterator[None]:
    """They end with the values that they began with."""
    before = [np.array(variable.numpy()) for variable in variables]
    try:
        yield
    finally:
        for variable, array in zip(variables, before, strict=True):
            variable.assign(array)


def port_variables(model: Any) -> dict[str, Any]:
    """A written port's variables, under the names that the writer's `Location`s have."""
    return {
        f"{layer.name}/{place}": variable
        for layer in model.layers
        for place, variable in enumerate(layer.weights)
    }


def weight_name(variable: Any) -> str:
    return variable.name.rpartition("/")[2].removesuffix(":0")


def initializers(layer: Any) -> dict[str, Any]:
    """The initialiser of each of a layer's own weights, by the weight's name."""
    names = [weight_name(variable) for variable in own_weights(layer)]
    if not names:
        return {}
    if (stock := stock_class(layer)) and stock.__name__ == "SpectralNormalization":
        return initializers(layer.layer)  # whose kernel it holds too
    found = {}
    for name in names if stock_class(layer) else ():
        stems = name, name.removesuffix("_kernel").removeprefix("reverse_")
        if name == "kernel" and hasattr(layer, "depthwise_initializer"):
            stems = "depthwise", name
        candidates = (getattr(layer, f"{stem}_initializer", None) for stem in stems)
        found[name] = next(filter(None, candidates), None)
    # EinsumDense adapts its initialiser to the equation as it builds, and LoRA's are not kept.
    is_settled = not (hasattr(layer, "equation") or getattr(layer, "lora_enabled", False))
    if any(found.values()) and is_settled:
        return found
    return _initializers_by_rebuilding(layer) or found


def _initializers_by_rebuilding(layer: Any) -> dict[str, Any]:
    """Keras forgets how a weight began, so watch a copy of the layer make its own."""
    found = []
    try:
        twin = layer.__class__.__new__(layer.__class__)
        add_weight = twin.add_weight

        def watch(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(add_weight).bind(*args, **kwargs).arguments
            variable = add_weight(*args, **kwargs)
            found.append((variable, given.get("initializer") or "glorot_uniform"))
            return variable

        vars(twin)["add_weight"] = watch
        config = layer.get_config()
        if type(layer).from_config.__func__.__module__.startswith(("keras.", "tf_keras.")):
            twin.__init__(**config)
        else:
            twin = type(layer).from_config(config)
            add_weight, vars(twin)["add_weight"] = twin.add_weight, watch
        if built_with := layer.get_build_config():
            twin.build_from_config(built_with)
        by_variable = {id(variable): initializer for variable, initializer in found}
        pairs = zip(own_weights(layer), own_weights(twin), strict=True)
        return {weight_name(ours): by_variable.get(id(theirs)) for ours, theirs in pairs}
    except Exception:  # a layer that cannot be rebuilt has unknown initialisers, which is reported
        return {}


def describe_initializer(
    keras: Any, initializer: Any, shape: tuple[int, ...]
) -> Initializer | None:
    """Its distribution, or None for a custom one."""
    if isinstance(initializer, str | dict | type):
        initializer = keras.initializers.get(initializer)
    if not re.match(r"(tf_)?keras\.|tensorflow\.", type(initializer).__module__):
        return None
    kinds = {base.__name__ for base in type(initializer).__mro__}
    if "VarianceScaling" in kinds:
        window = int(np.prod(shape[:-2]))
        fans = [window * size for size in (shape[-2:] if len(shape) > 1 else (shape or (1,)) * 2)]
        if getattr(initializer, "input_axes", None) is not None:
            sides = initializer.input_axes, initializer.output_axes
            fans = [int(np.prod([shape[axis] for axis in axes])) for axes in sides]
        fan = {"fan_in": fans[0], "fan_out": fans[1]}.get(initializer.mode, sum(fans) / 2)
        form = {"normal": "truncated_normal"}.get(
            initializer.distribution, initializer.distribution
        )
        return Initializer("variance", (initializer.scale, initializer.mode, form, max(fan, 1)))
    if "Orthogonal" in kinds:
        return Initializer("orthogonal", (initializer.gain, max(np.prod(shape[:-1]), shape[-1])))
    if kinds & {"Zeros", "Ones", "Constant"}:
        value = np.asarray(getattr(initializer, "value", "Ones" in kinds), np.float32)
        return Initializer("constant", (float(str(value.flat[0])),)) if value.size == 1 else None
    if "STFT" in kinds:
        return _fourier_basis(initializer)
    for kind, name, attributes in (
        ("RandomUniform", "uniform", ("minval", "maxval")),
        ("RandomNormal", "normal", ("mean", "stddev")),
        ("TruncatedNormal", "truncated_normal", ("mean", "stddev")),
        ("Identity", "identity", ("gain",)),
    ):
        if kind in kinds:
            return Initializer(name, tuple(float(getattr(initializer, a)) for a in attributes))
    return None


def _fourier_basis(initializer: Any) -> Initializer | None:
    """None for a window that PyTorch does not have."""
    window = "" if initializer.window is None else initializer.window
    if not (isinstance(window, str) and window in ("", "hann", "hamming", "blackman", "bartlett")):
        return None
    norm = {"density": 2, "spectrum": 1, None: 0}[initializer.scaling]
    return Initializer("fourier", (initializer.side, window, bool(initializer.periodic), norm))


@contextmanager
def as_one_graph(model: Any) -> Iterator[None]:
    """For tracing: each `tf.function` inside is opened, and layers open no name scope.

    Keras wraps some convolutions in one, and allows names that TensorFlow rejects as a scope.
    """
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        with patched([(item, "_open_name_scope", nullcontext) for item in operations(model)]):
            yield
    finally:
        tf.config.run_functions_eagerly(before)
