"""Layer and RMS normalisation that are written out, around a square root."""

import dataclasses
import math

from ports.graph.core import Node, Value, Weight
from ports.ops.idioms.matching import (
    Rewrite,
    Rewrites,
    Surroundings,
    elementwise_name,
    layer_origin,
    new_origin,
    number,
    varies_along,
)
from ports.ops.idioms.polynomials import Expansion, NotPolynomialError, Polynomial
from ports.ops.indexing import ALL, Index
from ports.ops.norm import LayerNorm
from ports.ops.reduce import Reduce

X, MEAN, MEAN_SQUARE, DETACHED_MEAN, DEVIATION = map(
    Polynomial.symbol, ("x", "mean", "mean square", "detached mean", "deviation")
)
MEANS_OF_POWERS = (Polynomial.of(1), MEAN, MEAN_SQUARE)
VARIANCE = MEAN_SQUARE - MEAN**2
# As `tf.nn.moments` has it. The variance's gradient through the mean is zero anyway.
VARIANCE_AROUND_DETACHED_MEAN = MEAN_SQUARE - MEAN * DETACHED_MEAN * 2 + DETACHED_MEAN**2


class Statistics(Expansion):
    """Also follows means of x, all along the same axes, and parameters that vary along those."""

    def __init__(self, around: Surroundings, x: Value, axes: tuple[int, ...] = ()) -> None:
        super().__init__(around, {x: X})
        self.x, self.axes = x, axes
        self.weights: list[Weight] = []  # the symbol of each is its place here

    def expand_step(self, node: Node) -> Polynomial:
        name = elementwise_name(node)
        if isinstance(node.op, Reduce):
            return self._reduced(node.op, node.inputs[0])
        before = self.around.maker(node.inputs[0]) if node.inputs else None
        if before and isinstance(before.op, Reduce) and _restores_axes(node, before.op):
            self.steps.append(before)
            return self._reduced(dataclasses.replace(before.op, keep=True), before.inputs[0])
        if name == "StopGradient" and self.expand(node.inputs[0]).equals(MEAN):
            return DETACHED_MEAN
        is_floor = name == "Maximum" and number(node.inputs[1]) == 0
        if is_floor and self.expand(node.inputs[0]).equals(VARIANCE):
            return VARIANCE
        found = self.around.parameter(node.outputs[0])
        if found and varies_along(node.outputs[0], self.x, self.axes):
            parameter, weight = found
            self.steps.append(parameter)
            if weight not in self.weights:
                self.weights.append(weight)
            return self.symbol_of(weight)
        return super().expand_step(node)

    def symbol_of(self, weight: Weight) -> Polynomial:
        return Polynomial.symbol(f"weight {self.weights.index(weight)}")

    def _reduced(self, op: Reduce, operand: Value) -> Polynomial:
        self.axes = self.axes or tuple(sorted(op.axes))
        sizes = [self.x.shape[axis] or 0 for axis in self.axes if axis < self.x.rank]
        is_alike = op.keep and tuple(sorted(op.axes)) == self.axes and operand.shape == self.x.shape
        if not (is_alike and all(sizes)):
            raise NotPolynomialError
        inner = self.expand(operand)
        match op.method:
            case "mean":
                return _mean(inner)
            case "sum":
                return _mean(inner) * math.prod(sizes)
            case "var":
                return _mean(inner**2) - _mean(inner) ** 2
        raise NotPolynomialError


def _restores_axes(node: Node, reduction: Reduce) -> bool:
    """As in `x.mean(-1).unsqueeze(-1)`."""
    items = tuple(None if axis in reduction.axes else ALL for axis in range(node.outputs[0].rank))
    return not reduction.keep and node.op == Index(items)


def _mean(polynomial: Polynomial) -> Polynomial:
    """Of the symbols in a statistic, only x varies along the axes."""
    total = Polynomial.of(0)
    for powers, coefficient in polynomial.terms.items():
        exponents = dict(powers)
        degree = exponents.pop("x", 0)
        if degree not in (0, 1, 2) or not exponents.keys() <= {"mean", "detached mean"}:
            raise NotPolynomialError
        total += Polynomial([(frozenset(exponents.items()), coefficient)]) * MEANS_OF_POWERS[degree]
    return total


def layer_norm(around: Surroundings) -> Rewrites:
    root = around.node
    exponent = _exponent_of_root(root)
    if exponent is None:
        return
    for x in around.earlier_values():
        before = Statistics(around, x)
        spread = before.attempt(root.inputs[0])
        if spread is None or spread.constant_term <= 0:
            continue
        epsilon = float(f"{spread.constant_term:.7g}")  # as it was written
        statistic = spread - spread.constant_term
        centred = statistic.equals(VARIANCE) or statistic.equals(VARIANCE_AROUND_DETACHED_MEAN)
        if not (centred or statistic.equals(MEAN_SQUARE)):
            continue
        for result in around.later_values():
            after = Statistics(around, x, before.axes)
            after.symbols[root.outputs[0]] = DEVIATION**exponent
            op = _norm_that_gives(after, result, epsilon, centred)
            if op and result.shape == x.shape:
                if op.gamma:
                    origin = layer_origin(root, op.gamma, "norm")
                else:
                    origin = new_origin(root.origin, "norm", (op, x.shape))
                rewrite = Rewrite(result, [*before.steps, root, *after.steps], origin)
                rewrite.add_layer(op, x, x.shape)
                yield rewrite


def _exponent_of_root(node: Node) -> int | None:
    """1 for a square root, and -1 for its inverse."""
    name = elementwise_name(node)
    power = number(node.inputs[1]) if name == "Pow" else None
    if name == "Sqrt" or power == 0.5:
        return 1
    return -1 if name == "Rsqrt" or power == -0.5 else None


def _norm_that_gives(
    statistics: Statistics, result: Value, epsilon: float, centred: bool
) -> LayerNorm | None:
    found = statistics.attempt(result)
    if found is None:
        return None
    normalised = (X - MEAN if centred else X) * DEVIATION**-1
    weights, axes = statistics.weights, statistics.axes
    # Along other axes, and with no scale for each, it is rather an instance norm.
    if found.equals(normalised) and axes == (result.rank - 1,):
        return LayerNorm(axes, epsilon, None, None, centred)
    for gamma in weights:
        scaled = normalised * statistics.symbol_of(gamma)
        if found.equals(scaled):
            return LayerNorm(axes, epsilon, gamma, None, centred)
        for beta in weights:
            is_shift = centred and beta is not gamma and beta.trainable == gamma.trainable
            if is_shift and found.equals(scaled + statistics.symbol_of(beta)):
                return LayerNorm(axes, epsilon, gamma, beta, centred)
    return None
