"""Scaled dot-product attention that is written out, around a softmax."""

import dataclasses
import functools
import math
from dataclasses import dataclass, field

import numpy as np

from ports.graph.core import Node, Value
from ports.ops.activation import Activation
from ports.ops.dot_product_attention import DotProductAttention
from ports.ops.elementwise import compute
from ports.ops.idioms.causal import VISIBLE, row_of
from ports.ops.idioms.contractions import Contraction, Lettered, contraction
from ports.ops.idioms.matching import (
    Rewrite,
    Rewrites,
    Surroundings,
    both_orders,
    elementwise_name,
    is_close,
    number,
)
from ports.ops.noise import Noise
from ports.ops.reduce import reduced
from ports.ops.registry import Call
from ports.ops.shape import Transpose

# A score of this or less stands for minus infinity. Real scores can reach a milder one, like -1e4.
BLOCKING = -1e9
MAX_STEPS_ON_SCORES = 8


@dataclass(frozen=True)
class Condition:
    """A key may be attended to where `value` equals `allows`."""

    value: Value
    allows: bool


@dataclass
class Scores:
    """What is done between the product of queries and keys, and the softmax."""

    product: Contraction
    steps: list[Node]
    scale: float = 1.0
    conditions: list[Condition] = field(default_factory=list)
    fills: set[float] = field(default_factory=set)  # the scores of what is not allowed
    biases: list[tuple[Value, float]] = field(default_factory=list)  # each with its factor


def attention(around: Surroundings) -> Rewrites:
    softmax = around.node
    if not isinstance(softmax.op, Activation) or softmax.op.name != "softmax":
        return
    weights = softmax.outputs[0]
    if weights.rank not in (3, 4) or softmax.op.axis != weights.rank - 1:
        return
    scores = _scores(around, softmax.inputs[0])
    if scores is None:
        return
    steps, dropout, user = [*scores.steps, softmax], 0.0, around.only_user(weights)
    zeroes_blocked = user is not None and _masks_again(user, scores)
    if user and zeroes_blocked:
        steps.append(user)
        weights = user.outputs[0]
        user = around.only_user(weights)
    if user and isinstance(user.op, Noise) and user.op == Noise("nn.Dropout", user.op.amount):
        steps.append(user)
        dropout, weights = user.op.amount, user.outputs[0]
        user = around.only_user(weights)
    mixing = contraction(user) if user else None
    if mixing is None:
        return

    rewrite = Rewrite(mixing.result.value, steps)
    call = rewrite.call
    operands = _queries_and_keys(around, scores, call)
    values = _values(mixing, weights, call)
    masked = _with_masks(around, scores, call)
    if operands is None or values is None or masked is None:
        return
    (query, key), (value, result_letters) = operands, values
    # Keras takes no broadcast batch, and no values of another size than the keys.
    if query.shape[:-2] != key.shape[:-2] or key.shape != value.shape:
        return
    if (size := query.shape[-1]) is None or size != key.shape[-1]:
        return
    if masked.mask and not masked.averages_blocked and _is_searched_for_nan(around, weights):
        return  # the source handles the NaN of a query that has no keys, and the port has none
    scale = None if is_close(scores.scale, size**-0.5) else float(f"{scores.scale:.7g}")
    op = dataclasses.replace(masked, scale=scale, dropout=dropout)
    result = call.add(op, query, key, value, shape=query.shape)
    if zeroes_blocked and op.mask:
        reached = reduced(call, "any", scores.conditions[0].value, -1, True)
        result = compute(call, "Mul", result, reached)
    Lettered(result, result_letters).arranged(call, mixing.result.letters)
    yield rewrite


def _scores(around: Surroundings, value: Value, depth: int = 0) -> Scores | None:
    node = around.maker(value)
    if node is None or depth > MAX_STEPS_ON_SCORES:
        return None
    if product := contraction(node):
        return Scores(product, [node])
    if isinstance(node.op, Transpose):
        return _transposed_product(around, node)
    if not elementwise_name(node):
        return None
    for place, operand in enumerate(node.inputs):
        scores = _scores(around, operand, depth + 1) if operand.shape == value.shape else None
        if scores and _follow(scores, node, place):
            scores.steps.append(node)
            return scores
    return None


