"""What `tf.custom_gradient` leaves in a graph: an `IdentityN` of the results and the arguments."""

import inspect
from dataclasses import dataclass

import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util_v2

from ports.errors import ModelError, users_code
from ports.frameworks.keras.branches import sides_of

# TensorFlow's own, which have the true gradient and only save memory.
TRUE_GRADIENTS = ("swish.", "recompute_grad.")


@dataclass
class Backward:
    graph: tf.Graph  # it takes the result's gradient, and captures what else it needs
    inputs: list[tf.Tensor]  # of the forward pass: one for each output of the graph


def has_own_gradient(op: tf.Operation) -> bool:
    if op.type != "IdentityN" or "_gradient_op_type" not in op.node_def.attr:
        return False
    try:
        return not _written_as(ops.get_gradient_function(op)).startswith(TRUE_GRADIENTS)
    except LookupError:  # a loaded SavedModel may lack it
        return True


def traced_backward(op: tf.Operation) -> Backward | None:
    """None for a function of several results, for one that branches, and if it cannot be traced."""
    result, *others = op.outputs
    if any(other.consumers() for other in others):
        return None
    with op.graph.as_default():
        graph = control_flow_util_v2.CondBranchFuncGraph(f"backward_{ops.uid()}")
    try:
        with graph.as_default(), users_code():
            function = ops.get_gradient_function(op)
            upstream = tf.compat.v1.placeholder(result.dtype, result.shape)
            graph.inputs.append(upstream)
            backward = Backward(graph, [])
            found = function(op, upstream, *map(tf.zeros_like, op.inputs[1:]))
            for x, gradient in zip(op.inputs, found, strict=True):
                if gradient is not None and x.dtype.is_floating:
                    backward.inputs.append(x)
                    graph.outputs.append(tf.identity(tf.convert_to_tensor(gradient)))
    except ModelError:
        return None
    if any(map(sides_of, graph.get_operations())):  # no input is known to take either side
        return None
    # That of a loaded SavedModel may use tensors of the graph that it was saved with.
    symbolic = filter(tf.is_symbolic_tensor, graph.external_captures)
    return backward if all(_sees(op.graph, tensor) for tensor in symbolic) else None


def _sees(graph: tf.Graph | None, tensor: tf.Tensor) -> bool:
    while graph is not None and graph is not tensor.graph:
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def _written_as(function: object) -> str:
    """The qualified name of the author's function, inside TensorFlow's two wrappers."""
    for name in ("tape_grad_fn", "grad_fn"):
        if inspect.isfunction(function):
            function = inspect.getclosurevars(function).nonlocals.get(name)
    return getattr(function, "__qualname__", "")
