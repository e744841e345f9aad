"""The TensorFlow ops that tf2onnx cannot write, or writes with another meaning."""

from collections.abc import Callable

import numpy as np
import tf2onnx
from onnx import TensorProto
from tf2onnx.graph import Graph, Node
from tf2onnx.onnx_opset import controlflow, nn, reduction, tensor

FLOATS = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
SUMMING_OPSET = 16  # from which a scatter can add


class Rewrite:
    """Adds the nodes that stand for one node of a tf2onnx graph."""

    def __init__(self, graph: Graph, node: Node) -> None:
        self.graph, self.node = graph, node

    def add(self, op: str, *inputs: str, **attributes: object) -> str:
        return self.graph.make_node(op, list(inputs), attributes).output[0]

    def constant(self, value: float | list[int], dtype: int) -> str:
        array = np.array(value, tf2onnx.utils.map_onnx_to_numpy_type(dtype))
        return self.graph.make_const(tf2onnx.utils.make_name("constant"), array).output[0]

    def item(self, vector: str, place: int) -> str:
        item = self.add("Gather", vector, self.constant(place, TensorProto.INT64))
        return self.add("Cast", item, to=TensorProto.INT64)

    def whole(self, x: str) -> str:
        return self.add("Cast", x, to=TensorProto.INT64)

    def zeros(self, shape: str, dtype: int) -> str:
        return self.add("Expand", self.constant(0, dtype), shape)

    def finish(self, op: str, *inputs: str, **attributes: object) -> None:
        node = self.node
        outputs = {"outputs": node.output, "shapes": node.output_shapes}
        outputs["dtypes"] = node.output_dtypes
        self.graph.remove_node(node.name)
        self.graph.make_node(op, list(inputs), attributes, name=node.name, **outputs)


def _erfc(graph: Graph, node: Node, *_: object) -> None:
    """Exact GELU uses it, and ONNX has only `Erf`."""
    new = Rewrite(graph, node)
    new.finish("Sub", new.constant(1, TensorProto.FLOAT), new.add("Erf", *node.input))


def _log1p(graph: Graph, node: Node, *_: object) -> None:
    """The quotient makes up for the digits that are lost in `1 + x`."""
    new, (x,) = Rewrite(graph, node), node.input
    one = new.constant(1, graph.get_dtype(x))
    total = new.add("Add", x, one)
    log = new.add("Log", total)
    exact = new.add("Mul", log, new.add("Div", x, new.add("Sub", total, one)))
    small = new.add("Where", new.add("Equal", total, one), x, exact)
    new.finish("Where", new.add("Less", new.add("Abs", x), one), small, log)


def _expm1(graph: Graph, node: Node, *_: object) -> None:
    """`Exp(x) - 1` has no digits left near zero."""
    new, (x,) = Rewrite(graph, node), node.input
    half, one = (new.constant(number, graph.get_dtype(x)) for number in (0.5, 1))
    tanh = new.add("Tanh", new.add("Mul", x, half))
    new.finish("Mul", tanh, new.add("Add", new.add("Exp", x), one))


def _bitcast(graph: Graph, node: Node, *_: object) -> None:
    """Only to ask for the sign bit, as `keras.ops.argmax` does. `1 / x` has a zero's sign."""
    new, (x,) = Rewrite(graph, node), node.input
    users = graph.find_output_consumers(node.output[0])
    if graph.get_dtype(x) != TensorProto.FLOAT or not all(map(_keeps_the_sign_bit, users)):
        return
    zero = new.constant(0, TensorProto.FLOAT)
    below = new.add("Less", new.add("Add", x, new.add("Reciprocal", x)), zero)
    new.finish("Neg", new.add("Cast", below, to=graph.get_dtype(node.output[0])))


def _keeps_the_sign_bit(node: Node) -> bool:
    if node.type != "BitwiseAnd" or not node.inputs[1].is_const():
        return False
    return bool(np.all(node.inputs[1].get_tensor_value(as_list=False) == np.iinfo(np.int32).min))


def _broadcast_shapes(graph: Graph, node: Node, *_: object) -> None:
    new, whole = Rewrite(graph, node), TensorProto.INT64
    first, second = (new.add("Cast", shape, to=whole) for shape in node.input)
    both = new.add("Expand", new.add("ConstantOfShape", first), second)
    new.finish("Cast", new.add("Shape", both), to=graph.get_dtype(node.output[0]))


