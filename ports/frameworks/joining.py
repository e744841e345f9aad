"""One graph from the graphs of two paths through a model, which part at one decision.

The nodes that both paths have are paired, and stay as they are. Each stretch between two pairs, a
*gap*, becomes a `Branch`, whose results are the values that later pairs take from it.
"""

import dataclasses
import difflib
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ports.graph.core import SIZE, Graph, Node, Op, Origin, Region, Value
from ports.graph.rewiring import outline, rewire
from ports.ops.branch import Branch
from ports.ops.custom import Parameter

Both = tuple[Value, Value]  # what the first path has in some place, and what the second has


@dataclass(frozen=True)
class Marker(Op):
    """Where Python asked whether its input is true. It gives nothing, so pruning removes it."""

    decision: Hashable


class UnjoinableError(Exception):
    """Why two paths have no graph in common."""


@dataclass
class Gap:
    """What stands before one pair: the nodes of each path, and the results that are chosen here."""

    first: list[Node]
    second: list[Node]
    results: dict[Both, Value] = field(default_factory=dict)


def join(first: Graph, second: Graph, outcomes: dict[Node, bool], may_resize: bool) -> None:
    """Make `first` hold for both paths. Neither graph has been pruned.

    `outcomes` has the decision's markers in `first`. With `may_resize`, an axis of an output may
    have another length on each path.
    """
    _check_outputs(first, second, may_resize)
    ends = (Node(Op(), tuple(graph.outputs), (), Origin("", "", 0)) for graph in (first, second))
    ours, theirs = [*first.nodes, next(ends)], [*second.nodes, next(ends)]
    pairs = _paired(ours, theirs)
    while True:
        alignment = Alignment(ours, theirs, pairs)
        obstacles = alignment.obstacles()
        if not obstacles:
            break
        pairs = [pair for place, pair in enumerate(pairs) if place not in obstacles]
    first_marker = next(
        (n for n, (node, _) in enumerate(alignment.pairs) if node in outcomes), None
    )
    if first_marker is None or any(gap.results for gap in alignment.gaps[: first_marker + 1]):
        raise UnjoinableError("the steps before it are not the same on both sides")
    _join_layer_outputs(first, second, alignment.twins)
    _join_names(first, second, alignment)
    *first.nodes, end = alignment.nodes(first, outcomes)
    first.outputs = list(end.inputs)


def _check_outputs(first: Graph, second: Graph, may_resize: bool) -> None:
    if (len(first.outputs), first.output_keys) != (len(second.outputs), second.output_keys):
        raise UnjoinableError("the model gives other outputs on each side")
    for a, b in zip(first.outputs, second.outputs, strict=True):
        if (a.rank, a.dtype) != (b.rank, b.dtype) or not (may_resize or a.shape == b.shape):
            raise UnjoinableError(
                f"an output is {a.dtype} {a.shape} on one side and {b.dtype} {b.shape} on the other"
            )


def _paired(ours: list[Node], theirs: list[Node]) -> list[tuple[int, int]]:
    """The places of alike nodes, in order. The last pair stands for the outputs."""
    a, b = ([*map(outline, nodes[:-1])] for nodes in (ours, theirs))
    start = sum(1 for _ in itertools.takewhile(bool, map(lambda x, y: x == y, a, b)))
    matcher = difflib.SequenceMatcher(None, a[start:], b[start:], autojunk=False)
    pairs = [(place, place) for place in range(start)]
    for i, j, count in matcher.get_matching_blocks():
        pairs += ((start + i + step, start + j + step) for step in range(count))
    return [*pairs, (len(a), len(b))]


