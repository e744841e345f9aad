"""Watching TensorFlow's ops for the numbers that a model compares with, clips at and cuts at."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from tensorflow.python.framework import op_callbacks

from ports.errors import our_code
from ports.frameworks.thresholds import Thresholds

EQUALITIES = ("Equal", "NotEqual")
ORDERINGS = ("Less", "LessEqual", "Greater", "GreaterEqual")
CLIPS = ("Maximum", "Minimum", "ClipByValue", "FloorMod")
LOOKUPS = ("GatherV2", "ResourceGather")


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
    found: Thresholds, kind: str, inputs: Any, attributes: Any, outputs: Any, *_: Any, **more: Any
) -> None:
    if more.get("graph") is not None:
        return
    with our_code():
        if kind in EQUALITIES:
            found.add_markers(_numbers(inputs))
        elif kind in ORDERINGS + CLIPS:
            numbers = _numbers(inputs)
            of_integers = all(np.asarray(item).dtype.kind in "iu" for item in inputs)
            found.add_limits(numbers, of_integers)
        elif kind == "MatrixBandPart":
            found.add_limits(_numbers(inputs[1:]), of_integers=True)
        elif kind in LOOKUPS and len(np.shape(inputs[0])) == 2:
            found.table_sizes.add(np.shape(inputs[0])[0])
        elif kind == "StridedSlice":
            starts, stops = (np.asarray(bounds).tolist() for bounds in inputs[1:3])
            before, after = tuple(np.shape(inputs[0])), tuple(outputs[0].shape)
            for start, stop in zip(starts, stops, strict=True):
                found.add_slice(start, stop, before, after)


def _numbers(inputs: Any) -> list[float]:
    single = (np.asarray(item) for item in inputs if not len(np.shape(item)))
    return [array.item() for array in single if array.dtype.kind in "iuf"]