def _truncate_mod(graph: Graph, node: Node, *_: object) -> None:
    Rewrite(graph, node).finish("Mod", *node.input, fmod=1)


def _scatter_nd(graph: Graph, node: Node, *_: object) -> None:
    """tf2onnx keeps one of the values that go to one place, and TensorFlow sums them."""
    if graph.opset < SUMMING_OPSET:
        tensor.ScatterND.version_11(graph, node)
        return
    new, (places, values, shape) = Rewrite(graph, node), node.input
    zeros = new.zeros(new.whole(shape), graph.get_dtype(values))
    new.finish("ScatterND", zeros, new.whole(places), values, reduction="add")


def _segment_sum(graph: Graph, node: Node, *_: object) -> None:
    """TensorFlow drops the rows that have a negative id. Here they go to one more segment."""
    rank = graph.get_rank(node.input[1])
    if graph.opset < SUMMING_OPSET or rank is None:
        reduction.SegmentSum.version_13(graph, node)
        return
    new, (values, ids, count) = Rewrite(graph, node), node.input
    zero, one, last = (new.constant([number], TensorProto.INT64) for number in (0, 1, -1))
    count, ids = (
        new.add("Reshape", new.whole(count), one),
        new.add("Unsqueeze", new.whole(ids), last),
    )
    row = new.add("Shape", values, start=rank)
    shape = new.add("Concat", new.add("Add", count, one), row, axis=0)
    places = new.add("Where", new.add("Less", ids, zero), count, ids)
    zeros = new.zeros(shape, graph.get_dtype(values))
    new.finish("Slice", new.add("ScatterND", zeros, places, values, reduction="add"), zero, count)


def _cross_entropy(graph: Graph, node: Node, *_: object) -> None:
    """tf2onnx takes the exponential of the logits, which overflows."""
    new, (logits, labels) = Rewrite(graph, node), node.input
    if not graph.find_output_consumers(node.output[1]):  # the gradient
        node.output = node.output[:1]
        labels = new.whole(labels)
        new.finish("SoftmaxCrossEntropyLoss", logits, labels, reduction="none")


def _crop_and_resize(graph: Graph, node: Node, *_: object) -> None:
    """onnxruntime does not crop along an axis that keeps its length, so that stays unwritten."""
    sides, size = (graph.get_shape(node.input[0]) or [-1] * 4)[1:3], node.inputs[3]
    if size.is_const() and all(
        0 < a != b for a, b in zip(sides, size.get_tensor_value(), strict=True)
    ):
        version = nn.CropAndResize.version_13 if graph.opset >= 13 else nn.CropAndResize.version_11
        version(graph, node)


def _select(graph: Graph, node: Node, *_: object) -> None:
    """tf2onnx multiplies by the mask, which lets NaN and infinity in from the side not chosen."""
    node.set_attr("handles_nan", int(graph.get_dtype(node.output[0]) in FLOATS))
    controlflow.Select.version_9(graph, node)


def _one_hot(graph: Graph, node: Node, *_: object) -> None:
    """ONNX counts a negative id from the end. One past the end has no class in either."""
    new, whole = Rewrite(graph, node), TensorProto.INT64
    ids, depth = (new.add("Cast", x, to=whole) for x in node.input[:2])
    ids = new.add("Where", new.add("Less", ids, new.constant(0, whole)), depth, ids)
    if graph.get_dtype(node.output[0]) == TensorProto.FLOAT:
        graph.copy_shape(node.input[0], ids)
        graph.replace_input(node, node.input[0], ids, 0)
        tensor.OneHot.any_version_after9(graph.opset, graph, node)
    else:  # tf2onnx would look the ids up in a table, which raises past its end
        axis = node.get_attr_value("axis", -1)
        hot = new.add("OneHot", ids, depth, new.constant([0, 1], whole), axis=axis)
        new.finish("Where", new.add("Cast", hot, to=TensorProto.BOOL), *node.input[2:])


