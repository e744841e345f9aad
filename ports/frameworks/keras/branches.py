"""How TensorFlow keeps a `cond` or a `while_loop`: as one op, with two graphs of its own."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import cond_v2, control_flow_util_v2, while_loop

MAX_TURNS = 10_000  # beyond the length of the inputs' longest axis


def is_assertion(op: tf.Operation) -> bool:
    """TensorFlow puts an assertion in a branch, where its message holds floats."""
    return op.type == "Assert" or (op.type == "If" and "AssertGuard" in op.name)


def sides_of(op: tf.Operation) -> list[tf.Graph]:
    """Empty for any other op. The inputs of each side stand for the op's, after the condition."""
    if op.type not in ("If", "StatelessIf") or is_assertion(op):
        return []
    return list(cond_v2.get_func_graphs(op))


def loop_graphs(op: tf.Operation) -> list[tf.Graph]:
    """Those of its condition and its body. Empty for any op that `while_loop` did not make."""
    return [op._cond_graph, op._body_graph] if hasattr(op, "_body_graph") else []


def is_side(graph: tf.Graph | None) -> bool:
    return isinstance(graph, control_flow_util_v2.CondBranchFuncGraph)


def is_of_loop(graph: tf.Graph | None) -> bool:
    kinds = control_flow_util_v2.WhileCondFuncGraph, control_flow_util_v2.WhileBodyFuncGraph
    return isinstance(graph, kinds)


def is_in_loop(graph: tf.Graph) -> bool:
    while is_side(graph):
        graph = graph.outer_graph
    return is_of_loop(graph)


def is_within(graph: tf.Graph | None, model: tf.Graph) -> bool:
    """Whether it is the model's graph, or has nothing but branches and loops around it."""
    while graph is not None and (is_side(graph) or is_of_loop(graph)):
        graph = graph.outer_graph
    return graph is model


def unique_name(tensor: tf.Tensor) -> str:
    """Each inner graph names its tensors anew."""
    is_inner = is_side(tensor.graph) or is_of_loop(tensor.graph)
    return f"{tensor.graph.name} {tensor.name}" if is_inner else tensor.name


@contextmanager
def bounded_loops(inputs: list[Any]) -> Iterator[None]:
    """A `while_loop` that runs eagerly raises in the end. On a made-up input it may never stop."""
    if not tf.executing_eagerly():
        yield
        return
    original, thread = while_loop.while_loop, threading.get_ident()
    lengths = (size for x in inputs for size in getattr(x, "shape", ()) if type(size) is int)
    limit = MAX_TURNS + max(lengths, default=0)

    def bounded(cond: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        turns = itertools.count()

        def counting(*variables: Any) -> Any:
            if next(turns) > limit:
                raise RuntimeError(f"a loop has not ended after {limit:,} turns")
            return cond(*variables)

        is_ours = threading.get_ident() == thread and kwargs.get("maximum_iterations") is None
        return original(counting if is_ours else cond, *args, **kwargs)

    while_loop.while_loop = bounded
    try:
        yield
    finally:
        while_loop.while_loop = original
