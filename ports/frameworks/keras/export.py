"""Any Keras model as ONNX, through tf2onnx."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx

from ports.errors import PortsError
from ports.frameworks.keras import layers
from ports.frameworks.keras.export_ops import HANDLERS
from ports.frameworks.keras.export_scan import scan
from ports.frameworks.keras.open_sizes import Watcher
from ports.frameworks.keras.places import at_its_line
from ports.frameworks.keras.run import Source
from ports.frameworks.onnx import EXPORT_THE_REST, Exporter, Names
from ports.frameworks.onnx_checks import with_checks
from ports.frameworks.structures import flatten
from ports.graph.core import Graph
from ports.graph.signature import FIX_THE_SIZE, Signature

LARGE_WEIGHT = 1 << 16  # values
# tf2onnx holds some fifty copies of what it converts, so past this it never sees the weights.
MAX_CONVERTED_VALUES = 1 << 25


def exporters(
    source: Source, graph: Graph, names: Names, example: list[np.ndarray], opset: int
) -> Iterator[Exporter]:
    if graph.signature.unfollowed:
        raise PortsError(graph.signature.unfollowed, FIX_THE_SIZE)
    owners = (layer for layer in layers.operations(source.model) if layers.is_layer(layer))
    stateless = (layer for layer in owners if not hasattr(layer, "recurrent_kernel"))
    weights = (weight for layer in stateless for weight in layers.own_weights(layer))
    large = {id(weight): weight for weight in weights if np.prod(weight.shape) >= LARGE_WEIGHT}
    yield functools.partial(_export, source, graph.signature, names, opset, large)
    if large and source.model.count_params() <= MAX_CONVERTED_VALUES:
        yield functools.partial(
            _export, source, graph.signature, names, opset, {}
        )  # some ops need constants


def _export(
    source: Source, signature: Signature, names: Names, opset: int, apart: dict[int, Any]
) -> onnx.ModelProto:
    """The weights that are `apart` go in as inputs, and become initialisers afterwards."""
    stored = {f"large_weight_{place}": weight for place, weight in enumerate(apart.values())}
    specs = zip([*names.inputs, *stored], [*source.inputs, *stored.values()], strict=True)
    takes = [tf.TensorSpec(item.shape, item.dtype, name) for name, item in specs]

    watcher = Watcher(signature.traced_at)

    # `from_keras` raises a KeyError on Sequential models, so export a function that calls it.
    @tf.function(autograph=False)
    def infer(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        given = dict(zip(apart, tensors[len(names.inputs) :], strict=True))
        patches = [
            (layer, name, given[id(item)])
            for layer in layers.operations(source.model)
            for name, item in vars(layer).items()
            if id(item) in given
        ]
        if source.version == 3:
            patches.append((source.keras.ops, "scan", scan))
        # The same branches on sizes as in the trace that the conditions come from.
        watching = watcher.watching(tf.compat.v1.get_default_graph())
        with layers.as_one_graph(source.model), layers.patched(patches), watching:
            outputs = source.call(list(tensors[: len(names.inputs)]))
        return dict(zip(names.outputs, flatten(outputs), strict=True))

    proto, _ = tf2onnx.convert.from_function(infer, takes, opset, custom_op_handlers=HANDLERS)
    if watcher.decisions and not signature.traced_at:  # so no condition was found for it
        raise PortsError(f"{watcher.decisions[0].place} branches on an open size.", FIX_THE_SIZE)
    graph, traced = proto.graph, infer.get_concrete_function(*takes).graph
    _refuse_unwritten_ops(graph, traced)
    # tf2onnx takes a tensor that a layer holds, such as a Normalization's mean, for an input.
    stored |= {inner.name: outer for outer, inner in traced.captures}
    for entry in [entry for entry in graph.input if entry.name in stored]:
        graph.input.remove(entry)
        graph.initializer.add().CopyFrom(
            onnx.numpy_helper.from_array(stored[entry.name].numpy(), entry.name)
        )
    graph.output.sort(
        key=lambda output: names.outputs.index(output.name)
    )  # a dict comes out sorted
    return with_checks(proto, signature, names)


def _refuse_unwritten_ops(graph: onnx.GraphProto, traced: tf.Graph) -> None:
    """tf2onnx leaves them in the file as they are."""
    for node in graph.node:
        if not node.domain and not onnx.defs.has(node.op_type):
            problem = f"it uses TensorFlow's {node.op_type}, which the exporter cannot write"
            makers = (op for op in traced.get_operations() if op.type == node.op_type)
            problem = at_its_line(op, problem) if (op := next(makers, None)) else problem
            raise PortsError(f"The model cannot be exported: {problem}.", EXPORT_THE_REST)
        for attribute in node.attribute:  # the bodies of loops and branches
            _refuse_unwritten_ops(attribute.g, traced)
