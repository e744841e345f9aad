"""Rewriting a graph so that the usual ways to write one thing look alike."""

import dataclasses
import math

import numpy as np

from ports.graph.core import Graph, Node, Value, Weight
from ports.graph.orders import source_order
from ports.ops.activation import Activation
from ports.ops.attention import LOWEST, MultiHeadAttention
from ports.ops.conv import Conv, ConvTranspose
from ports.ops.dense import Dense, Einsum, MatMul
from ports.ops.elementwise import Elementwise, Triangle, compute
from ports.ops.indexing import Flip, Index, with_new_axis
from ports.ops.noise import dropped
from ports.ops.pad import absorbing_pad
from ports.ops.recurrent import Recurrent, results_of
from ports.ops.registry import Call
from ports.ops.shape import Join, Transpose, joined, reshaped
from ports.ops.sizes import lengths_of
from ports.ops.torch_call import parameter

OPEN = 1 << 20  # stands in for the length of an open axis


def normalise(graph: Graph) -> None:
    """Attention becomes four dense layers and arithmetic; a two-way RNN, two layers."""
    consumers, nodes, graph.nodes = graph.consumers(), graph.nodes, []
    for node in nodes:
        call = Call("", {}, {}, node.origin, list(node.outputs), graph=graph)
        op = node.op
        if isinstance(op, MultiHeadAttention):
            _replace(node, _attention(call, op, *node.inputs), graph)
        elif isinstance(op, Recurrent) and len(op.directions) == 2:
            _replace(node, _directions(call, op, *node.inputs), graph)
        else:
            if isinstance(op, Conv):
                node.op, x = absorbing_pad(op, node.inputs[0], uneven=True)
                node.inputs = (x,)
            if isinstance(op, Index) and len(consumers.get(node.inputs[0], ())) == 1:
                _absorb_crop(node, op)
            _name_activation(node)
            _name_dense(node, consumers)
            graph.nodes.append(node)
    graph.prune()


def split_stacked(graph: Graph, other: Graph) -> None:
    """One dense layer for query, key and value becomes three, where `other` has three."""
    shapes = {node.op.kernel.array.shape for node in other.nodes if isinstance(node.op, Dense)}
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        op = node.op
        if isinstance(op, Dense) and op.kernel.array.shape not in shapes:
            inputs, units = op.kernel.array.shape
            if units == 3 * inputs and (inputs, inputs) in shapes:
                call = Call("", {}, {}, node.origin, list(node.outputs), graph=graph)
                cuts = [slice(place * inputs, (place + 1) * inputs) for place in range(3)]
                parts = [
                    call.add(
                        Dense(op.kernel.part(np.s_[:, cut]), op.bias and op.bias.part(cut)),
                        *node.inputs,
                        shape=(*call.result.shape[:-1], inputs),
                    )
                    for cut in cuts
                ]
                node.op, node.inputs = Stacked(call.result.rank - 1), tuple(parts)
        graph.nodes.append(node)


@dataclasses.dataclass(frozen=True)
class Stacked(Join):
    """Query, key and value, side by side."""


def _replace(node: Node, results: list[Value], graph: Graph) -> None:
    """Let the node's outputs be these results, for all who use them."""
    for output, result in zip(node.outputs, results, strict=False):
        output.node = Node(Transpose(source_order(result.rank)), (result,), (output,), node.origin)
        graph.nodes.append(output.node)


def _absorb_crop(node: Node, index: Index) -> None:
    """Cutting the border off a convolution's result is padding it less."""
    (y,), cuts = node.inputs, []
    op = y.node and y.node.op
    if not (y.node and isinstance(op, Conv | ConvTranspose) and len(index.items) == y.rank):
        return
    for axis in op.order(y.rank):
        item, length = index.items[axis], y.shape[axis] or OPEN
        if not isinstance(item, slice) or item.step or node.uses != [y]:
            return
        start, stop, _ = item.indices(length)
        cuts.append((start, length - stop))
    if any(map(any, cuts[:2])) or np.max(cuts) > OPEN // 2:
        return
    if isinstance(op, ConvTranspose):
        pads = np.add(op.crops(), cuts[2:])
    elif (
        max(op.strides) > 1
        or (pads := np.subtract(op.pads(y.node.inputs[0]) or (), cuts[2:])).min() < 0
    ):
        return
    node.op = dataclasses.replace(op, padding=tuple(map(tuple, pads.tolist())))
    node.inputs, node.origin = y.node.inputs, y.node.origin


