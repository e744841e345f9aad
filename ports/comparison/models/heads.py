"""Models that end in probabilities on one side, and in logits on the other.

A model's head is the softmax, log-softmax or sigmoid that it ends in, if any.
"""

import numpy as np

from ports.comparison.models.layouts import squeezed
from ports.comparison.models.sides import Sides
from ports.graph.core import Value
from ports.ops.activation import Activation
from ports.ops.indexing import Index
from ports.ops.shape import Reshape

# Each head, and what it gives.
HEADS = {"softmax": "probabilities", "sigmoid": "probabilities", "log_softmax": "log-probabilities"}
FIX = "Apply the softmax or sigmoid only where you need probabilities. --logits compares before it."


def head_of(output: Value) -> str | None:
    op = output.node.op if output.node else None
    return op.name if isinstance(op, Activation) and op.name in HEADS else None


def without_head(output: Value) -> Value:
    return output.node.inputs[0] if output.node and head_of(output) else output


def before_squeeze(output: Value) -> Value:
    """The output before any last steps that only add or drop axes of length one."""
    while output.node and isinstance(output.node.op, Reshape | Index):
        (operand,) = output.node.inputs
        if squeezed(operand.shape) != squeezed(output.shape):
            break
        output = operand
    return output


def differ_by_convention(heads: Sides[str | None]) -> bool:
    """A sigmoid against a softmax is a mistake. Any other two heads are a matter of convention."""
    if heads.keras == heads.torch:
        return False
    return None in heads or "sigmoid" not in heads


def describe(heads: Sides[str | None]) -> str:
    keras, torch = (HEADS[head] if head else "logits" for head in heads)
    return (
        f"Keras gives {keras}, and PyTorch {torch}. That is a difference of convention, not a "
        "mistake, as long as each loss gets what it expects."
    )


def apply(head: str, scores: np.ndarray) -> np.ndarray:
    """The classes are on the last axis. Scores that this head cannot be for stay as they are."""
    if scores.dtype.kind != "f":
        return scores
    if head == "sigmoid":
        return np.exp(-np.logaddexp(0, -scores))
    if scores.ndim < 2 or scores.shape[-1] < 2:
        return scores
    logs = scores - np.logaddexp.reduce(scores, -1, keepdims=True)
    return logs if head == "log_softmax" else np.exp(logs)
