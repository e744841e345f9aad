"""Variables that a model assigns to in inference. No output shows that, but the next call may."""

from collections.abc import Iterator

import tensorflow as tf

from ports.frameworks.keras.branches import unique_name
from ports.frameworks.keras.trace import Trace


def assigned(op: tf.Operation) -> Iterator[tf.Tensor]:
    """The variables that an op may write, itself or in the body of a loop or a branch."""
    if _assigns(op):
        yield from (tensor for tensor in op.inputs if tensor.dtype == tf.resource)


def _assigns(op: tf.Operation) -> bool:
    if not any(tensor.dtype == tf.resource for tensor in op.inputs):
        return False
    names = [op.get_attr(each.name).name for each in op.op_def.attr if each.type == "func"]
    bodies = (op.graph._get_function(name).graph for name in names)
    inside = (inner for body in bodies for inner in body.get_operations())
    return any(map(_assigns, inside)) if names else not op.outputs


def influential(trace: Trace) -> set[str]:
    """The names of the tensors that reach the outputs, or a layer that is read whole."""
    ends = tf.nest.flatten([trace.outputs, [c.whole.arguments for c in trace.calls if c.whole]])
    pending = [end for end in ends if tf.is_symbolic_tensor(end)]
    found: set[str] = set()
    while pending:
        if unique_name(tensor := pending.pop()) not in found:
            found.add(unique_name(tensor))
            pending += tensor.op.inputs
    return found
