"""Activations that are written out: GELU, SiLU, Mish and the hard ones of MobileNetV3."""

import math
from dataclasses import dataclass

from ports.graph.core import Node, Op
from ports.ops.activation import Activation
from ports.ops.elementwise import Elementwise
from ports.ops.idioms.matching import Rewrite, Rewrites, Surroundings
from ports.ops.idioms.polynomials import Expansion, Polynomial

X, Y, SOFTPLUS = map(Polynomial.symbol, ("x", "y", "softplus of x"))
CUBIC = (X + X**3 * 0.044715) * math.sqrt(2 / math.pi)
GELU, TANH_GELU = Activation("gelu"), Activation("gelu", (("approximate", "tanh"),))


@dataclass(frozen=True)
class Spelling:
    """With `y = curve(argument)`, the activation of x is `result`."""

    activation: Activation
    curve: Op
    argument: Polynomial
    result: Polynomial


SPELLINGS = (
    Spelling(TANH_GELU, Activation("tanh"), CUBIC, X * (Y + 1) * 0.5),
    Spelling(TANH_GELU, Activation("sigmoid"), CUBIC * 2, X * Y),
    Spelling(GELU, Elementwise("Erf"), X * math.sqrt(0.5), X * (Y + 1) * 0.5),
    Spelling(GELU, Elementwise("Erfc"), X * -math.sqrt(0.5), X * Y * 0.5),
    Spelling(Activation("silu"), Activation("sigmoid"), X, X * Y),
    Spelling(Activation("mish"), Activation("tanh"), SOFTPLUS, X * Y),
    Spelling(Activation("hard_silu"), Activation("hard_sigmoid"), X, X * Y),
    Spelling(Activation("hard_silu"), Activation("relu6"), X + 3, X * Y * (1 / 6)),
    Spelling(Activation("hard_sigmoid"), Activation("relu6"), X + 3, Y * (1 / 6)),
)


class WithSoftplus(Expansion):
    def expand_step(self, node: Node) -> Polynomial:
        if node.op == Activation("softplus") and self.expand(node.inputs[0]).equals(X):
            return SOFTPLUS
        return super().expand_step(node)


def activation(around: Surroundings) -> Rewrites:
    for spelling in SPELLINGS:
        if around.node.op == spelling.curve:
            yield from _spelled(around, spelling)


def _spelled(around: Surroundings, spelling: Spelling) -> Rewrites:
    curve = around.node
    for x in around.earlier_values():
        before = WithSoftplus(around, {x: X})
        if not before.gives(curve.inputs[0], spelling.argument):
            continue
        for result in around.later_values():
            after = Expansion(around, {x: X, curve.outputs[0]: Y})
            if after.gives(result, spelling.result):
                rewrite = Rewrite(result, [*before.steps, curve, *after.steps])
                rewrite.call.add(spelling.activation, x)
                yield rewrite
