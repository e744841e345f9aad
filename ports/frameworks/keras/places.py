"""Telling of a TensorFlow op in its author's terms."""

import linecache
import sysconfig
from pathlib import Path

import tensorflow as tf

import ports

NOT_THE_AUTHORS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    f"{Path(ports.__file__).parent}/",
)
MAX_CHARACTERS = 80


def at_its_line(op: tf.Operation, reason: str) -> str:
    """The reason for a refusal, after the line of the user's that made the op."""
    has_variant = any(tensor.dtype == tf.variant for tensor in (*op.inputs, *op.outputs))
    if has_variant and op.type in reason:
        reason = "it keeps tensors in a list or a table in a way that has no port"
    for frame in reversed(list(op.traceback or ())):
        if "/ports/frameworks/" in frame.filename and frame.name in ("trace", "op_by_op", "infer"):
            break  # what comes before is our caller
        if not frame.filename.startswith(NOT_THE_AUTHORS):
            line = linecache.getline(frame.filename, frame.lineno).strip()[:MAX_CHARACTERS]
            place = f"{Path(frame.filename).name}:{frame.lineno}"
            return f"at `{line}` ({place}), {reason}" if line else f"at {place}, {reason}"
    return reason