class Alignment:
    """Gap number `n` stands before pair number `n`."""

    def __init__(self, ours: list[Node], theirs: list[Node], places: list[tuple[int, int]]) -> None:
        self.pairs = [(ours[i], theirs[j]) for i, j in places]
        self.gaps = [
            Gap(ours[i + 1 : next_i], theirs[j + 1 : next_j])
            for (i, j), (next_i, next_j) in itertools.pairwise([(-1, -1), *places])
        ]
        self.twins: dict[Value, Value] = {}  # the first path's, by the second's
        self.homes: dict[Value, int] = {}  # the gap that makes each value of only one path
        self.ready: dict[Value, int] = {}  # the first gap that can use each value
        self.chosen: dict[Both, Value] = {}
        for number, (gap, (a, b)) in enumerate(zip(self.gaps, self.pairs, strict=True)):
            made = [value for node in (*gap.first, *gap.second) for value in node.outputs]
            self.homes |= dict.fromkeys(made, number)
            self.ready |= dict.fromkeys(made, number)
            self.ready |= dict.fromkeys((*a.outputs, *b.outputs), number + 1)
            self.twins |= zip(b.outputs, a.outputs, strict=True)

    def obstacles(self) -> set[int]:
        """The pairs that must join the gaps around them. With none, each gap has its results."""
        found = set[int]()
        for number, (a, b) in enumerate(self.pairs):
            is_last = number == len(self.pairs) - 1
            for both in self._differing(a, b):
                if is_last or all(map(_can_be_chosen, both)):
                    found.update(self._choose(both, number))
                else:
                    found.add(number)
        passed_on = {value for both in self.chosen for value in both}
        for number, gap in enumerate(self.gaps):
            for value in (value for node in (*gap.first, *gap.second) for value in node.uses):
                if value not in passed_on:
                    found.update(range(self.homes.get(value, number), number))
        return found

    def _differing(self, a: Node, b: Node) -> Iterator[Both]:
        for ours, theirs in zip(a.uses, b.uses, strict=True):
            if ours is not self.twins.get(theirs, theirs) and not _are_equal_constants(
                ours, theirs
            ):
                yield ours, theirs

    def _choose(self, both: Both, user: int) -> range:
        """Make it a result of the gap that has both values. Gives the pairs that prevent that."""
        homes = [self.homes[value] for value in both if value in self.homes]
        number = max(self.ready.get(value, 0) for value in both) if homes else user
        if both not in self.chosen:
            a, b = both
            shape = tuple(x if x == y else None for x, y in zip(a.shape, b.shape, strict=True))
            result = Value(shape, a.dtype, examples=a.examples)
            self.chosen[both] = self.gaps[number].results[both] = result
        return range(min(homes, default=number), number)

    def nodes(self, graph: Graph, outcomes: dict[Node, bool]) -> list[Node]:
        found, marker = list[Node](), None
        # On its own path, a gap's result is the value that was chosen.
        known = dict(self.twins)
        for gap, (a, b) in zip(self.gaps, self.pairs, strict=True):
            if marker and gap.results:
                origin = marker.origin if found[-1] is marker else _around(found[-1], a, graph)
                found.append(self._branch(gap, known, marker.inputs[0], outcomes[marker], origin))
            for both, result in gap.results.items():
                known |= {value: result for value in both if value in self.homes}
            self._take_results(graph, a, b)
            found.append(a)
            marker = a if a in outcomes else marker
        return found

    def _branch(
        self, gap: Gap, known: dict[Value, Value], condition: Value, outcome: bool, origin: Origin
    ) -> Node:
        sides = []
        for place, nodes in enumerate((gap.first, gap.second)):
            for node in nodes:
                rewire(node, known)
            sides.append(
                Region(nodes, [known.get(both[place], both[place]) for both in gap.results])
            )
        then, otherwise = sides if outcome else reversed(sides)
        node = Node(Branch(then, otherwise), (condition,), tuple(gap.results.values()), origin)
        for result in node.outputs:
            result.node = node
        return node

    def _take_results(self, graph: Graph, a: Node, b: Node) -> None:
        if isinstance(a.op, Marker) or a.outputs:
            changes = {both[0]: self.chosen[both] for both in self._differing(a, b)}
            rewire(a, changes)
            for call in filter(None, map(graph.module_calls.get, a.origin.scopes)):
                call.arguments = {name: changes.get(x, x) for name, x in call.arguments.items()}
        else:  # the outputs, where one value may stand twice on only one of the paths
            uses = zip(a.inputs, b.inputs, strict=True)
            a.inputs = tuple(self.chosen.get(both, both[0]) for both in uses)


def _can_be_chosen(value: Value) -> bool:
    """Writers need to see sizes, constants and weights for what they are."""
    is_weight = value.node is not None and isinstance(value.node.op, Parameter)
    return value.dtype != SIZE and value.constant is None and not is_weight


def _are_equal_constants(a: Value, b: Value) -> bool:
    if a.constant is None or b.constant is None:
        return False
    return np.array_equal(a.constant, b.constant, equal_nan=True)


def _around(before: Node, after: Node, graph: Graph) -> Origin:
    """The code of the innermost module that both nodes are in."""
    pairs = zip(before.origin.scopes, after.origin.scopes, strict=False)
    scopes = tuple(a for a, b in pairs if a is b)
    if not scopes:
        return Origin(graph.name, graph.name, 0, named=False)
    return dataclasses.replace(scopes[-1], scopes=scopes, attribute="_")


def _join_layer_outputs(first: Graph, second: Graph, twins: dict[Value, Value]) -> None:
    """Calls are known by their count, so one that is another call on each path has no values."""
    for key, (origin, values) in second.layer_outputs.items():
        values = [twins.get(value, value) for value in values]
        if first.layer_outputs.setdefault(key, (origin, values))[1] != values:
            first.layer_outputs[key] = origin, []


def _join_names(first: Graph, second: Graph, alignment: Alignment) -> None:
    scopes = {
        theirs: ours
        for a, b in alignment.pairs
        for ours, theirs in zip(a.origin.scopes, b.origin.scopes, strict=False)
    }
    calls = [(first.model_call, second.model_call)]
    calls += (
        (first.module_calls[ours], second.module_calls[theirs])
        for theirs, ours in scopes.items()
        if ours in first.module_calls and theirs in second.module_calls
    )
    for ours, theirs in calls:
        ours.local_names = theirs.local_names | ours.local_names
        for both, result in alignment.chosen.items():
            for value in filter(ours.local_names.__contains__, both):
                ours.local_names.setdefault(result, ours.local_names[value])