def _transposed_product(around: Surroundings, transpose: Node) -> Scores | None:
    """Keras writes an einsum as a product between transposes."""
    assert isinstance(transpose.op, Transpose)
    node = around.maker(transpose.inputs[0])
    product = contraction(node) if node else None
    if not (node and product):
        return None
    letters = "".join(product.result.letters[axis] for axis in transpose.op.axes)
    result = Lettered(transpose.outputs[0], letters)
    return Scores(dataclasses.replace(product, result=result), [node, transpose])


def _follow(scores: Scores, node: Node, place: int) -> bool:
    """Enter a step that takes the scores in this place, if it scales, shifts or masks them."""
    name = elementwise_name(node)
    if scaled := _scaling(node):
        factor = scaled[1]
        scores.scale *= factor
        scores.biases = [(bias, earlier * factor) for bias, earlier in scores.biases]
        scores.fills = {fill * factor for fill in scores.fills}
        return True
    if name == "AddV2" or (name, place) == ("Sub", 0):
        bias = node.inputs[1 - place]
        scores.biases.append((bias, -1 if name == "Sub" else 1))
        return bias.rank >= 2
    if name == "SelectV2":
        condition, fill = node.inputs[0], number(node.inputs[3 - place])
        if fill is not None and fill <= BLOCKING and condition.rank >= 2:
            scores.conditions.append(Condition(condition, allows=place == 1))
            scores.fills.add(fill)
            return True
    return False


def _scaling(node: Node) -> tuple[Value, float] | None:
    """For a step that multiplies a tensor by a positive number: the two."""
    name = elementwise_name(node)
    if name not in ("Mul", "RealDiv"):
        return None
    for x, other in both_orders(node.inputs):
        factor = number(other)
        if factor is not None and 0 < factor < math.inf:
            if name == "Mul":
                return x, factor
            return (x, 1 / factor) if other is node.inputs[1] else None
    return None


def _queries_and_keys(
    around: Surroundings, scores: Scores, call: Call
) -> tuple[Value, Value] | None:
    """Each as (batch, heads, length, size), where the heads may be missing."""
    letters = scores.product.result.letters
    leading, rows, columns = letters[:-2], letters[-2], letters[-1]
    for query, key in scores.product.both_orders():
        features = query.missing_in(scores.product.result)
        query_letters, key_letters = leading + rows + features, leading + columns + features
        fits = set(query.letters) == set(query_letters) and set(key.letters) == set(key_letters)
        if fits and len(features) == 1:
            return (
                _unscaled(around, query, scores).arranged(call, query_letters),
                _unscaled(around, key, scores).arranged(call, key_letters),
            )
    return None


def _unscaled(around: Surroundings, operand: Lettered, scores: Scores) -> Lettered:
    """The scale of a query or key moves to the scores."""
    inner = operand.untransposed(around)
    node = around.maker(inner.value)
    scaled = _scaling(node) if node else None
    if not (scaled and around.only_user(inner.value) and around.only_user(operand.value)):
        return operand
    scores.scale *= scaled[1]
    return Lettered(scaled[0], inner.letters)


def _values(mixing: Contraction, weights: Value, call: Call) -> tuple[Value, str] | None:
    """The values, arranged as the keys are, and the letters of the attention's result."""
    for ours, values in mixing.both_orders():
        leading, rows, columns = ours.letters[:-2], ours.letters[-2:-1], ours.letters[-1:]
        features = values.missing_in(ours)
        value_letters, result_letters = leading + columns + features, leading + rows + features
        fits = set(values.letters) == set(value_letters) and len(features) == 1
        if ours.value is weights and fits and set(mixing.result.letters) == set(result_letters):
            return values.arranged(call, value_letters), result_letters
    return None


def _masks_again(node: Node, scores: Scores) -> bool:
    """As Keras's `Softmax` does, so that a query that may attend to nothing gets zeros."""
    if elementwise_name(node) != "SelectV2" or number(node.inputs[2]) != 0:
        return False
    return scores.conditions == [Condition(node.inputs[0], allows=True)] and not scores.biases


