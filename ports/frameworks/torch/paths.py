"""Reading every path through a model, so that its branches keep both sides.

For the other side of a branch on a tensor's value, the model runs again and Python gets the other
answer. For that of a branch on a size, it runs on inputs of such a size. All paths are read, and
not only each branch once, since Python may remember one answer when it gets the next.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

from ports.errors import PortsError
from ports.frameworks.joining import UnjoinableError, join
from ports.frameworks.torch import read
from ports.frameworks.torch.events import Decision
from ports.frameworks.torch.one_path import Path, PathReader, Shared
from ports.frameworks.torch.run import Source
from ports.frameworks.torch.tracing import RaisingSideError, Tracing
from ports.frameworks.torch.training_noise import read_with_noise
from ports.graph.core import Graph, Region, Unsupported, walk
from ports.graph.signature import Condition, Shapes, Signature
from ports.ops.branch import Branch

MAX_PATHS = 64
WITHOUT_A_BRANCH = "Compute both sides, and choose between their results with torch.where."


def read_every_path(source: Source, attempts: Iterable[Iterable[Shapes]]) -> Graph:
    if source.state:  # which a side would have to update
        return read.read(source, attempts)
    path = Path.first(source, attempts)
    if not path.decisions:
        return read_with_noise(path.tracing, path.trace)

    # After `x[:, :512]`, an open axis suits a side that leaves `x` alone, and a fixed one a side
    # that pads it. Each way is tried, since what is alike on both sides is written only once.
    again, shared = [[path.trace.shapes]], Shared(reopens=True)
    graphs = [Explorer(shared).whole_graph(path)]
    if shared.has_reopened:
        graphs.append(Explorer(Shared(reopens=False)).whole_graph(Path.first(source, again)))
    graph = min(graphs, key=_drawbacks)
    has_branches = any(isinstance(node.op, Branch) for node in graph.nodes)
    if not has_branches and all(decision.condition for decision in path.decisions):
        tracing = Tracing(source)
        return read_with_noise(tracing, tracing.first(again))

    first, second, *_ = graph.signature.examples
    for value, *examples in zip(graph.inputs, first, second, strict=True):
        value.examples = tuple(examples)
    graph.note_output_types()
    read.note_weights(graph, source)
    return graph


def _drawbacks(graph: Graph) -> tuple[bool, int, int]:
    return _has_unsupported(graph), len(graph.signature.conditions), len(graph.all_nodes())


def _has_unsupported(graph: Graph) -> bool:
    needed = Region(graph.nodes, graph.outputs).needs(graph.outputs)
    nodes = [node for node in graph.nodes if needed.intersection(node.outputs)]
    return any(isinstance(node.op, Unsupported) for node in walk(nodes))


@dataclass
class Explorer:
    shared: Shared = field(default_factory=Shared)
    count: int = 0  # of the paths so far

    def whole_graph(self, path: Path) -> Graph:
        graph = self._graph_from(path, 0)
        graph.prune()
        return graph

    def _graph_from(self, path: Path, start: int) -> Graph:
        """For all paths that begin with the first `start` decisions of this one's trace."""
        self.count += 1
        reader = functools.partial(PathReader, self.shared, path)
        graph = read.from_trace(path.tracing, path.trace, reader)
        graph.signature.conditions = path.needed(graph.signature.conditions)
        for decision in reversed(path.decisions):
            if len(path.before(decision)) < start:
                break
            if decision.condition:
                self._add_other_sizes(graph, path, decision, decision.condition)
            else:
                self._add_other_answer(graph, path, decision)
        return graph

    def _add_other_answer(self, graph: Graph, path: Path, decision: Decision) -> None:
        where = f"{decision.place}: {decision.origin.name} branches on the values in a tensor"
        if self.count >= MAX_PATHS:
            raise PortsError(
                f"{where}, and there are over {MAX_PATHS} paths through the model, the limit.",
                f"Give a loop a fixed count. {WITHOUT_A_BRANCH}",
            )
        try:
            other_path = path.other_side(decision)
        except RaisingSideError:
            return  # a check of the model's own, which needs no port
        except PortsError as error:
            problem = f"{where}, and one side does not run on made-up values. {error.args[0]}"
            raise PortsError(problem, WITHOUT_A_BRANCH) from None
        other = self._graph_from(other_path, len(path.before(decision)) + 1)
        try:
            join(graph, other, self.shared.outcomes[decision.key], may_resize=False)
        except UnjoinableError as error:
            advice = "Have both sides give outputs of the same kind."
            raise PortsError(f"{where}, and {error}.", advice) from None
        _add_facts(graph, other, [*graph.signature.conditions, *other.signature.conditions])

    def _add_other_sizes(
        self, graph: Graph, path: Path, decision: Decision, condition: Condition
    ) -> None:
        """Where the other side cannot be ported, the condition stays, and the port raises there."""
        if self.count >= MAX_PATHS:
            return
        try:
            other = self._graph_from(path.other_side(decision), len(path.before(decision)) + 1)
            conditions = [
                each
                for each in (*graph.signature.conditions, *other.signature.conditions)
                if each not in (condition, condition.negated())
            ]
            both = Signature(graph.signature.inputs, conditions=conditions)
            examples = *graph.signature.examples, *other.signature.examples
            if not all(map(both.admits, examples)) or _has_unsupported(other):
                return
            join(graph, other, self.shared.outcomes[decision.key], may_resize=True)
        except (PortsError, UnjoinableError):
            return
        _add_facts(graph, other, conditions)


def _add_facts(graph: Graph, other: Graph, conditions: list[Condition]) -> None:
    ours, theirs = graph.signature, other.signature
    ours.conditions = list(dict.fromkeys(conditions))
    ours.thresholds |= theirs.thresholds
    ours.of_the_batch |= theirs.of_the_batch
    ours.unread_state += theirs.unread_state
    ours.examples += [shapes for shapes in theirs.examples if shapes not in ours.examples]
    graph.notes += other.notes
    graph.not_compared += other.not_compared
