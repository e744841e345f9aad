"""How TensorFlow keeps a `cond`: as one op, with a graph of its own for each side."""

import tensorflow as tf
from tensorflow.python.ops import cond_v2, control_flow_util_v2


def is_assertion(op: tf.Operation) -> bool:
    """TensorFlow puts an assertion in a branch, where its message holds floats."""
    return op.type == "Assert" or (op.type == "If" and "AssertGuard" in op.name)


def sides_of(op: tf.Operation) -> list[tf.Graph]:
    """Empty for any other op. The inputs of each side stand for the op's, after the condition."""
    if op.type not in ("If", "StatelessIf") or is_assertion(op):
        return []
    return list(cond_v2.get_func_graphs(op))


def is_side(graph: tf.Graph | None) -> bool:
    return isinstance(graph, control_flow_util_v2.CondBranchFuncGraph)


def is_within(graph: tf.Graph | None, model: tf.Graph) -> bool:
    """Whether it is the model's graph, or lies in it with nothing but branches around it."""
    while graph is not None and is_side(graph):
        graph = graph.outer_graph
    return graph is model


def unique_name(tensor: tf.Tensor) -> str:
    """Each side names its tensors anew."""
    return f"{tensor.graph.name} {tensor.name}" if is_side(tensor.graph) else tensor.name