def _name_activation(node: Node) -> None:
    if node.op == Elementwise("Mul"):
        for x, gate in (node.inputs, node.inputs[::-1]):
            if gate.node and gate.node.op == Activation("sigmoid") and gate.node.inputs == (x,):
                node.op, node.inputs = Activation("silu"), (x,)
    elif isinstance(node.op, Elementwise):
        bounds = [
            value.constant.tolist() for value in node.inputs[1:] if value.constant is not None
        ]
        for form, name in ((["Maximum", 0], "relu"), (["ClipByValue", 0, 6], "relu6")):
            if form == [node.op.name, *bounds]:
                node.op, node.inputs = Activation(name), node.inputs[:1]
                break


def _name_dense(node: Node, consumers: dict[Value, list[Node]]) -> None:
    """`x @ w + b` on bare parameters is a dense layer."""
    weight = parameter(node.inputs[1]) if len(node.inputs) == 2 else None
    before = node.inputs[0].node if weight else None
    if weight and node.op == MatMul() and weight.array.ndim == 2:
        node.op, node.inputs = Dense(weight, None), node.inputs[:1]
    elif weight and before and node.op == Elementwise("AddV2") and isinstance(before.op, Dense):
        alone = len(consumers.get(node.inputs[0], ())) == 1 and before.op.bias is None
        if alone and weight.array.shape == node.outputs[0].shape[-1:]:
            node.op, node.inputs, node.origin = (
                Dense(before.op.kernel, weight),
                before.inputs,
                before.origin,
            )


def _project(call: Call, x: Value, kernel: Weight, bias: Weight | None) -> Value:
    matrix = kernel.part(shape=(x.shape[-1] or 0, -1))
    dense = Dense(matrix, bias and bias.part(shape=(-1,)))
    return call.add(dense, x, shape=(*x.shape[:-1], matrix.array.shape[1]))


def _attention(call: Call, op: MultiHeadAttention, *inputs: Value) -> list[Value]:
    biases, heads = op.biases or (None,) * 4, []
    for x, kernel, bias in zip(inputs, op.kernels, biases, strict=False):
        sizes = [*lengths_of(call, x)[:2], *kernel.array.shape[1:]]
        heads.append(reshaped(call, _project(call, x, kernel, bias), sizes))
    query, key, value = heads
    shape = query.shape[0], query.shape[2], query.shape[1], key.shape[1]
    scores = call.add(Einsum("bqhd,bkhd->bhqk"), query, key, shape=shape)
    scores = compute(call, "Mul", scores, 1 / math.sqrt(query.shape[3] or 1))
    if op.causal:
        ones = call.add(Elementwise("OnesLike"), scores, shape=shape)
        scores = compute(
            call, "SelectV2", call.add(Triangle(None, 0), ones, shape=shape), scores, LOWEST
        )
    if op.mask:
        mask = with_new_axis(call, op.mask, 1) if op.mask.rank == 3 else op.mask
        scores = compute(call, "SelectV2", mask, scores, LOWEST)
    weights = call.add(Activation("softmax", axis=3), scores, shape=shape)
    mixed = call.add(
        Einsum("bhqk,bkhd->bqhd"),
        dropped(call, weights, op.dropout),
        value,
        shape=(*query.shape[:3], value.shape[3]),
    )
    flat = reshaped(
        call, mixed, [*lengths_of(call, query)[:2], math.prod(op.kernels[2].array.shape[1:])]
    )
    return [_project(call, flat, op.kernels[3], biases[3]), weights]


def _directions(call: Call, op: Recurrent, x: Value, *states: Value) -> list[Value]:
    sequences, finals, each = [], list[Value](), len(states) // 2
    for way, weights in enumerate(op.directions):
        one_way = dataclasses.replace(op, directions=(weights,))
        given = call.add(Flip((1,)), x, shape=x.shape) if way else x
        inputs = [given, *states[way * each : (way + 1) * each]]
        sequence, *ends = call.add_many(one_way, inputs, results_of(one_way, x))
        sequences.append(call.add(Flip((1,)), sequence, shape=sequence.shape) if way else sequence)
        finals += ends
    return [joined(call, sequences, 2), *finals]
