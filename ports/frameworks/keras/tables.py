"""What a live text or table layer does and its config does not say: what `adapt` or a file gave
it, and the steps of the user's own functions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ports.codegen.tree import Expression
from ports.errors import ModelError, users_code
from ports.graph.text import Vocabulary, decoded
from ports.ops import text
from ports.ops.registry import RefusedError


def learnt_options(kind: str, layer: Any) -> dict[str, Any]:
    """To go with its config, or in the place of parts of it."""
    if kind in ("StringLookup", "IntegerLookup"):
        return _lookup_options(layer)
    if kind == "TextVectorization":
        return _lookup_options(layer._lookup_layer) | {"tokenizer": _tokenizer(layer)}
    if kind == "Discretization":
        return {"bin_boundaries": layer.bin_boundaries}
    return {}


def _lookup_options(layer: Any) -> dict[str, Any]:
    """From the table itself, since `get_vocabulary` drops the NULs at a token's end."""
    if not layer.lookup_table.size():
        return {"vocabulary": Vocabulary(()), "idf_weights": None}
    keys, values = (tensor.numpy() for tensor in layer.lookup_table.export())
    tokens, ids = (values, keys) if layer.invert else (keys, values)
    vocabulary = Vocabulary(tuple(map(decoded, tokens[np.argsort(ids)].tolist())))
    idf_weights = layer.idf_weights_const.numpy() if layer.output_mode == "tf_idf" else None
    return {"vocabulary": vocabulary, "idf_weights": idf_weights}


def _tokenizer(layer: Any) -> text.Tokenizer:
    standardize, split, option = layer._standardize, layer._split, "standardize"
    try:
        if callable(standardize):
            steps = _steps(_traced(standardize))
        else:
            steps = text.STANDARDIZATIONS[standardize]
        if not callable(split):
            return text.Tokenizer(steps, text.SPLITS[split])
        option = "split"
        before, splitting = _split(_traced(split))
        return text.Tokenizer(steps + before, splitting)
    except (RefusedError, ModelError) as error:
        function = split if option == "split" else standardize
        name = getattr(function, "__name__", type(function).__name__)
        return text.Tokenizer(refusal=f"in its {option} function {name}, {error}")


def _traced(function: Callable[..., Any]) -> Any:
    """Its result for a batch of texts, in a graph of its own."""
    inlined = getattr(function, "python_function", function)  # of a `tf.function`
    with tf.__internal__.FuncGraph("tokenizer").as_default(), users_code():
        return inlined(tf.compat.v1.placeholder(tf.string, (None,)))


def _steps(result: Any) -> tuple[Expression, ...]:
    """The functions that lead from the input's strings to the result's."""
    if not tf.is_symbolic_tensor(result):
        raise RefusedError("the result is not a dense tensor of text")
    op = result.op
    if op is op.graph.get_operations()[0]:
        return ()
    if op.type == "Identity":
        return _steps(op.inputs[0])
    operands = [_constant_string(tensor) for tensor in op.inputs]
    options = {name: decoded(op.get_attr(name)) for name in op.node_def.attr}
    step = text.rewriting(f"tf.{op.type}", options, operands)
    return *_steps(op.inputs[operands.index(None)]), step


def _split(result: Any) -> tuple[tuple[Expression, ...], Expression]:
    """The steps before a `tf.strings.split` that gives the result, and the function for that."""
    tokens = result.flat_values if isinstance(result, tf.RaggedTensor) else None
    while tokens is not None and tokens.op.type == "Identity":
        tokens = tokens.op.inputs[0]
    if tokens is None or tokens.op.type != "StringSplitV2":
        raise RefusedError("the result is not that of tf.strings.split")
    texts, separator = tokens.op.inputs[0], _constant_string(tokens.op.inputs[1])
    if separator is None or tokens.op.get_attr("maxsplit") > 0:
        raise RefusedError("tf.strings.split has a maxsplit, or a separator that is computed")
    return _steps(texts), text.splitting_at(separator)


def _constant_string(tensor: tf.Tensor) -> str | None:
    is_one = tensor.op.type == "Const" and tensor.dtype == tf.string and tensor.shape.rank == 0
    return decoded(tf.make_ndarray(tensor.op.get_attr("value")).item()) if is_one else None
