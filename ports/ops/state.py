"""State that lasts between calls. A call reads each tensor of it once, and then writes it once."""

import dataclasses
from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import BUFFER, MEMBER, Member, Role, Tensor
from ports.graph.core import Graph, Node, Op, Origin, Shape, State, Unsupported, Value, Weight
from ports.ops.branch import Branch
from ports.ops.elementwise import Elementwise
from ports.ops.registry import Call

Scopes = tuple[Origin, ...]


@dataclass(frozen=True)
class ReadState(Op):
    """Gives what the call before left in the tensor."""

    tensor: Weight

    def to_torch(self, emitter: Emitter) -> None:
        (state,) = (state for state in emitter.plan.graph.states if state.tensor is self.tensor)
        tensors = {"": Tensor(self.tensor.array, (self.tensor,), statistic=True)}
        member = emitter.adopt(Member(BUFFER, tensors=tensors, start=state.start), self.tensor.name)
        emitter.give(emitter.step(MEMBER, member, Role.BARE))

    def to_keras(self, emitter: KerasEmitter) -> None:
        self.to_torch(emitter)


@dataclass(frozen=True)
class WriteState(Op):
    """Leaves its input in the tensor, for the next call. No gradient goes there."""

    tensor: Weight

    def to_torch(self, emitter: Emitter) -> None:
        # Not in place, since the backward pass needs the old values. A copy, since the caller may
        # hold the new ones as an input or an output, and change them.
        kept = emitter.get(emitter.x).method("detach").method("clone")
        emitter.assign(MEMBER, kept, emitter.plan.owners[self.tensor][0], Role.STORE)

    def to_keras(self, emitter: KerasEmitter) -> None:
        assignment = MEMBER.method("assign", emitter.get(emitter.x))
        emitter.assign(tree.Tuple(()), assignment, emitter.plan.owners[self.tensor][0], Role.STORE)


@dataclass
class Update:
    """What a reader saw one call do with a tensor of the model's state."""

    tensor: Weight
    owner: Origin  # the layer or the module that holds it
    old: Value
    new: Value

    @classmethod
    def unchanged(cls, tensor: Weight, owner: Origin) -> "Update":
        shape = tensor.array.shape
        value = Value(shape, tensor.array.dtype.name, examples=(shape, shape))
        return cls(tensor, owner, value, value)

    def assign(self, call: Call, value: Value) -> None:
        """As to a TensorFlow variable: what is then read from it passes no gradient back."""
        if value.constant is None and value.dtype.startswith("float"):
            value = call.add(
                Elementwise("StopGradient"), value, shape=value.shape, dtype=value.dtype
            )
        self.new = value


def add_state(graph: Graph, updates: list[Update]) -> None:
    """For a graph that has been pruned to its outputs and the new values of these."""
    for update in updates:
        _enter(graph, update)


def acting(graph: Graph, updates: list[Update]) -> list[Update]:
    """Those that reach an output, in this call or a later one. A mere record does not."""
    for update in updates:
        while update.new.node and update.new.node.op == Elementwise("StopGradient"):
            update.new = update.new.node.inputs[0]  # the write stops it anyway
    by_old = {update.old: update for update in updates}
    needed, pending = set[Value](), list(graph.outputs)
    while pending:
        if (value := pending.pop()) not in needed:
            needed.add(value)
            pending += value.node.uses if value.node else ()
            pending += [by_old[value].new] if value in by_old else ()
    return [update for update in updates if update.old in needed]


def _enter(graph: Graph, update: Update) -> None:
    """The read and the write go around its uses, and in one module, whose class then holds it."""
    nodes, old, new = graph.nodes, update.old, update.new
    involved = [node for node in nodes if old in node.uses or node is new.node]
    scopes = _shared_scopes(involved, update.owner)
    origin = _origin_within(scopes, update.owner, graph.name)
    start, stop = _span(nodes, involved, len(scopes))

    old.node = Node(ReadState(update.tensor), (), (old,), origin)
    stored = Value(old.shape, old.dtype)
    stored.node = Node(_writing(graph, update), (new,), (stored,), origin)
    graph.nodes = [*nodes[:start], old.node, *nodes[start:stop], stored.node, *nodes[stop:]]
    graph.states.append(State(update.tensor, update.owner.name, stored, update.tensor.array))


def _writing(graph: Graph, update: Update) -> Op:
    name, old, new = update.tensor.name, update.old, update.new
    if new is old:
        return Unsupported(f"it changes {name} in a way that cannot be followed")
    if new.dtype != old.dtype or not all(_fits(s, old.shape) for s in (new.shape, *new.examples)):
        return Unsupported(f"its state {name} does not keep its shape and its type")
    if any(isinstance(node.op, Branch) for node in graph.all_nodes()):
        return Unsupported(f"it keeps {name} between calls, in a model that has a branch")
    return WriteState(update.tensor)


def _fits(shape: Shape, fixed: Shape) -> bool:
    """The last steps of a sequence have an open length to the graph, however few they are."""
    pairs = zip(shape, fixed, strict=False)
    return len(shape) == len(fixed) and all(size in (None, wanted) for size, wanted in pairs)


def _shared_scopes(nodes: list[Node], owner: Origin) -> Scopes:
    """The calls of modules that are around all the nodes, down to that of the owner."""
    shared: list[Origin] = []
    for scope, *others in zip(*(node.origin.scopes for node in nodes), strict=False):
        if not owner.layer or any(other is not scope for other in others):
            break
        shared.append(scope)
        if scope.layer == owner.layer:
            break
    return tuple(shared)


def _origin_within(scopes: Scopes, owner: Origin, model: str) -> Origin:
    """The owner's, so that the port's tensor is named after it where it stands in other code."""
    if owner.layer:
        return dataclasses.replace(owner, scopes=scopes)
    return Origin(owner.name or model, owner.kind, 0, named=False)


def _span(nodes: list[Node], involved: list[Node], depth: int) -> tuple[int, int]:
    """From the first of these to the last, without cutting a call that is deeper than `depth`."""
    if not involved:
        return len(nodes), len(nodes)

    def is_inside_a_call(place: int) -> bool:
        if not 0 < place < len(nodes):
            return False
        before, after = (node.origin.scopes[depth:][:1] for node in nodes[place - 1 : place + 1])
        return bool(before) and before == after

    start, stop = nodes.index(involved[0]), nodes.index(involved[-1]) + 1
    while is_inside_a_call(start):
        start -= 1
    while is_inside_a_call(stop):
        stop += 1
    while stop < len(nodes) and _is_write_beside(nodes[stop], involved[-1].origin.scopes[:depth]):
        stop += 1  # so that the writes keep the order of the tensors
    return start, stop


def _is_write_beside(node: Node, scopes: Scopes) -> bool:
    return isinstance(node.op, WriteState) and node.origin.scopes == scopes
