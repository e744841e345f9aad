"""Rewriting a graph so that the usual ways to write one thing look alike."""

import dataclasses
import math
from collections import Counter

import numpy as np

from ports.comparison.models.attention import fused_projections
from ports.graph.core import Graph, Node, Origin, Unsupported, Value, Weight, weights_of
from ports.graph.orders import source_order
from ports.ops.activation import Activation
from ports.ops.attention import LOWEST, MultiHeadAttention
from ports.ops.branch import Branch
from ports.ops.conv import Conv, ConvTranspose
from ports.ops.custom import Parameter
from ports.ops.dense import Dense, Einsum, MatMul
from ports.ops.elementwise import Elementwise, Triangle, compute
from ports.ops.idioms.activations import activation
from ports.ops.idioms.dense import product_of_flattened_rows
from ports.ops.idioms.rewriting import apply_idiom
from ports.ops.indexing import Flip, Gather, Index, with_new_axis
from ports.ops.loop import Loop
from ports.ops.noise import dropped
from ports.ops.pad import absorbing_pad
from ports.ops.recurrent import Recurrent, results_of
from ports.ops.registry import Call
from ports.ops.scatter import Scatter
from ports.ops.shape import Join, Transpose, joined, reshaped
from ports.ops.sizes import lengths_of
from ports.ops.sorting import Sort
from ports.ops.torch_call import parameter

OPEN_LENGTH = 1 << 20  # stands in for the length of an open axis


@dataclasses.dataclass(frozen=True)
class QueryKeyValue(Join):
    """Attention's three projections, side by side."""


def close_branches(graph: Graph) -> None:
    """The comparer follows no branch or loop. It sees only the weights and tensors that go in."""
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if isinstance(node.op, Branch | Loop):
            call = Call("", {}, {}, node.origin, graph=graph)
            inputs = [value for value in node.uses if value.constant is None]
            for weight in dict.fromkeys(part.root for part in weights_of([node])):
                shape = weight.array.shape
                inputs.append(call.add(Parameter(weight), shape=shape, dtype="float32"))
            why = "it loops" if isinstance(node.op, Loop) else "it branches on a tensor's value"
            node.op, node.inputs = Unsupported(why), tuple(inputs)
        graph.nodes.append(node)


def normalise(graph: Graph) -> None:
    """Open up attention and two-way RNNs, and merge the steps that spell out a usual layer."""
    _qualify_names(graph)
    for idiom in (product_of_flattened_rows, activation):
        apply_idiom(graph, idiom)
    consumers = graph.consumers()
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        op = node.op
        if isinstance(op, MultiHeadAttention):
            results = _open_attention(_call_for(node, graph), op, *node.inputs)
            _replace(node, results, graph)
        elif isinstance(op, Recurrent) and len(op.directions) == 2:
            results = _split_directions(_call_for(node, graph), op, *node.inputs)
            _replace(node, results, graph)
        else:
            is_only_user = bool(node.inputs) and len(consumers.get(node.inputs[0], ())) == 1
            _merge_steps(node, is_only_user)
            graph.nodes.append(node)
    graph.prune()


def _qualify_names(graph: Graph) -> None:
    """Keras may call a layer `query` in every block, or `softmax_7`. These get their paths."""
    origins = dict.fromkeys(node.origin for node in graph.nodes)
    layers = Counter(name for name, _ in {(origin.name, origin.layer) for origin in origins})
    renamed = {}
    for origin in origins:
        scopes = [scope for scope in origin.scopes if scope.layer not in (0, origin.layer)]
        if (layers[origin.name] > 1 or not origin.named) and origin.layer and not origin.place:
            path = "/".join(map(_authors_name, [*scopes, origin])) if scopes else origin.name
            renamed[origin] = dataclasses.replace(origin, name=path)
    for node in graph.nodes:
        node.origin = renamed.get(node.origin, node.origin)


def _authors_name(origin: Origin) -> str:
    return origin.name if origin.named else origin.attribute or origin.name


def split_query_key_value(graph: Graph, like: Graph) -> None:
    """One dense layer for query, key and value becomes three, where the other graph has three."""
    shapes = {node.op.kernel.array.shape for node in like.nodes if isinstance(node.op, Dense)}
    # A feed-forward layer may be three times as wide too.
    fused = set() if fused_projections(like) else fused_projections(graph)
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if isinstance(node.op, Dense):
            width, units = node.op.kernel.array.shape
            lacks_partner = node in fused or (width, units) not in shapes
            if units == 3 * width and (width, width) in shapes and lacks_partner:
                _split_in_three(node, node.op, _call_for(node, graph))
        graph.nodes.append(node)


