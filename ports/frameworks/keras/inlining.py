"""Calling a concrete function op by op, where a plain call would be one op that has no reader."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import control_flow_util_v2

Tensors = Sequence[tf.Tensor]


def op_by_op(function: Any, inputs: Tensors) -> Any:
    """Its results, in the current graph."""
    captured = map(tf.compat.v1.get_default_graph().capture, function.captured_inputs)
    results = iter(_inlined(function.graph, [*inputs, *captured]))
    outputs = function.structured_outputs
    return tf.nest.map_structure(lambda y: None if y is None else next(results), outputs)


def _inlined(function: tf.Graph, inputs: Tensors) -> list[tf.Tensor]:
    tensors = {inner.name: x for inner, x in zip(function.inputs, inputs, strict=True)}
    for op in function.get_operations():
        if op.type not in ("Placeholder", "NoOp"):
            results = _again(op, [tensors[tensor.name] for tensor in op.inputs])
            tensors.update(zip((tensor.name for tensor in op.outputs), results, strict=True))
    return [tensors[tensor.name] for tensor in function.outputs]


def _again(op: tf.Operation, inputs: Tensors) -> Tensors:
    if op.type in ("PartitionedCall", "StatefulPartitionedCall"):
        return _called(op, "f", inputs)
    if op.type in ("If", "StatelessIf"):
        condition, *given = inputs
        return tf.cond(
            condition,
            lambda: _called(op, "then_branch", given),
            lambda: _called(op, "else_branch", given),
        )
    if op.type in ("While", "StatelessWhile"):
        return _loop(op, inputs)
    graph, name = tf.compat.v1.get_default_graph(), op.name.rpartition("/")[2]
    types = [tensor.dtype for tensor in op.outputs]
    return graph.create_op(op.type, inputs, types, name=name, attrs=dict(op.node_def.attr)).outputs


def _function(op: tf.Operation, attribute: str, inputs: Tensors) -> tf.Graph:
    shapes = [tensor.shape for tensor in inputs]
    return control_flow_util_v2.get_func_graph(op, shapes, op.get_attr(attribute).name)


def _called(op: tf.Operation, attribute: str, inputs: Tensors) -> list[tf.Tensor]:
    return _inlined(_function(op, attribute, inputs), inputs)


def _loop(op: tf.Operation, inputs: Tensors) -> Tensors:
    """What a turn hands on as it is, such as a variable, stays outside the loop."""
    body = _function(op, "body", inputs)
    ends = enumerate(zip(body.inputs, body.outputs, strict=True))
    places = [place for place, (start, end) in ends if start is not end]

    def with_the_rest(changing: Tensors) -> list[tf.Tensor]:
        by_place = dict(zip(places, changing, strict=True))
        return [by_place.get(place, x) for place, x in enumerate(inputs)]

    def goes_on(*changing: tf.Tensor) -> tf.Tensor:
        return _called(op, "cond", with_the_rest(changing))[0]

    def turn(*changing: tf.Tensor) -> list[tf.Tensor]:
        results = _inlined(body, with_the_rest(changing))
        return [results[place] for place in places]

    starts = [inputs[place] for place in places]
    return with_the_rest(tf.while_loop(goes_on, turn, starts))
