"""Watching TensorFlow's ops for the numbers that a model compares with, clips at and cuts at."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_callbacks
from tensorflow.python.util import compat

from ports.errors import our_code
from ports.frameworks.thresholds import MAX_EDGES, Thresholds

EQUALITIES = ("Equal", "NotEqual")
ORDERINGS = ("Less", "LessEqual", "Greater", "GreaterEqual")
CLIPS = ("Maximum", "Minimum", "ClipByValue", "FloorMod")
LOOKUPS = ("GatherV2", "ResourceGather")
SEARCHES = {"IsNan": [math.nan], "IsFinite": [math.nan, math.inf]}


@contextmanager
def watching(found: Thresholds) -> Iterator[None]:
    """It sees the ops that run eagerly in this thread."""
    callback = functools.partial(_on_op, found)
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def _on_op(
    found: Thresholds,
    kind: str,
    inputs: Sequence[tf.Tensor],
    attributes: Any,
    outputs: Sequence[tf.Tensor],
    *_: object,
    **more: object,
) -> None:
    if more.get("graph") is not None:
        return
    kind = compat.as_str(kind)  # bytes, where TensorFlow takes its slow path
    with our_code():
        if kind in EQUALITIES:
            found.add_markers(_numbers(inputs))
        elif kind in ORDERINGS + CLIPS:
            numbers = _numbers(inputs)
            of_integers = all(np.asarray(item).dtype.kind in "iu" for item in inputs)
            found.add_limits(numbers, of_integers)
        elif kind == "Bucketize":
            edges = attributes[attributes.index("boundaries") + 1]
            found.add_limits(edges[:MAX_EDGES], of_integers=False)
        elif kind in ("LowerBound", "UpperBound"):
            found.add_limits(np.ravel(inputs[0])[:MAX_EDGES].tolist(), of_integers=False)
        elif kind in SEARCHES:
            found.add_search(np.asarray(inputs[0]), SEARCHES[kind])
        elif kind.startswith("Resize") or kind == "ScaleAndTranslate":
            found.add_resize(np.shape(inputs[0])[1:3], outputs[0].shape[1:3])
        elif kind == "MatrixBandPart":
            found.add_limits(_numbers(inputs[1:]), of_integers=True)
        elif kind in LOOKUPS and len(np.shape(inputs[0])) == 2:
            found.table_sizes.add(np.shape(inputs[0])[0])
        elif kind == "StridedSlice":
            starts, stops = (np.asarray(bounds).tolist() for bounds in inputs[1:3])
            before, after = tuple(np.shape(inputs[0])), tuple(outputs[0].shape)
            for start, stop in zip(starts, stops, strict=True):
                found.add_slice(start, stop, before, after)


def _numbers(inputs: Sequence[tf.Tensor]) -> list[float]:
    single = (np.asarray(item) for item in inputs if not len(np.shape(item)))
    return [array.item() for array in single if array.dtype.kind in "iuf"]
