"""A SavedModel that holds a TensorFlow graph and no Keras layers, judged before it is loaded.

A graph can read and write files, and call Python. Loading runs some of its functions and calling
the rest, so without `--trust` every op in them must be one that only computes.
"""

from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from ports.errors import PortsError, explained
from ports.frameworks.keras import tf_module
from ports.frameworks.opened import Opened
from ports.ops.registry import READERS

# These only compute too, though no reader of their own takes them.
HARMLESS_OPS = """
    Const Placeholder NoOp Assert PartitionedCall StatefulPartitionedCall
    If StatelessIf While StatelessWhile
    ReadVariableOp AssignVariableOp AssignAddVariableOp AssignSubVariableOp DisableCopyOnRead
    RandomUniform RandomStandardNormal BroadcastGradientArgs ZerosLike OnesLike
    TensorListFromTensor TensorListGetItem TensorListReserve TensorListSetItem TensorListStack
"""
WAY_OUT = "A graph has no layers to port by hand. Convert the model that it was saved from."
ONLY_INFERENCE = (
    "what the model did otherwise in training, such as dropout: a saved function has one mode"
)


def holds_only_a_graph(folder: Path) -> bool:
    if not (folder / "saved_model.pb").is_file() or (folder / "keras_metadata.pb").is_file():
        return False
    nodes = _meta_graphs(folder)[0].object_graph_def.nodes
    # Before TensorFlow 2.5, Keras kept its config here.
    return not (nodes and nodes[0].user_object.metadata)


def load(folder: Path, trust: bool) -> Opened:
    graph, *others = _meta_graphs(folder)
    if others or not graph.HasField("object_graph_def"):
        raise PortsError(
            f"{folder} is a SavedModel of TensorFlow 1.",
            "Load it with `tf.saved_model.load`, and save it again with its signature.",
        )
    if not trust and (ops := sorted(filter(_needs_trust, set(_ops_that_may_run(graph))))):
        raise PortsError(
            f"{folder} uses TensorFlow's {', '.join(ops[:10])}, which may do more than compute.",
            "Pass --trust if you trust where it came from.",
        )
    with explained(f"TensorFlow cannot load {folder}"):
        loaded = tf.saved_model.load(str(folder))
    model = tf_module.of_saved(loaded, folder)
    return Opened(model, not_compared=[ONLY_INFERENCE], way_out=WAY_OUT)


def _meta_graphs(folder: Path) -> list[MetaGraphDef]:
    with explained(f"{folder} is truncated or damaged"):
        graphs = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs
    if not graphs:
        raise PortsError(f"{folder} is truncated or damaged: it holds no graph.")
    return list(graphs)


def _needs_trust(op: str) -> bool:
    return not (f"tf.{op}" in READERS or op in HARMLESS_OPS.split())


def _ops_that_may_run(graph: MetaGraphDef) -> Iterator[str]:
    """Those of each function that a saved object names, and of all that these call.

    The others are for TensorFlow 1's loader, and save and restore the variables.
    """
    library = graph.graph_def.library
    functions: dict[str, list[tf.compat.v1.NodeDef]] = {}
    for function in library.function:
        functions.setdefault(function.signature.name, []).extend(function.node_def)
    pending = [*graph.object_graph_def.concrete_functions]
    pending += (gradient.gradient_func for gradient in library.registered_gradients)
    pending += (gradient.gradient_func for gradient in library.gradient)
    for saved in graph.object_graph_def.nodes:
        pending += saved.function.concrete_functions
        pending.append(saved.bare_concrete_function.concrete_function_name)
    while pending:
        for node in functions.pop(pending.pop(), ()):
            yield node.op
            pending.append(node.op)  # an op may be the name of a function
            for attribute in node.attr.values():
                pending += (called.name for called in (attribute.func, *attribute.list.func))