def _with_masks(around: Surroundings, scores: Scores, call: Call) -> DotProductAttention | None:
    """None where masks of different strengths meet: they rank the keys of a query that has none."""
    like, is_infinite = scores.product.result.value, scores.fills <= {-math.inf}
    if not is_infinite and (len(scores.fills) > 1 or scores.biases):
        return None
    if len(scores.biases) == 1 and not scores.conditions and _is_causal(*scores.biases[0], like):
        return DotProductAttention(causal=True)
    if scores.biases:
        terms = [_scaled(call, bias, factor) for bias, factor in scores.biases]
        bias = functools.reduce(functools.partial(compute, call, "AddV2"), terms)
        if mask := _mask(call, scores.conditions):
            bias = _blocked_outside(call, mask, bias)
        return DotProductAttention(bias=bias)

    causal, others = False, []
    for whole in scores.conditions:
        for condition in _parts(around, whole):
            row = _row_for(condition.value, like)
            if row is not None and np.array_equal(row == condition.allows, VISIBLE):
                causal = True
            elif row is None or np.any(row != condition.allows):
                others.append(condition)
    return DotProductAttention(causal, _mask(call, others), averages_blocked=not is_infinite)


def _is_searched_for_nan(around: Surroundings, value: Value) -> bool:
    pending, seen = [value], {value}
    while pending:
        for user in around.consumers.get(pending.pop(), []):
            name = elementwise_name(user)
            compares_with_itself = name in ("Equal", "NotEqual") and len(set(user.inputs)) == 1
            if name in ("IsNan", "IsFinite") or compares_with_itself:
                return True
            pending += set(user.outputs) - seen
            seen.update(user.outputs)
    return False


def _is_causal(bias: Value, factor: float, scores: Value) -> bool:
    row = _row_for(bias, scores)
    if row is None:
        return False
    return bool(np.all(np.where(VISIBLE, row == 0, row * np.sign(factor) <= BLOCKING)))


def _row_for(mask: Value, scores: Value) -> np.ndarray | None:
    is_full = mask.shape[-2:] == scores.shape[-2:] and 1 not in scores.shape[-2:]
    return row_of(mask) if is_full else None


def _parts(around: Surroundings, condition: Condition) -> list[Condition]:
    """The conditions that must all hold."""
    value, allows = condition.value, condition.allows
    if negated := around.operands(value, "LogicalNot"):
        return _parts(around, Condition(negated[0], not allows))
    operands = around.operands(value, "LogicalAnd" if allows else "LogicalOr")
    if not operands or any(operand.rank < 2 for operand in operands):
        return [condition]
    return [part for operand in operands for part in _parts(around, Condition(operand, allows))]


def _mask(call: Call, conditions: list[Condition]) -> Value | None:
    """True where all of them allow it."""
    mask = None
    for condition in conditions:
        allowed = condition.value if condition.allows else _negated(call, condition.value)
        mask = compute(call, "LogicalAnd", mask, allowed, dtype="bool") if mask else allowed
    return mask


def _blocked_outside(call: Call, mask: Value, bias: Value) -> Value:
    if mask.constant is None or bias.constant is None:
        return compute(call, "SelectV2", mask, bias, -math.inf)
    return _constant(np.where(mask.constant, bias.constant, np.float32(-np.inf)), "bias")


def _negated(call: Call, mask: Value) -> Value:
    if mask.constant is None:
        return compute(call, "LogicalNot", mask, dtype="bool")
    return _constant(~mask.constant, "allowed")


def _constant(array: np.ndarray, name: str) -> Value:
    value = Value.of(array)
    value.name = name
    return value


def _scaled(call: Call, bias: Value, factor: float) -> Value:
    if factor == 1:
        return bias
    if bias.constant is not None:
        return _constant(bias.constant * np.float32(factor), "bias")
    return compute(call, "Neg", bias) if factor == -1 else compute(call, "Mul", bias, factor)
