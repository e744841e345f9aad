"""The user's own batches, from an iterable or cut from their data."""

import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ports.comparison.training.batches import Batch
from ports.errors import PortsError, explained
from ports.frameworks.keras.training.setup import BatchKeys
from ports.frameworks.structures import flatten

MAX_BATCHES, ROWS = 20, 32
DATA_KEYS = {"x_train": "y_train", "x": "y", "x_test": "y_test"}  # the inputs and their targets


def from_iterable(given: Iterable[object], keys: BatchKeys, needs_targets: bool) -> list[Batch]:
    """Dicts are read by the keys of Keras's inputs and outputs."""
    with explained("The batches cannot be read"):
        items = [*itertools.islice(given, MAX_BATCHES)]
    if not items:
        raise PortsError("There are no batches to compare on.")
    return [_batch(item, keys, needs_targets) for item in items]


def from_data(data: Any, keys: BatchKeys) -> list[Batch]:
    """The first rows of an .npz file, or of inputs and targets."""
    if isinstance(data, str | os.PathLike):
        with explained(f"{data} is not an .npz file"), np.load(data, allow_pickle=False) as file:
            data = _named(file, keys)
    whole = _batch(data, keys, needs_targets=False)
    starts = range(0, whole.rows, ROWS)[:MAX_BATCHES]
    return [whole.with_rows(range(whole.rows)[start:][:ROWS], about="") for start in starts]


def _named(file: Mapping[str, np.ndarray], keys: BatchKeys) -> tuple[Any, Any, Any]:
    weight = file.get("sample_weight", file.get("sample_weights"))
    for inputs, targets in DATA_KEYS.items():
        if inputs in file:
            return file[inputs], file.get(targets), weight
    if not all(key in file for key in keys.inputs):
        raise PortsError(
            f"The data needs its inputs as x, or as {' and '.join(keys.inputs)}. "
            f"It has {', '.join(file)}."
        )
    has_each = keys.targets and all(key in file for key in keys.targets)
    found = [file[key] for key in keys.targets] if has_each else file.get("y")
    return [file[key] for key in keys.inputs], found, weight


def _batch(item: object, keys: BatchKeys, needs_targets: bool) -> Batch:
    parts = [*item] if isinstance(item, list | tuple) else [item]
    if not 1 + needs_targets <= len(parts) <= 3:
        raise PortsError(
            "Each of the batches must be a pair of inputs and targets, or those and sample weights."
        )
    inputs, targets, weight = [*parts, None, None][:3]
    weights = [x.astype(np.float32) for x in _arrays(weight, keys.targets)]
    if len(weights) > 1:
        raise PortsError("The sample weights must be one array, for all outputs.")
    batch = Batch(_arrays(inputs, keys.inputs), _arrays(targets, keys.targets))
    rows = [len(x) if x.ndim else 0 for x in batch.inputs + batch.targets + weights]
    if len(set(rows)) != 1 or not rows[0]:
        raise PortsError(f"A batch's arrays must have a row for each sample, and have {rows} rows.")
    batch.sample_weight = weights[0] if weights else None
    return batch


def _arrays(structure: object, keys: list[str]) -> list[np.ndarray]:
    if isinstance(structure, dict) and set(structure) == set(keys):
        structure = [structure[key] for key in keys]
    arrays = (np.asarray(item) for item in flatten(structure) if item is not None)
    return [array.astype(np.float32) if array.dtype.kind == "f" else array for array in arrays]
