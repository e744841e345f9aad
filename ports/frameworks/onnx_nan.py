"""Keeping NaN through a maximum or a minimum, as both frameworks do and onnxruntime does not."""

from typing import Any

import numpy as np
import onnx

from ports.codegen.names import Namespace
from ports.errors import PortsError

# Each with the op that tells whether any of the values that it takes together is flagged.
EXTREMES = {"ReduceMax": "ReduceMax", "ReduceMin": "ReduceMax", "GlobalMaxPool": "GlobalMaxPool"}
CAST_LIKE_OPSET = 15


def keep_nan(graph: onnx.GraphProto, opset: int) -> None:
    """It costs a second pass over the values, so only where the result is then tested for NaN."""
    names = Namespace([name for node in graph.node for name in (*node.input, *node.output)])
    tested: set[str] = set()
    for place, node in reversed(list(enumerate(graph.node))):
        is_tested = not tested.isdisjoint(node.output)
        if _tests_for_nan(node) or (is_tested and node.op_type != "Shape"):
            tested.update(node.input)
        if is_tested and node.op_type in EXTREMES:
            if opset < CAST_LIKE_OPSET:
                raise PortsError(
                    "The model tests a maximum or a minimum for NaN, which onnxruntime would drop.",
                    f"Export it in opset {CAST_LIKE_OPSET} or later.",
                )
            for added in reversed(_restoring_nan(node, names)):
                graph.node.insert(place + 1, added)


def _tests_for_nan(node: onnx.NodeProto) -> bool:
    return node.op_type == "IsNaN" or (node.op_type == "Equal" and len({*node.input}) == 1)


def _restoring_nan(extreme: onnx.NodeProto, names: Namespace) -> list[onnx.NodeProto]:
    """The nodes that follow `extreme`, and take over the name of its output."""
    nodes: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(onnx.helper.make_node(op, inputs, [names.claim("nan_kept")], **attributes))
        return nodes[-1].output[0]

    (x, *axes), single = extreme.input, onnx.TensorProto.FLOAT
    output, extreme.output[0] = extreme.output[0], names.claim("nan_dropped")
    flags = add("Cast", add("IsNaN", add("Cast", x, to=single)), to=single)
    flagged = add(EXTREMES[extreme.op_type], flags, *axes)
    nodes[-1].attribute.extend(extreme.attribute)
    nan = add("Constant", value=onnx.numpy_helper.from_array(np.array(np.nan, np.float32)))
    choices = add("CastLike", nan, extreme.output[0]), extreme.output[0]
    add("Where", add("Cast", flagged, to=onnx.TensorProto.BOOL), *choices)
    nodes[-1].output[0] = output
    return nodes
