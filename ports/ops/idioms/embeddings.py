"""Rows looked up in a bare table are an embedding, which may also be the output head."""

from ports.graph.core import Node, Value, Weight
from ports.ops.custom import Parameter
from ports.ops.dense import Embedding
from ports.ops.idioms.causal import positions
from ports.ops.idioms.dense import projection
from ports.ops.idioms.matching import Rewrite, Rewrites, Surroundings, layer_origin, number
from ports.ops.indexing import Gather
from ports.ops.tied_embedding import TiedEmbedding, TiedHead


def embedding(around: Surroundings) -> Rewrites:
    yield from _lookup(around, Embedding)


def tied_embedding(around: Surroundings) -> Rewrites:
    """For the tables that are left, since they are also multiplied with."""
    for rewrite in (*_lookup(around, TiedEmbedding), *_head(around)):
        rewrite.layer = TiedEmbedding
        yield rewrite


def _table(node: Node) -> Weight | None:
    """The matrix that the node takes rows of, if that is a bare parameter."""
    if node.op != Gather(0):
        return None
    maker = node.inputs[0].node
    if maker and isinstance(maker.op, Parameter) and maker.op.weight.array.ndim == 2:
        return maker.op.weight
    return None


def _lookup(around: Surroundings, kind: type[Embedding]) -> Rewrites:
    node, table = around.node, _table(around.node)
    if table is None:
        return
    rows, ids = node.inputs
    parameter = around.maker(rows)
    if parameter and ids.constant is None and ids.rank:
        origin = layer_origin(node, table, "embedding")
        rewrite = Rewrite(node.outputs[0], [parameter, node], origin)
        rewrite.add_layer(kind(table), _unwrapped(around, ids), node.outputs[0].shape)
        yield rewrite


def _unwrapped(around: Surroundings, ids: Value) -> Value:
    """Keras's `take` counts negative ids from the end. A range has none."""
    if choice := around.operands(ids, "SelectV2"):
        is_negative, _, plain = choice
        compared = around.operands(is_negative, "Less")
        if compared and compared[0] is plain and number(compared[1]) == 0 and positions(plain):
            return plain
    return ids


def _head(around: Surroundings) -> Rewrites:
    found = projection(around)
    if found is None or found.kernel.letters != found.outputs + found.inputs:
        return
    if _is_looked_up(found.weight, around.consumers):
        origin = layer_origin(around.node, found.weight, "embedding")
        rewrite = Rewrite(found.result.value, [found.parameter, around.node], origin)
        if found.result.letters == found.kept + found.outputs:
            x = found.x.arranged(rewrite.call, found.kept + found.inputs)
            rewrite.call.add(TiedHead(found.weight), x)
            yield rewrite


def _is_looked_up(weight: Weight, consumers: dict[Value, list[Node]]) -> bool:
    return any(_table(node) is weight for users in consumers.values() for node in users)
