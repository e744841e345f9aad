"""An adapted `Normalization` layer is read as arithmetic on constants, which are its state."""

import numpy as np

from ports.graph.core import Graph, Value
from ports.ops.adapted import SMALLEST_DEVIATION, Normalization
from ports.ops.idioms.matching import Rewrite, Rewrites, Surroundings


def adapted_normalization(graph: Graph, around: Surroundings) -> Rewrites:
    division, result = around.node, around.node.outputs[0]
    if division.origin.layer not in graph.adapted:
        return
    mean, variance = graph.adapted[division.origin.layer]
    quotient = around.operands(result, "RealDiv")
    difference = around.operands(quotient[0], "Sub") if quotient else ()
    if not (difference and quotient[0].node) or mean.ndim != result.rank:
        return
    deviation = np.maximum(np.sqrt(variance), SMALLEST_DEVIATION)
    if _holds(difference[1], mean) and _holds(quotient[1], deviation):
        rewrite = Rewrite(result, [quotient[0].node])
        rewrite.call.add(Normalization(Value.of(mean), Value.of(variance)), difference[0])
        yield rewrite


def _holds(value: Value, array: np.ndarray) -> bool:
    return value.constant is not None and np.allclose(value.constant, array, rtol=1e-6, atol=0)
