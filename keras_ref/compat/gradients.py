"""A gradient of one's own, on each of Keras's backends."""

from collections.abc import Callable
from typing import Any

from keras import ops


def with_gradient(y: Any, inputs: Any, backward: Callable[..., Any], *saved: Any) -> Any:
    """`y`, whose gradient goes only to `inputs`, as `backward(gradient, *saved)` gives it."""
    several = isinstance(inputs, tuple)
    inputs = inputs if several else (inputs,)
    # JAX needs the tensors as arguments, and the sizes as plain numbers.
    tensors = [y, *(item for item in saved if not isinstance(item, int))]
    fixed = [ops.stop_gradient(ops.convert_to_tensor(x)) for x in tensors]

    @ops.custom_gradient
    def replaced(*arguments: Any) -> Any:
        result, *kept = arguments[len(inputs) :]

        def gradients(*args: Any, upstream: Any = None) -> Any:
            # The torch backend passes the gradient by name, and the others by position.
            gradient, rest = args[0] if upstream is None else upstream, iter(kept)
            found = backward(gradient, *(x if isinstance(x, int) else next(rest) for x in saved))
            return *(found if several else (found,)), *[None] * len(fixed)

        return ops.copy(result), gradients

    return replaced(*map(ops.convert_to_tensor, inputs), *fixed)
