"""The traces that a module is read from, and the signature that they share."""

import traceback
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ports.errors import ModelError, PortsError
from ports.frameworks.raising import is_deliberate
from ports.frameworks.torch.conditions import Branches, most_telling, other_lengths
from ports.frameworks.torch.copies import on_the_cpu
from ports.frameworks.torch.events import Trace
from ports.frameworks.torch.guards import LIBRARIES, Guards
from ports.frameworks.torch.lengths import NeedsShadow, shadowed
from ports.frameworks.torch.loops.rolling import check_alike, roll
from ports.frameworks.torch.loops.tracer import LoopTracer
from ports.frameworks.torch.loops.turns import TooFewTurns
from ports.frameworks.torch.run import Source
from ports.frameworks.torch.trace import Memory
from ports.frameworks.torch.trace_whole_calls import WholeCallTracer
from ports.graph.core import signature_taking
from ports.graph.formulas import Axis, Unknown, Values
from ports.graph.signature import Condition, Shapes, Signature, turning_points
from ports.graph.text import has_text

MAX_DRAWS = 8
OPEN_SIZE = "the batch size or the size of an open axis"
MAX_DOUBLINGS = 10


class UnfollowedError(PortsError):
    """The model does something with an open size that no condition covers."""


class RaisingSideError(PortsError):
    """The model raises on purpose when it gets the answer that was chosen for a tensor."""


