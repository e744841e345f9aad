"""Any Keras model as ONNX, through tf2onnx."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx

from ports.frameworks.keras import layers
from ports.frameworks.keras.run import Source
from ports.frameworks.onnx import MAX_FILE_BYTES, Exporter, Names
from ports.frameworks.structures import flatten


def exporters(
    source: Source, names: Names, example: list[np.ndarray], opset: int
) -> Iterator[Exporter]:
    signature = [
        tf.TensorSpec(value.shape, value.dtype, name)
        for value, name in zip(source.inputs, names.inputs, strict=True)
    ]

    # `from_keras` raises a KeyError on Sequential models, so export a function that calls it.
    @tf.function(autograph=False)
    def infer(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        with layers.as_one_graph(source.model):
            return dict(zip(names.outputs, flatten(source.call(list(tensors))), strict=True))

    def export() -> onnx.ModelProto:
        size = sum(np.prod(w.shape) * tf.as_dtype(w.dtype).size for w in source.model.weights)
        proto, outside = tf2onnx.convert.from_function(
            infer,
            signature,
            opset=opset,
            custom_op_handlers={"Erfc": (_erfc, [])},
            large_model=size > MAX_FILE_BYTES,
        )
        for tensor in filter(onnx.external_data_helper.uses_external_data, proto.graph.initializer):
            tensor.raw_data = outside.name_to_tensor_data[tensor.external_data[0].value]
            tensor.data_location = onnx.TensorProto.DEFAULT
            del tensor.external_data[:]
        by_name = {output.name: output for output in proto.graph.output}  # a dict comes out sorted
        del proto.graph.output[:]
        proto.graph.output.extend(by_name[name] for name in names.outputs)
        return proto

    yield export


def _erfc(graph: Any, node: Any, name: str, args: Any) -> None:
    """Exact GELU uses it, and ONNX has only `Erf`."""
    erf = graph.make_node("Erf", list(node.input))
    one = graph.make_const(tf2onnx.utils.make_name("one"), np.float32(1))
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])
