"""All that a training step of a live Keras model can change, and putting it back."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from ports.frameworks.keras import layers
from ports.frameworks.keras.layers import is_stock

# What `fit` goes through on its way to an update.
TRAINING_METHODS = ("train_step", "compute_loss", "_compute_loss", "make_train_function", "fit")


def own_methods(model: Any) -> list[str]:
    """The training methods that the model, or a class of its user's, has replaced."""
    owners = [model, *(kind for kind in type(model).__mro__ if not is_stock(kind))]
    return [name for name in TRAINING_METHODS if any(name in vars(owner) for owner in owners)]


def reachable(model: Any) -> list[Any]:
    """The variables, layers, metrics and optimizers that the model holds or its methods name."""
    pending, found = [model], {}
    for name in own_methods(model):
        method = inspect.unwrap(getattr(model, name))
        if inspect.isfunction(method) or inspect.ismethod(method):
            named = inspect.getclosurevars(method)
            pending += [*named.nonlocals.values(), *named.globals.values()]
    while pending:
        item = pending.pop()
        if id(item) in found:
            continue
        if isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list | tuple):
            pending.extend(item)  # `+=` would defer to TensorFlow's wrapper of a tuple
        elif _may_hold_state(item.__class__):
            pending += getattr(item, "__dict__", {}).values()
        else:
            continue
        found[id(item)] = item
    return list(found.values())


@functools.cache
def _may_hold_state(kind: type) -> bool:
    of_keras = (base.__module__.startswith(("keras.", "tf_keras.")) for base in kind.__mro__)
    return issubclass(kind, tf.__internal__.tracking.Trackable) or any(of_keras)


def is_optimizer(item: object) -> bool:
    return hasattr(type(item), "apply_gradients")


@contextmanager
def restoring(model: Any) -> Iterator[None]:
    """Every variable ends as it began, and so do the model's and its optimizers' attributes."""
    items = reachable(model)
    values = [(item, item.read_value()) for item in items if isinstance(item, tf.Variable)]
    owners = [model, *filter(is_optimizer, items)]
    try:
        with layers.patched([(owner, *entry) for owner in owners for entry in vars(owner).items()]):
            yield
    finally:
        for variable, value in values:
            variable.assign(value)
