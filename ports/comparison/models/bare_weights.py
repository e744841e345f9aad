"""Where a model computes with bare weights what the other has a layer for, both get the same form.

Keras's `EinsumDense` and an RMS norm that is written out are such cases, and so is a table of
positions that one model slices and the other looks up.
"""

import dataclasses
from collections import Counter

import numpy as np

from ports.comparison.models.flow import fed_by
from ports.comparison.models.sides import Sides
from ports.graph import mapping
from ports.graph.core import Graph, Node, Value, Weight
from ports.graph.rewiring import rewire
from ports.ops.custom import Parameter
from ports.ops.dense import Dense, Embedding
from ports.ops.idioms import dense, embeddings, norms
from ports.ops.idioms.matching import Rewrites, Surroundings
from ports.ops.idioms.rewriting import Idiom, apply_idiom
from ports.ops.indexing import Gather
from ports.ops.tied_embedding import TiedEmbedding, TiedHead


def make_alike(graphs: Sides[Graph]) -> None:
    for idiom in (embeddings.embedding, embeddings.tied_embedding, dense.dense, norms.layer_norm):
        keras, torch = (_left_bare(graph, idiom) for graph in graphs)
        _recognise(graphs.keras, idiom, unless=torch - keras)
        _recognise(graphs.torch, idiom, unless=keras - torch)
    for graph, other in (graphs, graphs[::-1]):
        _read_each_weight_once(graph)
        _untie(graph)
        _flatten_kernels(graph)
        _bare_positions(graph, like=other)


def _bare(graph: Graph) -> set[Weight]:
    return {node.op.weight for node in graph.nodes if isinstance(node.op, Parameter)}


def _left_bare(graph: Graph, idiom: Idiom) -> Counter[int]:
    """The sizes of the bare weights that the idiom finds no layer for."""
    consumers = graph.consumers()
    rewrites = (found for node in graph.nodes for found in idiom(Surroundings(node, consumers)))
    taken = {weight for rewrite in rewrites for weight in rewrite.weights}
    return Counter(weight.array.size for weight in _bare(graph) - taken)


def _recognise(graph: Graph, idiom: Idiom, unless: Counter[int]) -> None:
    """Weights of the sizes in `unless` stay bare, since their partners may have to."""

    def with_weights(around: Surroundings) -> Rewrites:
        for rewrite in idiom(around):
            sizes = [weight.array.size for weight in rewrite.weights]
            if sizes and max(sizes) not in unless:
                yield rewrite

    if _bare(graph):
        apply_idiom(graph, with_weights)


def _read_each_weight_once(graph: Graph) -> None:
    """Keras reads a bare weight anew for each use, and each read would want a partner."""
    first: dict[Weight, Value] = {}
    repeats: dict[Value, Value] = {}
    for node in graph.nodes:
        rewire(node, repeats)
        if isinstance(node.op, Parameter):
            (value,) = node.outputs
            if first.setdefault(node.op.weight, value) is not value:
                repeats[value] = first[node.op.weight]
    graph.prune()


def _untie(graph: Graph) -> None:
    """A table that is also the output head becomes two layers, with one weight."""
    for node in graph.nodes:
        if isinstance(node.op, TiedEmbedding):
            node.op = Embedding(node.op.table)
        elif isinstance(node.op, TiedHead):
            node.op = Dense(node.op.table, None, mapping.kernel(2))


def _flatten_kernels(graph: Graph) -> None:
    """Every kernel becomes a matrix of inputs by units, which is a view of its weight."""
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Dense) and op.layout != mapping.UNCHANGED:
            bias = op.bias.part(shape=(-1,)) if op.bias else None
            node.op = Dense(op.kernel.part(_index(op), op.shape), bias)


def _index(op: Dense) -> object:
    if not any(isinstance(step, mapping.Permute) for step in op.layout.steps):
        return ...
    places = np.ix_(*map(np.arange, op.kernel.array.shape))
    (axes,) = (step.axes for step in op.layout.steps if isinstance(step, mapping.Permute))
    return tuple(place.transpose(axes) for place in places)


def _bare_positions(graph: Graph, like: Graph) -> None:
    """An embedding of positions becomes rows of a bare table, where the other graph has that."""
    widths = {weight.array.shape[-1] for weight in _bare(like) if weight.array.ndim > 1}
    if not widths or _embeddings_of_positions(like):
        return
    for node, table in _embeddings_of_positions(graph).items():
        if table.array.shape[-1] in widths:
            rows = Value(table.array.shape)
            rows.node = dataclasses.replace(node, op=Parameter(table), inputs=(), outputs=(rows,))
            graph.nodes.insert(graph.nodes.index(node), rows.node)
            node.op, node.inputs = Gather(0), (rows, *node.inputs)


def _embeddings_of_positions(graph: Graph) -> dict[Node, Weight]:
    """Those whose ids do not depend on the values of any input, with their tables."""
    fed = fed_by(graph.inputs, graph)
    unfed = (node for node in graph.nodes if fed.isdisjoint(node.outputs))
    return {node: node.op.table for node in unfed if isinstance(node.op, Embedding)}
