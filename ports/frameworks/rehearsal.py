"""Calls of a model that can be undone, in inference or in training, and what they show."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ports.errors import ModelError, users_code
from ports.frameworks.replay import ACTIVE, Tally
from ports.frameworks.rounding import Rounding
from ports.frameworks.slots import Kind, State

Arrays = list[np.ndarray]
Tensors = dict[str, np.ndarray]  # by the names in their `Location`s
Cotangents = list[np.ndarray | None]  # for each output: the gradient that it is given, if any
Adjustment = Callable[[np.ndarray], np.ndarray]  # of each input and trainable weight


@dataclass(frozen=True)
class Reset:
    """Between two calls: tensors of the state are set, and then the model resets itself."""

    values: Tensors
    # The layers around these tensors are reset by their own methods. With None, the model is.
    own: tuple[str, ...] | None


Turn = Arrays | Reset  # the inputs of a call, or a reset
RESET_METHODS = ("reset_state", "reset_states")


@dataclass
class Pass:
    """A forward pass in training, and the backward pass after it. Weights go by name."""

    outputs: Arrays = field(default_factory=list)
    statistics: dict[str, np.ndarray] = field(default_factory=dict)  # as the pass left them
    gradients: dict[str, np.ndarray] = field(default_factory=dict)
    attached: list[str] = field(default_factory=list)  # those that a later gradient would enter
    input_gradients: dict[int, np.ndarray] = field(default_factory=dict)
    failure: str = ""  # of the forward pass if there are no outputs, and else of the backward pass
    lacks_kernel: bool = False  # it failed only because the framework cannot do that on a CPU


@dataclass(frozen=True)
class Step:
    """Something that a layer did."""

    layer: str
    key: Hashable = None  # of a result, the same in training and in inference
    size: int = 0
    moments: tuple[float, ...] = ()  # of that result, the same in any layout
    overrides_gradient: bool = False

    @classmethod
    def of(cls, layer: str, key: Hashable, array: np.ndarray) -> "Step":
        sizes = np.abs(array[np.isfinite(array)], dtype=np.float64)
        moments = sizes.sum(), np.square(sizes).sum(), sizes.max(initial=0)
        return cls(layer, key, array.size, moments)


class Journal:
    """What a call does beside giving its outputs, by the layer that does it."""

    def __init__(self, state: State, root: str, keeps_results: bool = False) -> None:
        self.state, self.keeps_results = state, keeps_results
        self.open = [root]
        self.steps = [Step(root)]
        self.drawing: dict[str, None] = {}  # the layers that draw random numbers
        self.written: set[int] = set()  # the identities of the tensors that are assigned to
        self._positions = state.positions()

    @property
    def layer(self) -> str:
        return self.open[-1]

    def enter(self, layer: str) -> None:
        self.notice_draws()
        self.open.append(layer)
        self.steps.append(Step(layer))

    def leave(self) -> None:
        self.notice_draws()
        self.open.pop()

    def notice_draws(self) -> None:
        before, self._positions = self._positions, self.state.positions()
        if before != self._positions:
            self.drawing[self.layer] = None


class Rehearsal(ABC):
    """In training, every dropout has the outcome that it keeps all its values."""

    root: str  # the model's name as a layer
    state: State
    tensors: dict[str, Any]  # its weights and statistics, by the names in their `Location`s

    @abstractmethod
    def call(self, arrays: Arrays, training: bool, journal: Journal | None = None) -> Arrays:
        """The outputs. What the call changes stays so, until the state is restored."""

    @abstractmethod
    def _differentiate(self, arrays: Arrays, cotangents: Cotangents, found: Pass) -> None:
        """Fill in `found`, as far as the model goes."""

    @abstractmethod
    def held(self) -> Tensors:
        """A copy of each tensor that does not train, as it is now."""

    @abstractmethod
    def _hold(self, values: Tensors) -> None: ...

    @abstractmethod
    def _own_resets(self, names: tuple[str, ...] | None) -> Iterator[Callable[[], object]]:
        """For each of these tensors, the method of the outermost layer around it that has one."""

    @abstractmethod
    def _rounding(self, rounding: Rounding) -> AbstractContextManager[object]: ...

    def in_turn(
        self, turns: Sequence[Turn], rounding: Rounding | None = None
    ) -> tuple[Arrays, Tensors]:
        """In inference: the outputs of the last call, and what is then held. All is undone."""
        outputs: Arrays = []
        try:
            for turn in turns:
                if isinstance(turn, Reset):
                    self._reset(turn)
                else:
                    with self._rounding(rounding) if rounding else nullcontext():
                        outputs = self.call(turn, training=False)
            return outputs, self.held()
        finally:
            self.state.restore()

    def _reset(self, reset: Reset) -> None:
        self._hold(reset.values)
        for method in dict.fromkeys(self._own_resets(reset.own)):
            with users_code():
                method()

    def adjust_weights(self, adjust: Adjustment) -> None:
        for slot in self.state.saved:
            if slot.kind is Kind.WEIGHT:
                slot.access.write(adjust(slot.access.read()))

    def backward(
        self, arrays: Arrays, cotangents: Cotangents, adjustments: tuple[Adjustment, ...] = ()
    ) -> Pass:
        found = Pass()
        try:
            for adjust in adjustments:
                arrays = [adjust(x) if x.dtype.kind == "f" else x for x in arrays]
                self.adjust_weights(adjust)
            self._differentiate(arrays, cotangents, found)
        except ModelError as error:
            found.failure = str(error)
        finally:
            self.state.restore()
        return found

    def draws(self, arrays: Arrays, training: bool) -> Tally:
        """What one call takes from the replay that is going on."""
        replay = ACTIVE.get()
        assert replay
        replay.made.clear()
        try:
            self.call(arrays, training)
        finally:
            self.state.restore()
        return replay.made.copy()

    def steps(self, arrays: Arrays, training: bool) -> list[Step]:
        """As far as the model goes."""
        journal = Journal(self.state, self.root, keeps_results=True)
        try:
            with suppress(ModelError):
                self.call(arrays, training, journal)
        finally:
            self.state.restore()
        return journal.steps


def seeds(outputs: list[Any], cotangents: Cotangents) -> list[tuple[Any, np.ndarray]]:
    """The outputs that get a gradient, with it. There are none if training gives other shapes."""
    if len(outputs) != len(cotangents):
        return []
    pairs = [(y, given) for y, given in zip(outputs, cotangents, strict=True) if given is not None]
    return pairs if all(tuple(y.shape) == given.shape for y, given in pairs) else []


def reset_method(layer: Any) -> Callable[[], object] | None:
    methods = (getattr(layer, name, None) for name in RESET_METHODS)
    return next(filter(inspect.ismethod, methods), None)
