"""`num_classes`, for a classifier whose constructor is not known: the size of its last layer."""

import dataclasses

from ports.codegen.plan import Plan
from ports.codegen.table import Hyperparameter
from ports.graph.core import Node, Value
from ports.ops.activation import Activation
from ports.ops.conv import Conv
from ports.ops.dense import Dense, Flatten
from ports.ops.noise import Noise
from ports.ops.reduce import Reduce

NUM_CLASSES = "num_classes"
SIZE_ARGUMENTS = ("units", "filters", "out_features", "out_channels")
SOFTMAXES = ("softmax", "log_softmax")


def open_the_classes(plan: Plan) -> dict[str, int | float]:
    """Make the number of classes a hyper-parameter, where the model has one. Gives its value."""
    head = _head(plan)
    if not (head and isinstance(head.op, Dense | Conv)):
        return {}
    member = plan.owners[head.op.kernel][0]
    is_shared = sum(step.member is member for step in plan.steps) > 1
    # There a generated layer may spell out the shape of its result.
    in_an_open_layer = plan.is_functional and plan.graph.has_open_axes and head.origin.scopes
    if is_shared or in_an_open_layer:
        return {}
    member.arguments = [
        dataclasses.replace(item, value=Hyperparameter(NUM_CLASSES))
        if item.name in SIZE_ARGUMENTS
        else item
        for item in member.arguments
    ]
    return {NUM_CLASSES: head.op.kernel.array.shape[-1]}


def _head(plan: Plan) -> Node | None:
    """The layer that gives a score for each class. No step after it mentions their number."""
    output, *others = plan.graph.outputs
    node, activations = output.node, []
    while node and isinstance(node.op, Activation | Noise | Flatten | Reduce):
        activations += [node.op.name] if isinstance(node.op, Activation) else []
        node = _maker_of_private(node.inputs[0], plan)
    if others or not node or not isinstance(node.op, Dense | Conv):
        return None
    *_, inputs, classes = node.op.kernel.array.shape
    if isinstance(node.op, Conv) and (
        node.op.depthwise or inputs != node.op.channels(node.inputs[0])
    ):
        return None
    is_flat = output.shape[1:] == (classes,)
    if activations[:1] and activations[0] in SOFTMAXES:
        return node if is_flat or output.shape == node.outputs[0].shape else None
    return node if is_flat and classes > 1 and activations[:1] in ([], ["sigmoid"]) else None


def _maker_of_private(value: Value, plan: Plan) -> Node | None:
    return value.node if len(plan.consumers[value]) == 1 else None