@dataclass
class Tracing:
    source: Source
    follows_values: bool = False
    memory: Memory = field(default_factory=Memory)
    follows_loops: bool = True
    pinned: Values = field(default_factory=dict)  # axes that have one length in every trace

    def __post_init__(self) -> None:
        if has_text(self.source.inputs):
            raise PortsError(
                "A PyTorch model that takes text cannot be traced.",
                "Give the part of it that takes ids.",
            )
        self.signature = signature_taking(self.source.inputs)
        self.memory.state = self.source.state
        self._tracer: type[WholeCallTracer] = WholeCallTracer
        self._chosen = set(self.memory.answers or ())  # and not left to the tensors' values
        self._draws = 0  # how often ones have given way to new noise

    def first(self, attempts: Iterable[Iterable[Shapes]]) -> Trace:
        """A trace at the first sizes that the model takes, which settles the signature.

        A branch may hold at one size only, so later attempts begin elsewhere.
        """
        outcomes = []
        for series in attempts:
            trace = self._first_accepted(series, keeps_names=True)
            outcomes.append((trace, self._signature(trace)))
            if not outcomes[-1][1].unfollowed or trace.guards.numbers:
                break
        trace, self.signature = outcomes[0] if outcomes[-1][1].unfollowed else outcomes[-1]
        if (trace.guards.numbers or trace.guards.required) and self.follows_loops:
            return self._with_loops(trace) or trace
        return trace

    def _with_loops(self, plain: Trace) -> Trace | None:
        """The trace in which loops over open sizes stay loops, if the model has any."""
        self._tracer = LoopTracer
        try:
            trace = self._with_enough_turns(dict(self._lengths(plain)))
            if trace and trace.guards.tracer.loops:
                signature = self._signature(trace)
                roll(trace, signature)
                self.signature = signature
                return trace
        except PortsError:
            if self.signature.unfollowed:  # and else the plain trace holds for some sizes
                raise
        self._tracer = WholeCallTracer
        return None

    def _with_enough_turns(self, lengths: dict[Axis | Unknown, int]) -> Trace | None:
        for _ in range(MAX_DOUBLINGS):
            try:
                return self._trace(self.signature.shapes(lengths), keeps_names=True)
            except TooFewTurns as few:
                lengths |= {axis: 2 * lengths[axis] for axis in few.axes if axis not in self.pinned}
            except ModelError:
                break
        return None

    def second(self, first: Trace) -> Trace:
        """A trace at other sizes, where the first one's conditions hold."""
        signature, lengths = self.signature, self._lengths(first)
        admitted = [*self._admitted(signature, first)]
        choices = most_telling(signature, lengths, first.formulas, admitted)
        if signature.batch:  # the batch size cannot set this trace's apart
            self.memory.seed += 1
        trace = self._first_accepted(map(signature.shapes, choices))
        signature.examples.append(trace.shapes)
        if self._tracer is LoopTracer:
            roll(trace)
            check_alike(first, trace)
        return trace

    def in_training(self, first: Trace) -> tuple[Trace, list[Condition]]:
        """The trace in training mode, and what it assumes of sizes that the port does not check."""
        try:
            trace = self._trace(first.shapes, training=True)
        except (ModelError, PortsError, TooFewTurns):  # it wants targets, say
            return Trace(Guards({})), []  # all of it is then reported
        # Inference may make the same comparison to no effect, as in `n > 1 or not self.training`.
        branches, numbers = (
            [condition for condition in found if condition not in self.signature.conditions]
            for found in (trace.guards.branches, trace.guards.numbers)
        )
        try:
            assumed = [*self._branches(trace, training=True).that_matter(branches), *numbers]
            roll(trace)
        except PortsError:
            return Trace(Guards({})), []
        return trace, assumed

    def again(self, shapes: Shapes, training: bool = False) -> Trace:
        """One more trace, at sizes that the signature admits."""
        return self._trace(shapes, training, keeps_names=True)

    def _lengths(self, trace: Trace) -> Values:
        return self.signature.lengths(trace.shapes)

    def _arrays(self, shapes: Shapes) -> list[np.ndarray]:
        """Ones. Where inputs differ in rows, integers are zeros, since they may be offsets."""
        arrays, random = [], np.random.default_rng(self._draws)
        for shape, value in zip(shapes, self.source.inputs, strict=True):
            may_be_offsets = "int" in value.dtype and not self.signature.is_one_batch
            if self._draws and "float" in value.dtype:
                arrays.append(random.normal(size=shape).astype(value.dtype))
            else:
                arrays.append(np.full(shape, 0 if may_be_offsets else 1, value.dtype))
        return arrays

    def _run(
        self,
        shapes: Shapes,
        training: bool,
        guards: Guards,
        expected: Trace | None = None,
        keeps_names: bool = False,
    ) -> Trace:
        arrays = self._arrays(shapes)
        # In training a model may change its weights.
        model = on_the_cpu(self.source.model) if training else self.source.model
        tracer = self._tracer(model, training, self.memory, guards, self.follows_values)
        self._latest = tracer.trace
        with shadowed(self.memory.shadows), self.source.as_traced():
            return tracer.run(arrays, self.source.call, self.signature, expected, keeps_names)

    def _trace(self, shapes: Shapes, training: bool = False, keeps_names: bool = False) -> Trace:
        changed = set[Hashable]()
        while True:
            try:
                guards = Guards({**self.signature.lengths(shapes)})
                return self._run(shapes, training, guards, keeps_names=keeps_names)
            except NeedsShadow as need:
                self.memory.shadows.append(need.shadow)
            except ModelError as error:
                if not training and self._answers_otherwise(error, changed):
                    continue
                # `x[mask].max()` raises where our values leave the mask empty.
                selects_nothing = any(not n.at(guards.lengths) for n in guards.counts.values())
                if not selects_nothing or self._draws == MAX_DRAWS:
                    raise
                self._draws += 1

    def _answers_otherwise(self, error: ModelError, changed: set[Hashable]) -> bool:
        """Our made-up values may fail a check of the model's. It then gets the other answer."""
        decisions, answers = self._latest.decisions, self.memory.answers
        is_check = error.__cause__ and is_deliberate(error.__cause__, ("numpy", "ports", "torch"))
        if not (answers and is_check and decisions) or decisions[-1].condition:
            return False
        last = decisions[-1]
        if last.key in self._chosen:
            raise RaisingSideError(f"{last.place}: {error}")
        answers[last.key] = not last.outcome
        is_new = last.key not in changed
        changed.add(last.key)
        return is_new

    def _branches(self, trace: Trace, training: bool = False) -> Branches:
        def rerun(guards: Guards) -> None:
            self._run(trace.shapes, training, guards, expected=trace)

        return Branches(trace, rerun)

    def _first_accepted(self, series: Iterable[Shapes], keeps_names: bool = False) -> Trace:
        failure = ""
        for shapes in series:
            try:
                return self._trace(shapes, keeps_names=keeps_names)
            except TooFewTurns:
                continue
            except ModelError as error:
                self._blame_symbols(shapes, error)
                failure = failure or f"{', '.join(map(str, shapes))}: {error}"
        raise PortsError(
            f"PyTorch cannot run the model on inputs of {failure or 'a second size'}",
            "--input-shape has no batch axis, and has the channels first. "
            "Integer inputs need :int64.",
        )

    def _blame_symbols(self, shapes: Shapes, error: ModelError) -> None:
        """Refuse a model that fails on symbols, and not on the numbers that they stand for."""
        if not self.memory.gave_symbols:
            return
        try:
            with self.source.as_traced():
                self.source.outputs(self._arrays(shapes))
        except ModelError:
            return
        frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
        outside = (*LIBRARIES, np.__path__[0])
        own = [frame for frame in frames if not frame.filename.startswith(outside)][-1]
        raise UnfollowedError(
            f"{own.filename}:{own.lineno} needs {OPEN_SIZE} as a plain Python number ({error}). "
            "A port cannot follow that."
        )

    def _signature(self, trace: Trace) -> Signature:
        guards, lengths = trace.guards, self._lengths(trace)
        signature = signature_taking(self.source.inputs)
        signature.examples, signature.traced_at = [trace.shapes], trace.shapes
        signature.only_computes = True
        signature.note_thresholds([*guards.branches, *guards.required], lengths)
        signature.note_thresholds(turning_points(trace.formulas), lengths)
        branches = self._branches(trace).that_matter(guards.branches)
        reasons = (
            (guards.numbers, f"takes {OPEN_SIZE} as a plain Python number"),
            (guards.required, f"has a call whose outcome depends on {OPEN_SIZE}"),
            (branches, f"branches on {OPEN_SIZE}"),
        )
        for conditions, reason in reasons:
            for condition in conditions:
                if condition in signature.conditions:
                    continue
                signature.conditions.append(condition)
                if not (condition.formula.is_known and any(self._admitted(signature, trace))):
                    signature.conditions.pop()
                    signature.only_computes &= conditions is guards.numbers
                    signature.unfollowed = signature.unfollowed or (
                        f"{condition.place} {reason}, so its steps are known for one size only. "
                        "A port cannot follow that."
                    )
        signature.note_thresholds(signature.conditions, lengths)
        return signature

    def _admitted(self, signature: Signature, trace: Trace) -> Iterator[Values]:
        others = other_lengths(signature, self._lengths(trace))
        choices = ({**lengths, **self.pinned} for lengths in others)
        return (choice for choice in choices if signature.admits(signature.shapes(choice)))
