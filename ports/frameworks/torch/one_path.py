"""One path through a model that branches: its decisions, and its graph with a marker at each."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from ports.errors import PortsError
from ports.frameworks.joining import Marker
from ports.frameworks.torch.conditions import other_lengths
from ports.frameworks.torch.events import Decision, Event, Ref, Trace
from ports.frameworks.torch.read import Reader
from ports.frameworks.torch.run import Source
from ports.frameworks.torch.trace import Memory
from ports.frameworks.torch.tracing import Tracing
from ports.graph.core import SIZE, Node, Value, Weight
from ports.graph.formulas import BATCH, Formula, Values
from ports.graph.ranges import Ranges
from ports.graph.signature import Condition, Shapes, Signature
from ports.ops import sizes
from ports.ops.state import Update
from ports.ops.torch_call import TorchCall

# Past these, the port holds for the sizes on one side, and raises on others.
MAX_BRANCHES_ON_SIZES, MAX_LENGTH, MAX_VALUES = 4, 2100, 1 << 20
SIZES_TO_TRY = 6


class Path:
    def __init__(self, tracing: Tracing, attempts: Iterable[Iterable[Shapes]]) -> None:
        self.tracing, self.trace = tracing, tracing.first(attempts)
        found: dict[Hashable, Decision] = {}
        for decision in self.trace.decisions:
            condition, earlier = decision.condition, Ranges.of(_conditions(found.values()))
            if not condition or (
                condition in tracing.signature.conditions and not earlier.imply(condition)
            ):
                found.setdefault(decision.key, decision)
        self.decisions = list(found.values())  # those that have another side, each once
        if len(_conditions(self.decisions)) > MAX_BRANCHES_ON_SIZES:
            self.decisions = [each for each in self.decisions if not each.condition]
        self.ranges = Ranges.of(_conditions(self.decisions))

    @classmethod
    def first(cls, source: Source, attempts: Iterable[Iterable[Shapes]]) -> "Path":
        return cls(Tracing(source, memory=Memory(answers={})), attempts)

    def before(self, decision: Decision) -> list[Decision]:
        return self.trace.decisions[: self.trace.decisions.index(decision)]

    def needed(self, conditions: list[Condition]) -> list[Condition]:
        """Without those that follow from its decisions, and so hold wherever it is taken."""
        own = _conditions(self.decisions)
        return [each for each in conditions if each in own or not self.ranges.imply(each)]

    def other_side(self, decision: Decision) -> "Path":
        """The same path up to that decision."""
        earlier, source = self.before(decision), self.tracing.source
        answers = {each.key: each.outcome for each in earlier if not each.condition}
        if not decision.condition:
            memory = Memory(answers={**answers, decision.key: not decision.outcome})
            tracing = Tracing(source, memory=memory, pinned=self.tracing.pinned)
            return Path(tracing, [[self.trace.shapes]])
        conditions = [*_conditions(earlier), decision.condition.negated()]
        pinned = Ranges.of(conditions).pinned
        if BATCH in pinned:
            raise PortsError("It holds at one batch size, and two traces need two.")
        tracing = Tracing(source, memory=Memory(answers=answers), pinned=pinned)
        return Path(tracing, [self._shapes_where(conditions, pinned)])

    def _shapes_where(self, conditions: list[Condition], pinned: Values) -> list[Shapes]:
        """Those nearest to its own. A length of one hides too much, unless there is no other."""
        signature, last = self.tracing.signature, conditions[-1]
        here = signature.lengths(self.trace.shapes)
        choices = [*other_lengths(signature, here)]
        for threshold in last.thresholds(here):
            for length in (threshold, threshold + 1):
                choices.append({**here, **dict.fromkeys(last.formula.axes, length)})
        choices = [{**lengths, **pinned} for lengths in choices if min(lengths.values()) > 1]
        found = [
            signature.shapes(lengths)
            for lengths in choices
            if max(lengths.values()) <= MAX_LENGTH
            and all(condition.holds(lengths) for condition in conditions)
        ]
        modest = [shapes for shapes in found if _values(shapes) <= MAX_VALUES]
        usual = _values(self.trace.shapes)
        return sorted(modest, key=lambda shapes: abs(_values(shapes) - usual))[:SIZES_TO_TRY]


def _conditions(decisions: Iterable[Decision]) -> list[Condition]:
    conditions = (decision.condition for decision in decisions)
    return [condition for condition in conditions if condition and condition.formula.is_known]


def _values(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


@dataclass
class Shared:
    """What the readers of all paths have in common."""

    reopens: bool = False  # an axis that only the decisions so far have fixed is read as open
    has_reopened: bool = False
    weights: dict[Hashable, Weight] = field(default_factory=dict)
    # How each marker's question came out, by decision.
    outcomes: dict[Hashable, dict[Node, bool]] = field(default_factory=lambda: defaultdict(dict))


class PathReader(Reader):
    """It leaves the graph unpruned, so that all paths have the same nodes until they part."""

    def __init__(
        self, shared: Shared, path: Path, source: Source, signature: Signature, *traces: Trace
    ) -> None:
        super().__init__(source, signature, *traces)
        self.shared, self.ranges = shared, path.ranges
        self.made.update(shared.weights)
        self.to_come = {decision.key for decision in path.decisions if decision.condition}
        self.shapes = {ref: value.shape for ref, value in self.values.items()}
        self.waiting: dict[Event | None, list[Decision]] = defaultdict(list)
        keys = {decision.key for decision in path.decisions}
        for decision in self.trace.decisions:
            if decision.key in keys:
                self.waiting[decision.after].append(decision)
        self._mark(None)

    def _read(self, event: Event) -> None:
        self.graph.layer_outputs[event.ordinal] = event.origin, []
        super()._read(event)
        self._mark(event)

    def _mark(self, event: Event | None) -> None:
        for decision in self.waiting.pop(event, ()):
            call = TorchCall("decision", {}, {}, decision.origin, graph=self.graph)
            if len(decision.operands) > 1:
                a, relation, b = decision.operands
                comparison = sizes.Arithmetic(relation, (self._size(call, a), self._size(call, b)))
                condition = call.add(comparison, shape=(), dtype=SIZE)
            else:
                (ref,) = decision.operands
                condition = self._value(call, ref, ref)
            call.add_many(Marker(decision.key), [condition], [])
            self.shared.outcomes[decision.key][self.graph.nodes[-1]] = decision.outcome
            self.to_come.discard(decision.key)

    def _spec(self, ref: Ref) -> Value:
        spec = super()._spec(ref)
        if ref not in self.shapes:
            self.shapes[ref] = tuple(map(self._axis, ref.sizes, spec.shape))
        spec.shape = self.shapes[ref]
        return spec

    def _axis(self, size: Formula, length: int | None) -> int | None:
        """Its length, unless another path may have another."""
        if length is None or not size.is_known:
            return length
        is_required = Condition.that(size, "==", length) in self.trace.guards.required
        if is_required or not self.ranges.changes_just_outside(size, self.second_lengths):
            return length
        if self.to_come:
            return None
        self.shared.has_reopened = True
        return None if self.shared.reopens else length

    def _prune(self, updates: list[Update]) -> None:
        made = self.made.items()
        self.shared.weights |= {key: item for key, item in made if isinstance(item, Weight)}

    def _note_weights(self) -> None:
        """Another path may use what this one does not."""
