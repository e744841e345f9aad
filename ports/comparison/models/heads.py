"""Models that end in probabilities on one side, and in logits on the other."""

import numpy as np

from ports.comparison.models.findings import Mismatch
from ports.graph.core import Value
from ports.ops.activation import Activation
from ports.ops.indexing import Index
from ports.ops.shape import Reshape
from ports.report.causes import Cause

GIVES = {"softmax": "probabilities", "sigmoid": "probabilities", "log_softmax": "log-probabilities"}
FIX = "Apply the softmax or sigmoid only where you need probabilities. --logits compares before it."


def _unshaped(value: Value) -> Value:
    """Without a last reshape that only drops an axis of length one, as `squeeze` does."""
    while value.node and isinstance(value.node.op, Reshape | Index):
        (x,) = value.node.inputs
        if [n for n in x.shape if n != 1] != [n for n in value.shape if n != 1]:
            break
        value = x
    return value


def head_of(value: Value) -> str | None:
    op = value.node and value.node.op
    return op.name if isinstance(op, Activation) and op.name in GIVES else None


def convention(ours: str | None, theirs: str | None) -> str:
    keras, torch = (GIVES.get(head or "", "logits") for head in (ours, theirs))
    return (
        f"Keras gives {keras}, and PyTorch {torch}. That is a difference of convention, not a "
        "mistake, as long as each loss gets what it expects."
    )


def logits_cause(ours: Value, theirs: Value) -> tuple[Mismatch, Value, Value] | None:
    """Where only the heads' conventions differ: that, and both outputs without their heads."""
    ours, theirs = _unshaped(ours), _unshaped(theirs)
    heads = head_of(ours), head_of(theirs)
    if heads[0] == heads[1] or (all(heads) and "sigmoid" in heads):
        return None
    cause = Mismatch(Cause.LOGITS, convention(*heads), ours.node, theirs.node, FIX)
    ours, theirs = (
        v.node.inputs[0] if head and v.node else v
        for v, head in zip((ours, theirs), heads, strict=True)
    )
    return cause, ours, theirs


def readings(array: np.ndarray) -> dict[str | None, np.ndarray]:
    """What a head would make of these scores, whose classes are last."""
    found: dict[str | None, np.ndarray] = {None: array}
    if array.dtype.kind == "f":
        found["sigmoid"] = np.exp(-np.logaddexp(0, -array))
        if array.ndim > 1 and array.shape[-1] > 1:
            logs = array - np.logaddexp.reduce(array, -1, keepdims=True)
            found |= {"softmax": np.exp(logs), "log_softmax": logs}
    return found
