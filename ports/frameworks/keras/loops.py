"""Reading TensorFlow's `While` op, which has a graph for its condition and one for its body."""

from collections.abc import Callable, Iterator

import tensorflow as tf

from ports.frameworks.keras.branches import loop_graphs
from ports.graph.core import Region, Value
from ports.ops.loop_arrays import is_size
from ports.ops.loop_while import Comparison, WhileLoop
from ports.ops.registry import Call, RefusedError, sizes

RELATIONS = {"Less": "<", "LessEqual": "<=", "Greater": ">", "GreaterEqual": ">="}

# Reads an inner graph. It is given a value, or a tensor from outside, for each of its inputs.
ReadRegion = Callable[[tf.Graph, list[Value | tf.Tensor]], Region]


def read_loop(
    op: tf.Operation, read_region: ReadRegion, value_of: Callable[[tf.Tensor], Value], call: Call
) -> list[Value]:
    """The op's inputs, its outputs and those of its body correspond one to one."""
    condition, body = loop_graphs(op)
    loop, variables = WhileLoop(call), dict[int, Value]()
    pairs = [*zip(body.inputs, body.outputs, strict=True)]
    outer = {
        old.name: value
        for (old, new), value in zip(pairs, call.inputs, strict=True)
        if _source(new) is old
    }
    for place, (old, new) in enumerate(pairs):
        if old.shape.rank is None:
            raise RefusedError("the rank of a variable of its loop is unknown")
        if old.name not in outer:
            start = call.inputs[place]
            step = _step(old, _source(new), outer) if is_size(start) else None
            variables[place] = loop.variable(start, call.results[place], step)

    region = read_region(condition, [variables.get(n, x) for n, x in enumerate(op.inputs)])
    comparisons, region.results = list[Comparison](), []
    for term in _terms(condition.outputs[0]):
        operands = [*map(value_of, term.op.inputs)] if term.op.type in RELATIONS else []
        if operands and all(map(is_size, operands)):
            a, b = (sizes(operand)[0] for operand in operands)
            comparisons.append((a, RELATIONS[term.op.type], b))
        elif (truth := value_of(term)).constant is None or not truth.constant.all():
            region.results.append(truth)
    loop.run_while(region, comparisons)

    given = [loop.in_body(variables[n]) if n in variables else x for n, x in enumerate(op.inputs)]
    region = read_region(body, given)
    region.results = [value_of(body.outputs[place]) for place in variables]
    finals = dict(zip(variables, loop.finish([*variables.values()], region), strict=True))
    return [finals.get(place, start) for place, start in enumerate(call.inputs)]


def _source(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _step(old: tf.Tensor, new: tf.Tensor, outer: dict[str, Value]) -> int | None:
    """What a turn adds to an integer, if that is all that it does with it."""
    if new.op.type not in ("AddV2", "Add", "Sub"):
        return None
    a, b = map(_source, new.op.inputs)
    if b is old and new.op.type != "Sub":
        a, b = b, a
    step = outer[b.name].constant if b.name in outer else tf.get_static_value(b)
    if a is not old or step is None or b.shape.rank:
        return None
    return -int(step) if new.op.type == "Sub" else int(step)


def _terms(truth: tf.Tensor) -> Iterator[tf.Tensor]:
    """`a`, `b` and `c` for `a & b & c`."""
    truth = _source(truth)
    if truth.op.type == "LogicalAnd":
        for operand in truth.op.inputs:
            yield from _terms(operand)
    else:
        yield truth
