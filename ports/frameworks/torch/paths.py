"""Reading every path through a model, so that its branches keep both sides.

For the other side of a branch on a tensor's value, the model runs again and Python gets the other
answer. For that of a branch on a size, it runs on inputs of such a size. All paths are read, and
not only each branch once, since Python may remember one answer when it gets the next.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ports.errors import PortsError
from ports.frameworks.torch import read
from ports.frameworks.torch.conditions import other_lengths
from ports.frameworks.torch.events import Decision, Event, Ref, Trace
from ports.frameworks.torch.joining import Marker, UnjoinableError, join
from ports.frameworks.torch.run import Source
from ports.frameworks.torch.trace import Memory
from ports.frameworks.torch.tracing import RaisingSideError, Tracing
from ports.graph.core import SIZE, Graph, Node, Unsupported, Value, Weight
from ports.graph.signature import Condition, Shapes, Signature
from ports.ops import sizes
from ports.ops.branch import Branch
from ports.ops.state import Update
from ports.ops.torch_call import TorchCall

MAX_PATHS = 64
# Past these, the port holds for the sizes on one side, and raises on others.
MAX_BRANCHES_ON_SIZES, MAX_LENGTH, MAX_VALUES = 4, 2100, 1 << 20
SIZES_TO_TRY = 6
WITHOUT_A_BRANCH = "Compute both sides, and choose between their results with torch.where."


def read_every_path(source: Source, attempts: Iterable[Iterable[Shapes]]) -> Graph:
    if source.state:  # which a side would have to update
        return read.read(source, attempts)
    tracing = Tracing(source, memory=Memory(answers={}))
    path = Path(tracing, tracing.first(attempts))
    if not path.decisions:
        return read.from_trace(tracing, path.trace, read.Reader)
    explorer = Explorer(source)
    graph = explorer.graph_from(path, 0)
    graph.prune()
    if path.is_on_sizes_alone and not any(isinstance(node.op, Branch) for node in graph.nodes):
        return read.read(source, [[path.trace.shapes]])  # with every axis fixed that can be
    for value, example in zip(
        graph.inputs, zip(*graph.signature.examples[:2], strict=True), strict=True
    ):
        value.examples = example
    graph.note_output_types()
    read.note_weights(graph, source)
    return graph


@dataclass
class Path:
    tracing: Tracing
    trace: Trace

    def __post_init__(self) -> None:
        conditions = self.tracing.signature.conditions
        first: dict[Hashable, Decision] = {}
        for decision in self.trace.decisions:
            if not decision.condition or decision.condition in conditions:
                first.setdefault(decision.key, decision)
        self.decisions = list(first.values())
        if sum(bool(each.condition) for each in self.decisions) > MAX_BRANCHES_ON_SIZES:
            self.decisions = [each for each in self.decisions if not each.condition]

    @property
    def is_on_sizes_alone(self) -> bool:
        return all(decision.condition for decision in self.decisions)

    def before(self, decision: Decision) -> list[Decision]:
        return self.trace.decisions[: self.trace.decisions.index(decision)]

    def other_side(self, decision: Decision) -> "Path":
        """The same path up to that decision."""
        earlier = self.before(decision)
        answers = {each.key: each.outcome for each in earlier if not each.condition}
        series: Iterable[Shapes] = [self.trace.shapes]
        if decision.condition:
            series = self._shapes_where([*_conditions(earlier), decision.condition.negated()])
        else:
            answers[decision.key] = not decision.outcome
        tracing = Tracing(self.tracing.source, memory=Memory(answers=answers))
        return Path(tracing, tracing.first([series]))

    def _shapes_where(self, conditions: list[Condition]) -> list[Shapes]:
        """The smallest first, but for those with a length of one, which hides too much."""
        signature = self.tracing.signature
        here = signature.lengths(self.trace.shapes)
        choices = [*other_lengths(signature, here)]
        for threshold in conditions[-1].thresholds(here):
            for length in (threshold, threshold + 1):
                choices.append({**here, **dict.fromkeys(conditions[-1].formula.axes, length)})
        found = [
            signature.shapes(lengths)
            for lengths in choices
            if min(lengths.values()) > 1 and max(lengths.values()) <= MAX_LENGTH
            if all(condition.holds(lengths) for condition in conditions)
        ]
        modest = [shapes for shapes in found if _values(shapes) <= MAX_VALUES]
        usual = _values(self.trace.shapes)
        return sorted(modest, key=lambda shapes: abs(_values(shapes) - usual))[:SIZES_TO_TRY]


def _conditions(decisions: list[Decision]) -> Iterator[Condition]:
    for decision in decisions:
        if decision.condition and decision.condition.formula.is_known:
            yield decision.condition


def _values(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


@dataclass
class Explorer:
    source: Source
    count: int = 0  # of the paths so far
    weights: dict[Hashable, Weight] = field(default_factory=dict)  # which all paths share
    outcomes: dict[Hashable, dict[Node, bool]] = field(default_factory=lambda: defaultdict(dict))

    def graph_from(self, path: Path, start: int) -> Graph:
        """For all paths that begin with the first `start` of this one's decisions."""
        self.count += 1
        graph = read.from_trace(
            path.tracing, path.trace, lambda *traces: PathReader(self, path, *traces)
        )
        for decision in reversed(path.decisions):
            if path.trace.decisions.index(decision) < start:
                break
            if decision.condition:
                self._add_other_sizes(graph, path, decision, decision.condition)
            else:
                self._add_other_answer(graph, path, decision)
        return graph

    def _other_graph(self, path: Path, decision: Decision) -> Graph:
        return self.graph_from(path.other_side(decision), len(path.before(decision)) + 1)

    def _add_other_answer(self, graph: Graph, path: Path, decision: Decision) -> None:
        where = f"{decision.place}: {decision.origin.name} branches on the values in a tensor"
        if self.count >= MAX_PATHS:
            raise PortsError(
                f"{where}, and there are over {MAX_PATHS} paths through the model, the limit.",
                "Give a loop a fixed count. For a branch, compute both sides, and choose between "
                "their results with torch.where.",
            )
        try:
            other = self._other_graph(path, decision)
            join(graph, other, self.outcomes[decision.key], may_resize=False)
        except RaisingSideError:
            return  # a check of the model's own, which needs no port
        except UnjoinableError as error:
            raise PortsError(
                f"{where}, and {error}.", "Give the same kinds of output on both."
            ) from None
        _join_signatures(graph, other, [*graph.signature.conditions, *other.signature.conditions])

    def _add_other_sizes(
        self, graph: Graph, path: Path, decision: Decision, condition: Condition
    ) -> None:
        """Where the other side cannot be ported, the condition stays, and the port raises there."""
        ours = [each for each in graph.signature.conditions if each != condition]
        if any(
            _implies(each, condition) for each in _conditions(path.before(decision)) if each in ours
        ):
            graph.signature.conditions = ours
            return
        if self.count >= MAX_PATHS:
            return
        try:
            other = self._other_graph(path, decision)
            theirs = [each for each in other.signature.conditions if each != condition.negated()]
            both = Signature(graph.signature.inputs, conditions=[*ours, *theirs])
            examples = *graph.signature.examples, *other.signature.examples
            if not all(map(both.admits, examples)) or _has_unsupported(other):
                return
            join(graph, other, self.outcomes[decision.key], may_resize=True)
        except (PortsError, UnjoinableError):
            return
        _join_signatures(graph, other, both.conditions)