def _bucketize(graph: Graph, node: Node, *_: object) -> None:
    """The count of boundaries that a value is not below, so that NaN is in the last bucket."""
    new, (x,) = Rewrite(graph, node), node.input
    precision = (
        TensorProto.DOUBLE if graph.get_dtype(x) == TensorProto.DOUBLE else TensorProto.FLOAT
    )
    boundaries = new.constant(list(node.get_attr_value("boundaries")), precision)
    last = new.constant([-1], TensorProto.INT64)
    is_below = new.add(
        "Less", new.add("Unsqueeze", new.add("Cast", x, to=precision), last), boundaries
    )
    passed = new.add("Cast", new.add("Not", is_below), to=TensorProto.INT32)
    new.finish("ReduceSum", passed, last, keepdims=0)


def _floor_div(graph: Graph, node: Node, *_: object) -> None:
    """`Div` rounds integers towards zero."""
    new, (a, b) = Rewrite(graph, node), node.input
    if graph.get_dtype(a) in FLOATS:
        new.finish("Floor", new.add("Div", a, b))
    else:
        new.finish("Div", new.add("Sub", a, new.add("Mod", a, b)), b)


def _floor_mod(graph: Graph, node: Node, *_: object) -> None:
    """The result has the divisor's sign, which `Mod` gives only to integers."""
    new, (a, b) = Rewrite(graph, node), node.input
    if graph.get_dtype(a) not in FLOATS:
        new.finish("Mod", a, b)
        return
    rest, zero = new.add("Mod", a, b, fmod=1), new.constant(0, graph.get_dtype(a))
    other_sign = new.add("Less", new.add("Mul", rest, new.add("Sign", b)), zero)
    new.finish("Where", other_sign, new.add("Add", rest, b), rest)


def _resize_nearest(graph: Graph, node: Node, *_: object) -> None:
    """`Resize` rounds the pixels' places otherwise, and so picks a neighbour at some sizes."""
    new, (x, size) = Rewrite(graph, node), node.input
    shape = new.add("Shape", x)
    rows = _nearest_places(new, new.item(shape, 1), new.item(size, 0))
    columns = _nearest_places(new, new.item(shape, 2), new.item(size, 1))
    new.finish("Gather", new.add("Gather", x, columns, axis=2), rows, axis=1)


def _nearest_places(new: Rewrite, length: str, wanted: str) -> str:
    """TensorFlow's own steps, in its own precision."""
    whole, single, double = TensorProto.INT64, TensorProto.FLOAT, TensorProto.DOUBLE
    aligned = new.node.get_attr_value("align_corners", False)
    places = new.add("Range", new.constant(0, whole), wanted, new.constant(1, whole))
    places, span, steps = (new.add("Cast", n, to=single) for n in (places, length, wanted))
    one = new.constant(1, single)
    last = new.add("Sub", span, one)
    if aligned:
        span, steps = last, new.add("Max", new.add("Sub", steps, one), one)
    if new.node.get_attr_value("half_pixel_centers", False):
        places = new.add("Add", places, new.constant(0.5, single))
    # In double, so that no optimiser merges the division with the product.
    scale = new.add("Div", *(new.add("Cast", n, to=double) for n in (span, steps)))
    places = new.add("Min", new.add("Mul", places, new.add("Cast", scale, to=single)), last)
    if aligned:  # halves go up, and `Round` takes them to the even side
        places = new.add("Add", new.add("Cast", places, to=double), new.constant(0.5, double))
    return new.add("Cast", places, to=whole)


HANDLERS: dict[str, tuple[Callable[..., None], list[str]]] = {
    "Bitcast": (_bitcast, []),
    "BroadcastArgs": (_broadcast_shapes, []),
    "Bucketize": (_bucketize, []),
    "CropAndResize": (_crop_and_resize, []),
    "Erfc": (_erfc, []),
    "Expm1": (_expm1, []),
    "FloorDiv": (_floor_div, []),
    "FloorMod": (_floor_mod, []),
    "Log1p": (_log1p, []),
    "OneHot": (_one_hot, []),
    "ResizeNearestNeighbor": (_resize_nearest, []),
    "ScatterNd": (_scatter_nd, []),
    "Select": (_select, []),
    "SelectV2": (_select, []),
    "SparseSoftmaxCrossEntropyWithLogits": (_cross_entropy, []),
    "TruncateMod": (_truncate_mod, []),
    "UnsortedSegmentSum": (_segment_sum, []),
}
