"""Weights at which a model's predictions are confident, whatever it has learned so far."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ports.checking import steps
from ports.checking.steps import Arrays
from ports.graph.core import Graph, Node, Value, Weight
from ports.graph.training import Setup
from ports.ops.activation import Activation

# So large that hardly a probability is within rounding of 1, where its last bit decides the loss.
SIZE = 1e5


def confident_weights(
    graph: Graph, setup: Setup, own: Arrays, random: np.random.Generator
) -> Iterator[Arrays]:
    """Values for some of `own`. The second have the other sign, so that some answers are wrong."""
    last = {
        weight: own[weight]
        for term, output in zip(setup.terms, graph.outputs, strict=True)
        if (term and (term.kind.classifies or term.skips_head))
        or (setup.step and _has_head(output))
        for weight in _last_weights(graph, output, own)
    }
    if large := steps.made_up(last, SIZE, random):
        yield large
        yield {weight: np.asarray(-array) for weight, array in large.items()}


def on_usual_scale(usual: Arrays, gradients: Arrays) -> Arrays:
    """Those of the last weights, each moved away from zero by the size that it usually has.

    Past a clip a gradient vanishes, and the rounding that is left has no size of its own.
    """
    size = max(float(np.abs(array).mean()) for array in usual.values())
    return {name: gradients[name] + size for name in usual}


def _has_head(output: Value) -> bool:
    op = output.node and output.node.op
    return isinstance(op, Activation) and op.name in ("softmax", "sigmoid")


def _last_weights(graph: Graph, output: Value, own: Arrays) -> list[Weight]:
    """The scale and the bias that act last on the way to this output.

    A tied weight is passed over, since it would saturate the layers before as well.
    """
    uses = Counter(weight for node in graph.nodes for weight in _weights(node))
    needed = {output}
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            if found := [w for w in _weights(node) if w in own and uses[w] == 1]:
                return found[-2:]
    return []


def _weights(node: Node) -> list[Weight]:
    """Without those that stand for a sum of two, which could not be put back as they were."""
    roots = (part.root for part in node.op.parts() if isinstance(part, Weight))
    return [weight for weight in dict.fromkeys(roots) if not weight.twice]
