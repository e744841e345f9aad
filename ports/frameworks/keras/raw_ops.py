"""Reading one TensorFlow op: as a constant, as arithmetic on sizes, or by its reader."""

import inspect

import numpy as np
import tensorflow as tf

from ports.frameworks.keras.branches import is_assertion
from ports.frameworks.keras.names import SLICES_AND_CASTS
from ports.graph.core import Value
from ports.ops import complex_keras, sizes, text
from ports.ops.registry import READERS, Call, RefusedError
from ports.ops.scalars import read_size_inputs


def read_raw(op: tf.Operation, call: Call) -> list[Value]:
    if op.type == "ReadVariableOp":
        return call.inputs
    if any(tensor.dtype == tf.string for tensor in (*op.inputs, *op.outputs)):
        return text.on_text(_with_attributes(op, call))
    known = [value.constant for value in call.inputs]
    if (
        all(array is not None and array.dtype != object for array in known)
        and not op.op_def.is_stateful
    ):
        pure = all(attribute.type != "func" for attribute in op.op_def.attr)
        if pure and not any(tensor.dtype in (tf.string, tf.variant) for tensor in op.outputs):
            constants = [Value.of(array) for array in evaluate(op, *known)]
            if op.type in SLICES_AND_CASTS:
                constants[0].name = call.x.name
            return constants
    if results := sizes.on_sizes(call):
        return results
    if call.kind not in READERS or is_assertion(op):
        raise RefusedError(f"it uses TensorFlow's {op.type}, which has no port")
    read_size_inputs(call)
    if complex_keras.involves_complex(call):
        return complex_keras.read_complex(_with_attributes(op, call))
    return READERS[call.kind](_with_attributes(op, call))


def _with_attributes(op: tf.Operation, call: Call) -> Call:
    for attribute in op.op_def.attr:
        if "type" not in attribute.type:  # the types show in the values
            value = op.get_attr(attribute.name)
            call.options[attribute.name] = value.decode() if isinstance(value, bytes) else value
    return call


def evaluate(op: tf.Operation, *arrays: np.ndarray) -> list[np.ndarray]:
    """Run an op now, on these inputs."""
    pending = [
        tf.constant(array, tensor.dtype) for array, tensor in zip(arrays, op.inputs, strict=True)
    ]
    arguments = []
    for argument in op.op_def.input_arg:
        if argument.number_attr:
            arguments.append([pending.pop(0) for _ in range(op.get_attr(argument.number_attr))])
        elif argument.type_list_attr:
            arguments.append([pending.pop(0) for _ in op.get_attr(argument.type_list_attr)])
        else:
            arguments.append(pending.pop(0))
    function = getattr(tf.raw_ops, op.type)
    names = list(inspect.signature(function).parameters)
    keywords = {a.name: op.get_attr(a.name) for a in op.op_def.attr if a.name in names}
    keywords |= dict(zip(names, arguments, strict=False))
    return [np.asarray(result) for result in tf.nest.flatten(function(**keywords))]
