"""Checking the callbacks of a written `training.py` against Keras's, on made-up logs."""

import math

import numpy as np

from ports import tolerances
from ports.checking.written_port import WrittenPort
from ports.conversion.training.sides import Sides
from ports.frameworks.evaluator import Epoch, Evaluator
from ports.graph.fit import Callback
from ports.graph.training import UnportableError

EPOCHS = 200
ONLY_WRITING = ("CSVLogger", "TensorBoard")  # which decide nothing, and must not be run
USUAL_RATE = 1e-3
NO_RATE = 1e-30  # TensorFlow flushes what is not much less to zero


def check_callback(sides: Sides, source: Evaluator, place: int) -> None:
    """Raises `UnportableError`."""
    setup, callback = sides.setup, sides.setup.fit.callbacks[place]
    if callback.stock.name in ONLY_WRITING:
        sides.not_compared.append(f"what {callback.title} writes")
        return
    rate = setup.optimizer.rate if setup.optimizers else USUAL_RATE
    history = _history(callback)
    answer = sides.runner.ask(WrittenPort.rehearse, place, rate, history)
    expected, actual = source.rehearse(place, rate, history), answer.result()
    if not expected:
        raise UnportableError("Keras's own fails in the first epoch")
    if len(actual) != len(expected) or not all(map(_is_same, actual, expected)):
        raise UnportableError("on made-up logs it acts otherwise than Keras's")


def _is_same(actual: Epoch, expected: Epoch) -> bool:
    rates = math.isclose(actual.rate, expected.rate, rel_tol=tolerances.UPDATES, abs_tol=NO_RATE)
    return rates and actual[1:] == expected[1:]


def _history(callback: Callback) -> list[dict[str, float]]:
    """Gains that dwindle, in noise, around the callback's own bounds. The last loss is NaN."""
    options, random = callback.stock.options, np.random.default_rng(0)
    bound = options.get("baseline") or options.get("initial_value_threshold") or 1
    unit = options.get("min_delta") or 0.01
    gains = 30 * np.exp(-np.arange(EPOCHS) / 10) + random.normal(size=EPOCHS).round(1) - 20
    values = bound + unit * gains * (-1 if options.get("mode") == "max" else 1)
    names = ["loss", *(name for name in callback.needs if name not in ("epoch", "batch"))]
    history = [dict.fromkeys(names, value) for value in values.astype(np.float32).tolist()]
    history[-1]["loss"] = math.nan
    return history
