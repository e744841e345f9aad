"""Comparing what two live models or ONNX files give, which is what the verdict stands on."""

import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ports import tolerances
from ports.checking.cases import Cases
from ports.comparison import heads
from ports.errors import PortsError, explained, reason
from ports.graph.layout import Order, channels_first, channels_last, source_order
from ports.report.result import Accuracy, Finding, Report

DATA_BATCH = 64
DATA_KEYS = (("x_test", "y_test"), ("x", "y"))

Run = Callable[[list[np.ndarray]], list[np.ndarray]]


@dataclass(frozen=True)
class Feed:
    """How an input of one model becomes the other's."""

    order: Order
    dtype: str
    adds_channel: bool = False

    def __call__(self, array: np.ndarray) -> np.ndarray:
        array = array.transpose(self.order).astype(self.dtype, order="C")
        return array[:, None] if self.adds_channel else array


def runner(source: Any) -> Run:
    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        return source.run(arrays, lambda key, results: None)

    return run


def fed(feeds: list[Feed], arrays: list[np.ndarray]) -> list[np.ndarray]:
    return [feed(array) for feed, array in zip(feeds, arrays, strict=True)]


def _feeds_for(array: np.ndarray, moves_first: bool, last: bool) -> Iterator[Feed]:
    rank = array.ndim
    moves = [(channels_first if last else channels_last)(rank)] if rank > 2 else []
    orders = [*moves, source_order(rank)] if moves_first else [source_order(rank), *moves]
    whole = np.array_equal(array, array.round())  # Keras takes ids as floats too
    dtypes = ["float32", "int64"][:: 1 if array.dtype.kind == "f" else -1] if whole else ["float32"]
    dtypes = [*["bool"] * (array.dtype == bool), *dtypes, *["int32"] * whole]
    yield from (Feed(order, dtype) for dtype in dtypes for order in orders)
    if rank in (2, 3):
        yield Feed(source_order(rank), "float32", adds_channel=True)


def find_feeds(
    run: Run, arrays: list[np.ndarray], images: list[bool], last: bool, name: str
) -> list[Feed]:
    """The first way to hand these inputs over that the other model accepts."""
    failure = ""
    options = map(_feeds_for, arrays, images, itertools.repeat(last))
    for feeds in itertools.islice(itertools.product(*options), 64):
        try:
            run(given := fed(list(feeds), arrays))
            return list(feeds)
        except Exception as error:  # it rejects them, in any way that it likes
            failure = failure or f"{', '.join(str(x.shape) for x in given)}: {reason(error)}"
    raise PortsError(f"{name} does not run on the other model's inputs, of {failure}")


def closest(expected: np.ndarray, actual: np.ndarray) -> tuple[float, str | None, str | None]:
    """The error in the layout that fits best, and the head that each lacks to be like the other."""
    options = [(expected, actual)]
    if actual.ndim > 2 and expected.ndim == actual.ndim:
        options += [(expected, np.moveaxis(actual, 1, -1)), (np.moveaxis(expected, 1, -1), actual)]
    options = [
        (a, b.reshape(a.shape)) if a.squeeze().shape == b.squeeze().shape else (a, b)
        for a, b in options
    ]
    plain = min(tolerances.relative_error(b, a) for a, b in options)
    if plain > tolerances.UNSTEADY_OUTPUTS:
        for a, b in options:
            for head, array in heads.readings(b).items():
                if (error := tolerances.relative_error(array, a)) <= tolerances.UNSTEADY_OUTPUTS:
                    return error, head, None
            for head, array in heads.readings(a).items():
                if (error := tolerances.relative_error(b, array)) <= tolerances.UNSTEADY_OUTPUTS:
                    return error, None, head
    return plain, None, None


def compare_outputs(cases: Cases, other: Run, report: Report, logits: bool) -> None:
    """Adds a finding where the outputs differ, unless the layers have explained that."""
    found: dict[str, Finding] = {}
    for case in cases:
        report.checked_shapes.append([list(array.shape) for array in case.arrays])
        try:
            outputs = other(case.arrays)
        except Exception as error:  # in any way that it likes
            message = (
                f"Only one of the two runs on inputs of {report.checked_shapes[-1]}: "
                f"{reason(error)}"
            )
            found["shape"] = Finding(
                "inference", "shape", None, None, message, "Leave the same axes open."
            )
            continue
        if len(outputs) != len(case.outputs):
            message = f"One model gives {len(case.outputs)} outputs, and the other {len(outputs)}."
            found["shape"] = Finding(
                "inference", "shape", None, None, message, "Return the same tensors."
            )
        rows = [*map(closest, case.outputs, outputs)]
        limits = cases.limits(case, [row[0] for row in rows])
        for place, ((distance, *ends), limit) in enumerate(zip(rows, limits, strict=False)):
            finite = distance if np.isfinite(distance) else None
            report.error = max(report.error or 0, finite) if finite is not None else report.error
            if distance > limit:
                message = f"Output {place} differs{' in shape' * (finite is None)}."
                fix = "Check the steps that were not compared."
                found["unknown"] = Finding(
                    "inference", "unknown", None, None, message, fix, error=finite
                )
            elif distance > tolerances.OUTPUTS:
                report.tolerance = max(report.tolerance or 0, limit)
            if any(ends) and not logits and all(f.cause != "logits" for f in report.findings):
                found["logits"] = Finding(
                    "inference", "logits", None, None, heads.convention(*ends), heads.FIX
                )
    cases.note_limits(report)
    if all(f.scope == "training" or f.cause == "logits" for f in report.findings):
        report.findings += found.values()


def read_data(data: Any) -> tuple[np.ndarray, np.ndarray]:
    with explained("The data is not an .npz file, or a pair of inputs and labels"):
        if isinstance(data, str | os.PathLike):
            with np.load(Path(data), allow_pickle=False) as file:
                keys = next((pair for pair in DATA_KEYS if {*pair} <= {*file}), None)
                if keys is None:
                    raise PortsError(
                        f"{data} needs x_test and y_test, or x and y. It has {', '.join(file)}."
                    )
                data = [file[key] for key in keys]
        x, y = map(np.asarray, data)
    if len(x) != len(y) or not len(x):
        raise PortsError(f"The data has {len(x):,} inputs and {len(y):,} labels.")
    return x, y.argmax(1) if y.ndim == 2 and y.shape[1] > 1 else y.reshape(len(y), -1)[:, 0]


def score(
    runs: tuple[Run, Run], names: tuple[str, str], x: np.ndarray, labels: np.ndarray
) -> Accuracy:
    """Both take the first model's inputs."""
    classes = []
    for run in runs:
        with explained(f"The models cannot run on data of shape {x.shape}"):
            scores = np.concatenate(
                [run([x[i : i + DATA_BATCH]])[0] for i in range(0, len(x), DATA_BATCH)]
            )
        scores = scores.reshape(len(x), -1)
        threshold = 0.5 if scores.min() >= 0 and scores.max() <= 1 else 0
        classes.append(scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > threshold)
    accuracies = {name: float(np.mean(c == labels)) for name, c in zip(names, classes, strict=True)}
    return Accuracy(len(x), accuracies, float(np.mean(classes[0] == classes[1])))