def _split_in_three(node: Node, dense: Dense, call: Call) -> None:
    width = len(dense.kernel.array)
    parts = []
    for index in range(3):
        columns = slice(index * width, (index + 1) * width)
        bias = dense.bias.part(columns) if dense.bias else None
        part = Dense(dense.kernel.part(np.s_[:, columns]), bias)
        parts.append(call.add(part, *node.inputs, shape=(*call.result.shape[:-1], width)))
    node.op = QueryKeyValue(axis=call.result.rank - 1)
    node.inputs = tuple(parts)


def mark_rearranged_steps(torch: Graph, keras: Graph) -> bool:
    """Give an unknown mask to each recurrent layer whose steps are first put in an unknown order.

    That is how a port skips the steps that Keras masks. Says whether there was such a layer.
    """
    if not any(isinstance(node.op, Recurrent) and node.op.mask for node in keras.nodes):
        return False
    found = False
    rearranged: set[Value] = set()
    for node in torch.nodes:
        if isinstance(node.op, Recurrent):
            if node.inputs[0] in rearranged:
                node.op = dataclasses.replace(node.op, mask=Value((None, None), "bool"))
                found = True
        elif rearranged.intersection(node.inputs):
            rearranged.update(node.outputs)
        elif isinstance(node.op, Unsupported | Scatter | Sort):
            rearranged.update(value for value in node.outputs if value.dtype == "int64")
    return found


def _call_for(node: Node, graph: Graph) -> Call:
    """A means to add nodes to the graph that come from the same layer as this one."""
    return Call("", {}, {}, node.origin, list(node.outputs), graph=graph)


def _replace(node: Node, results: list[Value], graph: Graph) -> None:
    """Let the node's outputs be these results, for all who use them."""
    for output, result in zip(node.outputs, results, strict=False):
        identity = Transpose(source_order(result.rank))
        output.node = Node(identity, (result,), (output,), node.origin)
        graph.nodes.append(output.node)


def _merge_steps(node: Node, is_only_user: bool) -> None:
    """Change the node in place. `is_only_user` says that no other node uses its first input."""
    op = node.op
    if isinstance(op, Conv):
        node.op, x = absorbing_pad(op, node.inputs[0], uneven=True)
        node.inputs = (x,)
    elif isinstance(op, Index) and is_only_user:
        _merge_crop(node, op)
    elif op == MatMul():
        _recognise_dense(node)
    elif op == Elementwise("AddV2") and is_only_user:
        _merge_bias(node)
    elif isinstance(op, Elementwise):
        _recognise_relu(node, op)


def _merge_crop(node: Node, index: Index) -> None:
    """Cutting the border off a convolution's result is padding it less."""
    (image,) = node.inputs
    conv = image.node
    if conv is None or not isinstance(conv.op, Conv | ConvTranspose) or node.uses != [image]:
        return
    crops = _spatial_crops(index, image, conv.op)
    if crops is None:
        return
    if isinstance(conv.op, ConvTranspose):
        padding = np.add(conv.op.crops(), crops)
    elif max(conv.op.strides) == 1:
        padding = np.subtract(conv.op.pads(conv.inputs[0]) or (), crops)
        if padding.min() < 0:
            return
    else:
        return
    node.op = dataclasses.replace(conv.op, padding=tuple(map(tuple, padding.tolist())))
    node.inputs, node.origin = conv.inputs, conv.origin


def _spatial_crops(
    index: Index, image: Value, conv: Conv | ConvTranspose
) -> list[tuple[int, int]] | None:
    """What the index cuts off before and after on each spatial axis, if that is all it does."""
    if len(index.items) != image.rank:
        return None
    crops = []
    for axis in conv.order(image.rank):
        item, length = index.items[axis], image.shape[axis] or OPEN_LENGTH
        if not isinstance(item, slice) or item.step:
            return None
        start, stop, _ = item.indices(length)
        crops.append((start, length - stop))
    batch, channels, *spatial = crops
    if any(batch) or any(channels):
        return None
    if np.max(crops) > OPEN_LENGTH // 2:  # such as `[:5]`, which cuts more from a longer input
        return None
    return spatial


def _recognise_relu(node: Node, op: Elementwise) -> None:
    bounds = [value.constant.tolist() for value in node.inputs[1:] if value.constant is not None]
    if op.name == "Maximum" and bounds == [0]:
        node.op, node.inputs = Activation("relu"), node.inputs[:1]
    elif op.name == "ClipByValue" and bounds == [0, 6]:
        node.op, node.inputs = Activation("relu6"), node.inputs[:1]


