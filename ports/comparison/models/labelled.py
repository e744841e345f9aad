"""The user's labelled data, and both models' accuracy on it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ports.errors import PortsError, explained
from ports.report.result import Accuracy

DATA_KEYS = {"x_test": "y_test", "x": "y"}  # of inputs and their labels in an .npz file


@dataclass(frozen=True)
class Labelled:
    x: np.ndarray
    labels: np.ndarray | None

    def accuracy(self, scores: dict[str, list[np.ndarray]]) -> Accuracy | None:
        """`scores` holds each model's first output, batch by batch, under the model's title."""
        if self.labels is None:
            return None
        samples = len(self.x)  # the last batch may have been filled up
        predicted = {title: _classes(batches)[:samples] for title, batches in scores.items()}
        accuracies = {
            title: float(np.mean(classes == self.labels)) for title, classes in predicted.items()
        }
        first, second = predicted.values()
        return Accuracy(samples, accuracies, agreement=float(np.mean(first == second)))


def _classes(batches: list[np.ndarray]) -> np.ndarray:
    scores = np.concatenate(batches)
    if scores.shape[1] > 1:
        return scores.argmax(1)
    are_probabilities = scores.min() >= 0 and scores.max() <= 1
    threshold = 0.5 if are_probabilities else 0
    return scores[:, 0] > threshold


def read_data(data: Any) -> Labelled:
    """From an .npz file, or from a pair of inputs and labels."""
    with explained("The data is not an .npz file, or a pair of inputs and labels"):
        if isinstance(data, str | os.PathLike):
            x, y = _read_file(data)
        else:
            x, y = map(np.asarray, data)
    if y is None:
        if not x.ndim or not len(x):
            raise PortsError("The data has no inputs.")
        return Labelled(x, None)
    if len(x) != len(y) or not len(x):
        raise PortsError(f"The data has {len(x):,} inputs and {len(y):,} labels.")
    is_one_hot = y.ndim == 2 and y.shape[1] > 1
    return Labelled(x, y.argmax(1) if is_one_hot else y.reshape(len(y), -1)[:, 0])


def _read_file(path: str | os.PathLike[str]) -> tuple[np.ndarray, np.ndarray | None]:
    """The inputs, and their labels if it has any."""
    with np.load(Path(path), allow_pickle=False) as file:
        for x_key, y_key in DATA_KEYS.items():
            if x_key in file and y_key in file:
                return file[x_key], file[y_key]
        for x_key in DATA_KEYS:
            if x_key in file:
                return file[x_key], None
        raise PortsError(f"{path} needs its inputs as x_test or x. It has {', '.join(file)}.")
