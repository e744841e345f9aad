"""What the worker's process can be asked to do with a written port."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from ports.checking.coverage import Side, sides_taken
from ports.checking.turns import turns_taken
from ports.framework import Framework
from ports.frameworks.adapter import ADAPTERS, KERAS, TORCH
from ports.frameworks.evaluator import Epoch, Evaluator, Logs, Scored
from ports.frameworks.learner import Learner, Optimizers, Weighing
from ports.frameworks.loaded import Expected, LoadedPort, Rates, Result
from ports.frameworks.rehearsal import Adjustment, Arrays, Cotangents, Pass, Step, Turn
from ports.frameworks.replay import Tally, activated
from ports.graph.groups import Course, Trial
from ports.graph.training import Gradients

Tensors = dict[str, np.ndarray]  # by the port's names for them


class WrittenPort:
    def __init__(self, framework: Framework, folder: Path) -> None:
        self._adapter = ADAPTERS[framework]
        self._functions = self._adapter.port_functions()
        self._port = self._functions.load(folder)

    def load(self) -> None:
        """A question that needs no answer, since the first question has the port loaded."""

    def outputs(self, arrays: Arrays) -> Arrays:
        return self._functions.outputs(self._port, arrays)

    def outputs_in(self, dtype: str, batches: list[Arrays]) -> list[Arrays]:
        """Of a Keras port that is loaded in half precision."""
        port = KERAS.load_port_in(self._port.folder, dtype)
        return [self._functions.outputs(port, arrays) for arrays in batches]

    def outputs_of_new(
        self, arguments: dict[str, int | float], weights: dict[str, np.ndarray], arrays: Arrays
    ) -> Arrays:
        """Of the model that `build(**arguments)` gives."""
        return self._functions.outputs(self._built(arguments, weights), arrays)

    def _built(self, arguments: dict[str, int | float], weights: Tensors) -> LoadedPort:
        with activated(None):  # an initialiser may draw until it likes the numbers
            return self._functions.build(self._port.folder, arguments, weights)

    def run(self, arrays: Arrays, expected: list[Expected]) -> Result:
        return self._functions.run(self._port, arrays, expected)

    def generated(self, inputs: Tensors, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The new tokens of a Keras port's `generate`, and the logits of each step."""
        return KERAS.generated(self._port, inputs, count)

    def sides(
        self, classes: list[str], method: Callable[..., object], arguments: tuple[object, ...]
    ) -> list[Side]:
        """Those that the branches of these classes take during another of these methods."""
        with sides_taken(self._port.folder / "model.py", classes) as found:
            method(self, *arguments)
        return found

    def turns(
        self, classes: list[str], method: Callable[..., object], arrays: Arrays
    ) -> list[Side]:
        """Likewise, whether their loops run."""
        with turns_taken(self._port.folder / "model.py", classes) as found:
            method(self, arrays)
        return list(dict.fromkeys(found))

    # As a `Rehearsal`

    def outputs_in_training(self, arrays: Arrays) -> Arrays:
        rehearsal = self._adapter.port_rehearsal(self._port)
        try:
            return rehearsal.call(arrays, training=True)
        finally:
            rehearsal.state.restore()

    def in_turn(self, state: list[str], turns: list[Turn]) -> Arrays:
        """The outputs of the last call, and then these tensors as it left them."""
        return self._in_turn(self._port, state, turns)

    def new_in_turn(
        self,
        arguments: dict[str, int | float],
        weights: Tensors,
        state: list[str],
        turns: list[Turn],
    ) -> Arrays:
        built = self._built(arguments, weights)
        return self._in_turn(built, state, turns)

    def _in_turn(self, port: LoadedPort, state: list[str], turns: list[Turn]) -> Arrays:
        outputs, held = self._adapter.port_rehearsal(port).in_turn(turns)
        return [*outputs, *(held[name] for name in state)]

    def backward(
        self, arrays: Arrays, cotangents: Cotangents, adjustments: tuple[Adjustment, ...]
    ) -> Pass:
        return self._adapter.port_rehearsal(self._port).backward(arrays, cotangents, adjustments)

    def draws(self, arrays: Arrays, training: bool) -> Tally:
        return self._adapter.port_rehearsal(self._port).draws(arrays, training)

    def steps(self, arrays: Arrays, training: bool) -> list[Step]:
        return self._adapter.port_rehearsal(self._port).steps(arrays, training)

    # As an `Evaluator`, for a PyTorch port with a `training.py`

    @cached_property
    def _evaluator(self) -> Evaluator:
        return TORCH.port_evaluator(self._port)

    def evaluate(self, batches: list[tuple[object, ...]]) -> Logs:
        return self._evaluator.evaluate(batches)

    def measure(self, name: str, batches: list[Scored]) -> Logs:
        return self._evaluator.measure(name, batches)

    def rehearse(self, place: int, rate: float, history: list[dict[str, float]]) -> list[Epoch]:
        return self._evaluator.rehearse(place, rate, history)

    # As a `Learner`, once there is a `training.py`

    def supply_rates(self, rates: Rates) -> None:
        self._port.rates = rates

    def courses(self, trials: dict[int, Trial]) -> dict[int, Course]:
        """Of a Keras port's parameter groups, by their places."""
        return KERAS.courses(self._port, trials)

    @cached_property
    def _learner(self) -> Learner[str]:
        return self._adapter.port_learner(self._port)

    def gradients(self, inputs: Arrays, targets: Arrays) -> Gradients:
        return self._learner.gradients(inputs, targets)

    def weigh(self, sample_weight: np.ndarray | None) -> None:
        assert isinstance(self._learner, Weighing)
        self._learner.weigh(sample_weight)

    def penalty(self) -> Gradients:
        return self._learner.penalty()

    def apply(self, gradients: Tensors) -> Tensors:
        return self._learner.apply(gradients)

    def apply_sparse(self, gradients: Tensors) -> Tensors:
        return self._learner.apply_sparse(gradients)

    def assign(self, weights: Tensors) -> None:
        self._learner.assign(weights)

    # Of a PyTorch port's optimizers

    @property
    def _optimizers(self) -> Optimizers:
        return cast(Any, self._learner).optimizers

    def rates(self, function: str, steps: list[int]) -> list[float]:
        return self._optimizers.rates(function, steps)

    def skip_ahead(self, place: int, updates: int, calls: int) -> None:
        self._optimizers.skip_ahead(place, updates, calls)

    def use_averages(self) -> Tensors:
        """The weights, once the moving averages have taken their place."""
        self._optimizers.use_averages()
        return self._learner.weights()

    def mixed_losses(self, inputs: Arrays, targets: Arrays) -> tuple[float, float]:
        return cast(Any, self._learner).mixed_losses(inputs, targets)
