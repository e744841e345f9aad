"""Checking each metric of a written `training.py` alone, on made-up outputs and targets.

Both sides get the same arrays, so that ties and values right on a threshold can be among them.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ports import tolerances
from ports.checking.written_port import WrittenPort
from ports.conversion.training.sides import Sides
from ports.errors import MismatchError, ModelError
from ports.frameworks.evaluator import Evaluator, Logs, Scored
from ports.graph.fit import Metric, Stateful
from ports.graph.targets import other_unit_axis
from ports.graph.training import LossKind, Setup, Term, UnportableError

ROWS = 37, 11  # of the batches
MAX_VALUES = 50_000  # in one of them, unless two rows have more
WEIGHTS = np.array([0, 0.4, 1, 2.5], np.float32)
OTHER_FORM = "targets that gain or lose a last axis of one"
CANCELLED = 1e-2  # under this share of its largest value, a metric is what rounding left of that


def term_of(setup: Setup, place: int) -> Term | None:
    """What makes up the targets of an output: its loss, or else its metrics."""
    forms = (metric.target for metric in setup.fit.metrics if metric.output == place)
    return setup.terms[place] or next((Term(LossKind.TRACED, target=form) for form in forms), None)


def check_metric(sides: Sides, source: Evaluator, metric: Metric, real: list[np.ndarray]) -> None:
    """`real` are the model's own outputs, for each batch. Raises `UnportableError`."""
    results: list[tuple[str, Logs, Logs]] = []
    for what, batches in _trials(sides, metric, real):
        answer = sides.runner.ask(WrittenPort.measure, metric.name, batches)
        try:
            results.append((what, source.measure(metric.name, batches), answer.result()))
        except MismatchError as error:
            if what != OTHER_FORM:  # where an error tells the user more than Keras's value does
                raise UnportableError(f"with {what}: {error}") from error
        except ModelError as error:
            with suppress(MismatchError):
                answer.result()
            if not results:  # past the usual batches, it means that the source never gets such
                raise UnportableError(f"with {what} it raises {error}") from error
    for name in metric.logged:
        largest = max(_size(expected[name]) for _, expected, _ in results)
        for what, expected, actual in results:
            scale = max(_size(expected[name]), CANCELLED * largest)
            if not _is_close(actual[name], expected[name], tolerances.OUTPUTS * scale):
                raise UnportableError(f"with {what} its value is not Keras's")


def _size(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _is_close(actual: np.ndarray, expected: np.ndarray, limit: float) -> bool:
    return actual.shape == expected.shape and bool(
        (tolerances.gaps(actual, expected) <= limit).all()
    )


def _trials(
    sides: Sides, metric: Metric, real: list[np.ndarray]
) -> Iterator[tuple[str, list[Scored]]]:
    term, random = term_of(sides.setup, metric.output), np.random.default_rng(0)
    assert term
    outputs = [_like(y, rows, random) for y, rows in zip(real, ROWS, strict=False)]
    usual = [Scored(term.targets(y, random), y) for y in outputs]
    yield "made-up outputs", usual
    yield "ties and round outputs", [b._replace(outputs=(4 * b.outputs).round() / 4) for b in usual]
    for what, targets in term.unusual_targets(usual[0].targets, random):
        yield what, [usual[0]._replace(targets=targets), *usual[1:]]
    if metric.minds_unit_axis:
        others = [batch._replace(targets=other_unit_axis(batch.targets)) for batch in usual]
        yield OTHER_FORM, others
    for rank in _weight_ranks(metric, real[0].ndim):
        shapes = (batch.outputs.shape[:rank] for batch in usual)
        weights = (random.choice(WEIGHTS, shape) for shape in shapes)
        yield "sample weights", [b._replace(weights=w) for b, w in zip(usual, weights, strict=True)]


def _weight_ranks(metric: Metric, rank: int) -> set[int]:
    if isinstance(metric.form, Stateful):
        graph = metric.form.weighted_update
        return {graph.inputs[-1].rank} if graph else set()
    return {1, max(rank - 1, 1)} if metric.weighted or metric.masked else set()


def _like(real: np.ndarray, rows: int, random: np.random.Generator) -> np.ndarray:
    """Outputs of the same kind, but spread out, which an untrained model's are not."""
    rows = max(2, min(rows, MAX_VALUES // max(real[0].size, 1)))
    if real.dtype.kind != "f":
        return random.choice(real.ravel(), (rows, *real.shape[1:]))
    scores = 2 * random.standard_normal((rows, *real.shape[1:]), np.float32)
    if not (real.min() >= 0 and real.max() <= 1):
        return np.abs(scores) if real.min() >= 0 else scores
    is_distribution = real.ndim > 1 and real.shape[-1] > 1 and np.allclose(real.sum(-1), 1)
    odds = np.exp(scores)
    return odds / (odds.sum(-1, keepdims=True) if is_distribution else 1 + odds)