def _implies(earlier: Condition, later: Condition) -> bool:
    """As `n > 512` implies `n > 256`."""
    margin = (later.formula - earlier.formula).constant
    return earlier.relation == later.relation == ">=" and margin is not None and margin >= 0


def _has_unsupported(graph: Graph) -> bool:
    needed = Graph("", outputs=graph.outputs, nodes=graph.nodes)
    needed.prune()
    return any(isinstance(node.op, Unsupported) for node in needed.all_nodes())


def _join_signatures(graph: Graph, other: Graph, conditions: list[Condition]) -> None:
    signature = graph.signature
    signature.conditions = list(dict.fromkeys(conditions))
    signature.thresholds |= other.signature.thresholds
    signature.unread_state += other.signature.unread_state
    signature.examples += (row for row in other.signature.examples if row not in signature.examples)
    graph.notes += other.notes


class PathReader(read.Reader):
    """Reads one path, with a marker at each decision, and leaves it unpruned for `join`."""

    def __init__(self, explorer: Explorer, path: Path, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.explorer = explorer
        self.made.update(explorer.weights)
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
            if decision.condition:
                a, relation, b = decision.operands
                comparison = sizes.Arithmetic(relation, (self._size(call, a), self._size(call, b)))
                condition = call.add(comparison, shape=(), dtype=SIZE)
            else:
                (ref,) = decision.operands
                condition = self._value(call, ref, ref)
            call.add_many(Marker(decision.key), [condition], [])
            self.explorer.outcomes[decision.key][self.graph.nodes[-1]] = decision.outcome

    def _spec(self, ref: Ref) -> Value:
        """An axis that follows an open one stays open, since it may be so on another path."""
        examples = ref.shape, self.twins.get(ref, ref).shape
        second = tuple(size.at(self.second_lengths) for size in ref.sizes if size.is_known)
        if second != examples[1]:
            return super()._spec(ref)
        return Value(tuple(size.constant for size in ref.sizes), ref.dtype, examples=examples)

    def _prune(self, updates: list[Update]) -> None:
        made = self.made.items()
        self.explorer.weights |= {key: item for key, item in made if isinstance(item, Weight)}

    def _note_weights(self) -> None:
        """Another path may use what this one does not."""
