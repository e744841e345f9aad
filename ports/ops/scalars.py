"""Integer tensors that stand where a size is expected, as in `x[:, : lengths.max()]`."""

from dataclasses import dataclass

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.graph.core import SIZE, Op, Size, Value
from ports.ops.indexing import along
from ports.ops.registry import Call, sizes
from ports.ops.shape import Join
from ports.ops.sizes import packed

# The inputs of TensorFlow's ops that are a size, or a vector of sizes.
SIZE_INPUTS = {
    "tf.Range": (0, 1, 2),
    "tf.Fill": (0,),
    **dict.fromkeys(("tf.Slice", "tf.StridedSlice"), (1, 2)),
    **dict.fromkeys(("tf.Reshape", "tf.Tile", "tf.BroadcastTo", "tf.TopKV2"), (1,)),
    **dict.fromkeys(("tf.Bincount", "tf.DenseBincount"), (1,)),
    **dict.fromkeys(("tf.ScatterNd", "tf.XlaDynamicUpdateSlice"), (2,)),
    **{f"tf.UnsortedSegment{name}": (2,) for name in ("Sum", "Max", "Min", "Prod")},
}


@dataclass(frozen=True)
class AsSize(Op):
    is_pure = True
    sizes_follow_values = True

    def to_torch(self, emitter: Emitter) -> None:
        emitter.give(tree.call("int", emitter.get(emitter.x)))

    def to_keras(self, emitter: KerasEmitter) -> None:
        emitter.give(tree.call("ops.cast", emitter.get(emitter.x), "int32"))  # as shapes are


def as_size(call: Call, scalar: Value) -> Size:
    if scalar.dtype == SIZE or scalar.constant is not None:
        return sizes(scalar)[0]
    return call.add(AsSize(), scalar, shape=(), dtype=SIZE)


def read_size_inputs(call: Call) -> None:
    """Have a TensorFlow op take sizes where it takes them from tensors."""
    for place in SIZE_INPUTS.get(call.kind, ()):
        name, value = list(call.arguments.items())[place]
        is_tensor = value.constant is None and value.dtype in ("int32", "int64")
        if is_tensor and None not in value.shape:
            found = [as_size(call, scalar) for scalar in _scalars(call, value)]
            call.arguments[name] = packed(np.array(found, object).reshape(value.shape))


def _scalars(call: Call, value: Value) -> list[Value]:
    if not value.rank:
        return [value]
    if value.node and value.node.op == Join(0, stack=True):
        return list(value.node.inputs)
    return [along(call, value, 0, place) for place in range(value.shape[0] or 0)]
