"""Tracing around the layers and functions that the user has registered ports for."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import tensorflow as tf

from ports.errors import ModelError, PortsError, users_code
from ports.frameworks.interception import intercepted
from ports.graph.core import Value
from ports.ops.custom import REGISTERED

TRIAL_SIZES = ((2, 16), (3, 24))  # of the batch, and of any other open axis


@contextmanager
def functions_intercepted(listener: Callable[..., Any]) -> Iterator[None]:
    """`listener(registration, original, *args, **kwargs)` hears of their calls."""
    with ExitStack() as stack:
        for registration in REGISTERED.values():
            if inspect.isfunction(registration.source):
                listen = functools.partial(listener, registration)
                stack.enter_context(intercepted(registration.source, listen))
        yield


def as_tensor(item: Any) -> Any:
    """A variable's values, and anything else as it is."""
    return tf.identity(tf.convert_to_tensor(item)) if hasattr(item, "assign") else item


def result_specs(run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """A `Value` for each result. What cannot be traced, or does not tell its shapes, is run."""
    with suppress(ModelError, PortsError), users_code():
        results = run(*args, **kwargs)
        return tf.nest.map_structure(lambda y: Value(tuple(y.shape), y.dtype.name), results)
    with tf.init_scope():  # where calls are eager
        trials = [_on_ones(run, (args, kwargs), *sizes) for sizes in TRIAL_SIZES]
    return tf.nest.map_structure(_spec_of_both, *trials)


def _on_ones(run: Callable[..., Any], arguments: Any, batch: int, length: int) -> Any:
    def made_up(item: Any) -> Any:
        if not tf.is_symbolic_tensor(item):
            return item
        shape = [size or (length if axis else batch) for axis, size in enumerate(item.shape)]
        return tf.ones(shape, item.dtype)

    args, kwargs = tf.nest.map_structure(made_up, arguments)
    return tf.nest.map_structure(tf.convert_to_tensor, run(*args, **kwargs))


def _spec_of_both(first: tf.Tensor, second: tf.Tensor) -> Value:
    sizes = zip(first.shape, second.shape, strict=True)
    return Value(tuple(a if a == b else None for a, b in sizes), first.dtype.name)