def _recognise_dense(node: Node) -> None:
    """`x @ w`, where `w` is a bare parameter."""
    kernel = parameter(node.inputs[1])
    if kernel and kernel.array.ndim == 2:
        node.op, node.inputs = Dense(kernel, None), node.inputs[:1]


def _merge_bias(node: Node) -> None:
    """`dense(x) + b`, where the layer has no bias and `b` is a bare parameter."""
    dense, bias = node.inputs[0].node, parameter(node.inputs[1])
    if dense is None or not isinstance(dense.op, Dense) or dense.op.bias:
        return
    if bias and bias.array.shape == node.outputs[0].shape[-1:]:
        node.op = Dense(dense.op.kernel, bias)
        node.inputs, node.origin = dense.inputs, dense.origin


def _open_attention(call: Call, op: MultiHeadAttention, *inputs: Value) -> list[Value]:
    """Its result and its attention weights, from four dense layers and arithmetic."""
    *input_kernels, output_kernel = op.kernels
    *input_biases, output_bias = op.biases or (None, None, None, None)
    projected = []
    for x, kernel, bias in zip(inputs, input_kernels, input_biases, strict=True):
        batch_steps_heads_depth = [*lengths_of(call, x)[:2], *kernel.array.shape[1:]]
        projected.append(reshaped(call, _project(call, x, kernel, bias), batch_steps_heads_depth))
    query, key, value = projected
    key, value = (_for_each_query_head(call, x, query.shape[2] or 1) for x in (key, value))

    weights = _attention_weights(call, op, query, key)
    kept = dropped(call, weights, op.dropout)
    mixed_shape = (*query.shape[:3], value.shape[3])
    mixed = call.add(Einsum("bhqk,bkhd->bqhd"), kept, value, shape=mixed_shape)
    width = math.prod(output_kernel.array.shape[:2])
    merged = reshaped(call, mixed, [*lengths_of(call, query)[:2], width])
    return [_project(call, merged, output_kernel, output_bias), weights]


def _for_each_query_head(call: Call, x: Value, heads: int) -> Value:
    """In grouped-query attention, each head of the keys or the values serves several."""
    if (group := heads // (x.shape[2] or 1)) == 1:
        return x
    shape = (*x.shape[:2], heads, x.shape[3])
    return call.add(Gather(2), x, Value.of(np.arange(heads) // group), shape=shape)


def _attention_weights(call: Call, op: MultiHeadAttention, query: Value, key: Value) -> Value:
    batch, queries, heads, depth = query.shape
    shape = batch, heads, queries, key.shape[1]
    scores = call.add(Einsum("bqhd,bkhd->bhqk"), query, key, shape=shape)
    scores = compute(call, "Mul", scores, 1 / math.sqrt(depth or 1))
    if op.causal:
        ones = call.add(Elementwise("OnesLike"), scores, shape=shape)
        causal_mask = call.add(Triangle(None, 0), ones, shape=shape)
        scores = compute(call, "SelectV2", causal_mask, scores, LOWEST)
    if op.mask:
        mask = with_new_axis(call, op.mask, 1) if op.mask.rank == 3 else op.mask
        scores = compute(call, "SelectV2", mask, scores, LOWEST)
    return call.add(Activation("softmax", axis=3), scores, shape=shape)


def _project(call: Call, x: Value, kernel: Weight, bias: Weight | None) -> Value:
    """A dense layer from weights that have an axis for the heads."""
    matrix = kernel.part(shape=(x.shape[-1] or 0, -1))
    vector = bias.part(shape=(-1,)) if bias else None
    return call.add(Dense(matrix, vector), x, shape=(*x.shape[:-1], matrix.array.shape[1]))


def _split_directions(call: Call, op: Recurrent, x: Value, *states: Value) -> list[Value]:
    """A two-way RNN's results, from two one-way layers."""

    def run(weights: tuple[Weight, ...], *inputs: Value) -> list[Value]:
        one_way = dataclasses.replace(op, directions=(weights,))
        return call.add_many(one_way, list(inputs), results_of(one_way, x))

    def flipped(sequence: Value) -> Value:
        return call.add(Flip((1,)), sequence, shape=sequence.shape)

    half = len(states) // 2
    forward, *forward_states = run(op.directions[0], x, *states[:half])
    backward, *backward_states = run(op.directions[1], flipped(x), *states[half:])
    return [joined(call, [forward, flipped(backward)], 2), *forward_states, *backward_states]
