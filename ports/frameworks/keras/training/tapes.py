"""From what a step's tapes record to what PyTorch's autograd, which records everything, needs."""

import dataclasses

from ports.graph.core import Graph, Node, Value, Weight, weights_of
from ports.graph.step import StepGraph
from ports.ops.activation import Activation
from ports.ops.elementwise import Elementwise
from ports.ops.training_step import Backward, CallModel, Mode, Penalty, Tape, Update

DETACH = Elementwise("StopGradient")


def for_autograd(step: StepGraph, model: Graph) -> None:
    _detach_what_no_tape_recorded(step, model)
    _differentiate_before_updates(step)
    _limit_backward_passes(step, model)
    _drop_idle_switches(step)
    kept = {node.outputs[0] for node in step.nodes}
    step.effects = [effect for effect in step.effects if effect in kept]


def _trained_by(node: Node, model: Graph) -> set[Weight]:
    weights = model.weights() if isinstance(node.op, CallModel | Penalty) else weights_of([node])
    return {weight.root for weight in weights if weight.trainable}


def _learning(step: StepGraph, model: Graph) -> set[Value]:
    """The values through which a gradient can reach a weight."""
    found: set[Value] = set()
    for node in step.nodes:
        if node.op != DETACH and (_trained_by(node, model) or found.intersection(node.inputs)):
            found.update(value for value in node.outputs if value.dtype.startswith("float"))
    return found


def _detach_what_no_tape_recorded(step: StepGraph, model: Graph) -> None:
    """To a tape, a value from before its start is a constant."""
    learning, nodes = _learning(step, model), list[Node]()
    earlier: set[Value] = set()
    start: Node | None = None  # of the tape that is recording
    detached: dict[Value, Value] = {}
    for node in step.nodes:
        if isinstance(node.op, Tape):
            start, detached = node if node.op.starts else None, {}
            earlier = {value for each in nodes for value in each.outputs} & learning
        elif start:
            for value in earlier.intersection(node.inputs) - detached.keys():
                constant = detached[value] = Value(value.shape, value.dtype)
                constant.node = Node(DETACH, (value,), (constant,), start.origin)
                nodes.insert(nodes.index(start), constant.node)
            node.inputs = tuple(detached.get(value, value) for value in node.inputs)
        nodes.append(node)
    step.nodes = [node for node in nodes if not isinstance(node.op, Tape)]


def _differentiate_before_updates(step: StepGraph) -> None:
    """A tape keeps the weights' old values, which PyTorch's optimizers overwrite."""
    nodes = step.nodes
    for node in [node for node in nodes if isinstance(node.op, Backward)]:
        loss = node.inputs[0].node
        between = nodes[nodes.index(loss) if loss else 0 : nodes.index(node)]
        if update := next((each for each in between if isinstance(each.op, Update)), None):
            nodes.remove(node)
            nodes.insert(nodes.index(update), node)


def _limit_backward_passes(step: StepGraph, model: Graph) -> None:
    learning, later = _learning(step, model), set[Node]()
    for node in reversed(step.nodes):
        if isinstance(op := node.op, Backward):
            passed = _passed(node.inputs[0], learning)
            names = [name or next(iter(step.updated)) for name in op.optimizers]
            theirs = {weight for name in names for weight in step.updated[name]}
            reached = {weight for each in passed for weight in _trained_by(each, model)}
            node.op = dataclasses.replace(
                op, reaches_others=not reached <= theirs, is_shared=not passed.isdisjoint(later)
            )
            later |= passed


def _passed(loss: Value, learning: set[Value]) -> set[Node]:
    """The nodes that its gradient goes through."""
    found, pending = set[Node](), [loss]
    while pending:
        value = pending.pop()
        if value in learning and value.node and value.node not in found:
            found.add(value.node)
            pending += value.node.inputs
    return found


def _drop_idle_switches(step: StepGraph) -> None:
    """The first becomes the mode that the step starts in."""
    switches = [node for node in step.nodes if isinstance(node.op, Mode)]
    modes = [Mode(True)] if not switches else [node.op for node in switches]
    step.starts_in_training = modes[0] == Mode(True)
    for node, before in zip(switches, [modes[0], *modes], strict=False):
        if node.op == before:
            step.nodes.remove(node)


def lift_heads(step: StepGraph, model: Graph) -> None:
    """Where a loss reads a part's logits, its softmax or sigmoid leaves the part, in every call.

    The part's class then has `logits` beside `forward`, and one instance serves all the calls.
    """
    consumers = step.consumers()
    parts = {
        head.origin.scopes[0].layer
        for head in _heads(step)
        if any(node is not head for node in consumers.get(head.inputs[0], ()))
    }
    for graph in (model, step):
        for head in _heads(graph):
            if head.origin.scopes[0].layer in parts:
                step.heads[head.inputs[0]] = head.op
                head.origin = dataclasses.replace(head.origin, scopes=())


def _heads(graph: Graph) -> list[Node]:
    """Those that give the only result of a part, whether or not that is used."""
    calls = graph.layer_outputs.values()
    lasts = (
        results[0].node
        for origin, results in calls
        if len(results) == 1 and origin.is_scope and len(origin.scopes) == 1
    )
    return [
        node
        for node in dict.fromkeys(lasts)
        if node and isinstance(node.op, Activation) and node.op.name in ("softmax", "sigmoid")
        if node.origin.scopes
    ]
