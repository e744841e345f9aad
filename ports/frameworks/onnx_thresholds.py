"""The numbers that an ONNX file compares with, clips at and cuts at."""

import math
from collections.abc import Iterator
from pathlib import Path

import onnx

from ports.frameworks.thresholds import Thresholds

ORDERINGS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Clip", "Max", "Min", "Mod")
PASSING_ON = ("Cast", "CastLike", "Identity", "Reshape", "Unsqueeze", "Squeeze")
MAX_NUMBERS = 8  # a tensor with more is data


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def read_thresholds(path: Path, found: Thresholds) -> None:
    graphs = list(_graphs(onnx.load(path, "protobuf", load_external_data=False).graph))
    tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}

    def numbers(*names: str) -> list[float]:
        known = (tensors[name] for name in names if name in tensors)
        small = (t for t in known if math.prod(t.dims) <= MAX_NUMBERS and not t.external_data)
        arrays = map(onnx.numpy_helper.to_array, small)
        return [n for a in arrays if a.dtype.kind in "iuf" for n in a.reshape(-1).tolist()]

    for node in (node for graph in graphs for node in graph.node):
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            tensors[node.output[0]] = node.attribute[0].t
        elif node.op_type in PASSING_ON and node.input[0] in tensors:
            tensors[node.output[0]] = tensors[node.input[0]]
        elif node.op_type == "Equal":
            found.add_markers(numbers(*node.input))
        elif node.op_type in ORDERINGS:
            limits = numbers(*node.input)
            found.add_limits(limits, all(isinstance(limit, int) for limit in limits))
        elif node.op_type == "Gather" and node.input[0] in tensors:
            if len(shape := tensors[node.input[0]].dims) == 2:
                found.table_sizes.add(shape[0])
        elif node.op_type == "Slice" and len(node.input) > 2:
            for start, stop in zip(numbers(node.input[1]), numbers(node.input[2]), strict=False):
                found.add_slice(int(start), int(stop))
