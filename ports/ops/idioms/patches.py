"""A convolution with an identity kernel cuts out patches, as in `ops.image.extract_patches`."""

import numpy as np

from ports.ops.conv import FunctionalConv
from ports.ops.idioms.matching import Rewrite, Rewrites, Surroundings
from ports.ops.patches import Patches


def patches(around: Surroundings) -> Rewrites:
    node, conv = around.node, around.node.op
    if not isinstance(conv, FunctionalConv) or conv.depthwise or not conv.channels_last:
        return
    x, kernel = node.inputs
    is_plain = kernel.shape[-2] == conv.channels(x)  # with no groups
    if kernel.constant is None or not is_plain:
        return
    matrix = kernel.constant.reshape(-1, kernel.constant.shape[-1])
    if len(matrix) == matrix.shape[1] and np.array_equal(matrix, np.eye(len(matrix))):
        rewrite = Rewrite(node.outputs[0], [node])
        rewrite.call.add(Patches(True, conv.size, conv.strides, conv.dilation, conv.padding), x)
        yield rewrite
