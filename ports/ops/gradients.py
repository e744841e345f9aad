"""A gradient that the source's author wrote: by a backward function, or by a hook."""

from dataclasses import dataclass

from ports.codegen import regions, tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.plan import Placement
from ports.codegen.tree import Variable
from ports.graph.core import Graph, Op, Region, Unsupported, Value, walk
from ports.ops.custom import Parameter
from ports.ops.elementwise import Elementwise
from ports.ops.registry import Call
from ports.ops.sizes import Create


@dataclass(frozen=True)
class WithGradient(Op):
    """Gives its first input. The gradient goes to the other inputs, as the region computes it."""

    backward: Region

    keeps_open_axes = True

    @property
    def title(self) -> str:
        return "custom_gradient"

    def to_torch(self, emitter: Emitter) -> None:
        plan = emitter.plan
        y, order = emitter.as_held(emitter.x)
        inputs, orders = zip(*map(emitter.as_held, emitter.inputs[1:]), strict=True)
        (upstream,) = self.backward.parameters
        saved = {v: emitter.as_held(v) for v in self.backward.outer_values() if v.constant is None}

        # It runs after later lines have reused their names, so it is passed all that it needs.
        parameters = {upstream: Placement(Variable("gradient"), order)}
        parameters |= {
            value: Placement(Variable("saved"), held) for value, (_, held) in saved.items()
        }
        outside = plan.placements, plan.moves
        plan.placements, plan.moves = {}, {}
        for value, placement in parameters.items():
            plan.place(value, placement)
        suite, _ = regions.lowered(emitter, self.backward, orders)
        plan.placements, plan.moves = outside

        variables = tuple(emitter.variable(placement.code) for placement in parameters.values())
        backward = tree.LocalFunction("backward", variables, suite)
        given = (code for code, _ in saved.values())
        code = tree.call("with_gradient", y, tree.one_or_tuple(inputs), backward, *given)
        emitter.give(code, order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        self.to_torch(emitter)  # the helpers have one name in both


def with_gradient(call: Call, y: Value, inputs: list[Value], backward: Region) -> Value | None:
    """`backward` takes the gradient of `y`, and has a result for each input.

    None if it cannot be ported. The port then has the gradient of its forward pass, and the check
    of the gradients reports what that changes.
    """
    if not inputs:
        return stopped(call, y)
    needed = Graph("", nodes=backward.nodes, outputs=backward.results)
    needed.prune()
    if any(isinstance(node.op, Unsupported) for node in walk(needed.nodes)):
        return None
    # JAX lets a backward function use a weight only as an argument.
    weights = [node for node in needed.nodes if isinstance(node.op, Parameter)]
    call.graph.nodes += weights
    backward.nodes = [node for node in needed.nodes if node not in weights]
    return call.add_many(WithGradient(backward), [y, *inputs], [y])[0]


def stopped(call: Call, x: Value) -> Value:
    return call.add_many(Elementwise("StopGradient"), [x], [x])[0]


def takes_gradient(value: Value, known: dict[Value, bool]) -> bool:
    """Whether a gradient could go back from it, to an input or to a weight that trains."""
    if value not in known:
        node = value.node
        if value.constant is not None or not value.dtype.startswith(("float", "complex")):
            known[value] = False
        elif node is None:
            known[value] = True
        elif isinstance(node.op, Create) or node.op == Elementwise("StopGradient"):
            known[value] = False
        else:
            trains = any(getattr(part, "trainable", False) for part in node.op.parts())
            known[value] = trains or any(takes_gradient(used, known) for used in node.uses)
    return known[value]


def leave_unported(graph: Graph, layer: str, what: str) -> None:
    """It is a finding only where a check sees it act, which none may."""
    graph.not_compared.append(
        f"gradients at other values and sizes than those tried: {layer} has {what}, "
        "which is not ported"
    )
