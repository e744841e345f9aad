"""PyTorch's convolutions and pools also take one example, without a batch axis."""

import dataclasses
import functools
from typing import Any, cast

from ports.graph.core import Value
from ports.ops.indexing import along, with_new_axis
from ports.ops.registry import Function
from ports.ops.torch_call import TorchCall
from ports.ops.windows import spatial_rank


def batch_is_optional(reader: Function) -> Function:
    """The reader then gets a batch of one."""

    @functools.wraps(reader)
    def read(call: TorchCall, x: Value, *args: Any, **kwargs: Any) -> Value | list[Value]:
        if x.rank != spatial_rank(call.kind) + 1:
            return reader(call, x, *args, **kwargs)
        inner = dataclasses.replace(call, results=[*map(_as_a_batch, call.results)])
        batch = with_new_axis(call, x, 0)
        batch.examples = _as_a_batch(x).examples
        found = reader(inner, batch, *args, **kwargs)
        return [along(call, y, 0, 0) for y in (found if isinstance(found, list) else [found])]

    return cast(Function, read)


def _as_a_batch(value: Value) -> Value:
    examples = tuple((1, *shape) for shape in value.examples)
    return Value((1, *value.shape), value.dtype, examples=examples)
