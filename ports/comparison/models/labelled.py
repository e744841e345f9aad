"""The user's labelled data, and both models' accuracy on it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ports.errors import PortsError, explained
from ports.report.result import Accuracy

DATA_KEYS = (("x_test", "y_test"), ("x", "y"))


@dataclass(frozen=True)
class Labelled:
    x: np.ndarray
    labels: np.ndarray | None

    def accuracy(self, batches: dict[str, list[np.ndarray]]) -> Accuracy | None:
        """From each model's first output, batch by batch. The last batch may go round again."""
        if self.labels is None:
            return None
        classes = {name: _classes(scores)[: len(self.x)] for name, scores in batches.items()}
        accuracies = {name: float(np.mean(c == self.labels)) for name, c in classes.items()}
        first, second = classes.values()
        return Accuracy(len(self.x), accuracies, float(np.mean(first == second)))


def _classes(batches: list[np.ndarray]) -> np.ndarray:
    scores = np.concatenate(batches)
    threshold = 0.5 if scores.min() >= 0 and scores.max() <= 1 else 0
    return scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > threshold


def _unlabelled(x: np.ndarray) -> Labelled:
    if not x.ndim or not len(x):
        raise PortsError("The data has no inputs.")
    return Labelled(x, None)


def read_data(data: Any) -> Labelled:
    with explained("The data is not an .npz file, or a pair of inputs and labels"):
        if isinstance(data, str | os.PathLike):
            with np.load(Path(data), allow_pickle=False) as file:
                keys = next((pair for pair in DATA_KEYS if {*pair} <= {*file}), None)
                if keys is None and (name := next((x for x, _ in DATA_KEYS if x in file), None)):
                    return _unlabelled(file[name])
                if keys is None:
                    raise PortsError(
                        f"{data} needs its inputs as x_test or x. It has {', '.join(file)}."
                    )
                data = [file[key] for key in keys]
        x, y = map(np.asarray, data)
    if len(x) != len(y) or not len(x):
        raise PortsError(f"The data has {len(x):,} inputs and {len(y):,} labels.")
    return Labelled(
        x, y.argmax(1) if y.ndim == 2 and y.shape[1] > 1 else y.reshape(len(y), -1)[:, 0]
    )
