"""TensorFlow convolves along one axis by way of an image that is one pixel high."""

from ports.ops.conv_tensorflow import along_one_axis
from ports.ops.idioms.matching import Rewrite, Rewrites, Surroundings
from ports.ops.indexing import Index


def one_axis(around: Surroundings) -> Rewrites:
    node = around.node
    if isinstance(node.op, Index) and (conv := around.maker(node.inputs[0])):
        rewrite = Rewrite(node.outputs[0], [conv, node])
        if along_one_axis(rewrite.call, node.outputs[0]):
            yield rewrite
