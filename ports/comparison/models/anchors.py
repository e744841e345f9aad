"""The layers with weights, by which two graphs are laid side by side. The rest is glue."""

import functools
from dataclasses import dataclass, field

from ports.comparison.models.normal_form import Stacked
from ports.graph.core import SIZE, Graph, Node, Op, Value, Weight
from ports.ops.activation import Activation, PReLU
from ports.ops.conv import Conv, ConvTranspose
from ports.ops.custom import Parameter
from ports.ops.dense import Dense, Einsum, Embedding, MatMul
from ports.ops.elementwise import Elementwise
from ports.ops.indexing import Flip
from ports.ops.norm import BatchNorm, Norm
from ports.ops.recurrent import Recurrent
from ports.ops.shape import Join

# These are aligned first. The others may be missing on one side, and are placed between them.
MAJOR = Conv | ConvTranspose | Dense | Embedding | Recurrent
QUERY_KEY_VALUE = ((0, 0), (1, 0), (1,))  # their roles in two matrix products


def weights_of(op: Op) -> dict[str, Weight | None]:
    """An anchor's weights by role, the main one first. Empty for glue."""
    match op:
        case Conv() | ConvTranspose() | Dense():
            return {"kernel": op.kernel, "bias": op.bias}
        case Embedding():
            return {"table": op.table}
        case Recurrent(directions=[(kernel, recurrent, *bias)]):
            return {"kernel": kernel, "recurrent kernel": recurrent, "bias": next(iter(bias), None)}
        case BatchNorm():
            return {"mean": op.mean, "variance": op.variance, "scale": op.gamma, "shift": op.beta}
        case Norm():
            return {"scale": op.gamma, "shift": op.beta}
        case PReLU():
            return {"slopes": op.slopes}
        case Parameter():
            return {"value": op.weight}
    return {}


@dataclass(eq=False)
class Anchor:
    node: Node
    # The nearest major anchors on each side, and the graph's inputs and outputs by their place.
    before: set["Anchor | int"] = field(default_factory=set)
    after: set["Anchor | int"] = field(default_factory=set)
    role: tuple[int, ...] = ()  # which operand it is on its way to the next major anchor
    follows: tuple[str, ...] = ()  # the first ops on that way

    @property
    def is_major(self) -> bool:
        return isinstance(self.node.op, MAJOR)

    @property
    def family(self) -> str:
        return "linear" if isinstance(self.node.op, Conv | Dense) else type(self.node.op).__name__

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        """The same for layers that can hold each other's weights."""
        op = self.node.op
        if isinstance(op, Conv | Dense):
            *window, inputs, outputs = op.kernel.array.shape
            sides = (1, inputs * outputs) if getattr(op, "depthwise", False) else (inputs, outputs)
            return *(n for n in window if n > 1), *sides
        main = next(filter(None, weights_of(op).values()), None)
        if isinstance(op, MAJOR) and main:
            return main.array.shape
        return (main.array.size,) if main else op.sizes(self.node.inputs[0])  # type: ignore[attr-defined]

    @functools.cached_property
    def fingerprint(self) -> float:
        """Equal for equal weights, however their values are arranged."""
        main = next(filter(None, weights_of(self.node.op).values()), None)
        return float(f"{abs(main.array).sum(dtype=float):.6g}") if main else 0.0


def find(graph: Graph) -> list[Anchor]:
    """The graph's anchors, in data-flow order."""
    anchors = {node: Anchor(node) for node in graph.nodes if weights_of(node.op)}
    sources: dict[Value, set[Anchor | int]] = {v: {place} for place, v in enumerate(graph.inputs)}
    for node in graph.nodes:
        reaching = set().union(*(sources.get(v, ()) for v in node.uses if v.dtype != SIZE))
        if anchor := anchors.get(node):
            anchor.before = reaching
        sources |= dict.fromkeys(node.outputs, {anchor} if anchor and anchor.is_major else reaching)

    sinks: dict[Value, set[Anchor | int]] = {v: {place} for place, v in enumerate(graph.outputs)}
    ways: dict[Value, tuple[tuple[int, ...], tuple[str, ...]]] = {}
    for node in reversed(graph.nodes):
        reached = set().union(*(sinks.get(value, ()) for value in node.outputs))
        role, follows = next((ways[v] for v in node.outputs if v in ways), ((), ()))
        if anchor := anchors.get(node):
            anchor.after, anchor.role, anchor.follows = reached, role, follows
        if anchor and anchor.is_major:
            reached, role, follows = {anchor}, (), ()
        for place, value in enumerate(node.inputs if node.outputs[0].dtype != SIZE else ()):
            sinks[value] = sinks.get(value, set()) | reached
            ways[value] = _role(node.op, place, role), (*_kind(node.op), *follows)[:3]
    return list(anchors.values())


def _role(op: Op, place: int, later: tuple[int, ...]) -> tuple[int, ...]:
    if isinstance(op, Stacked):
        return QUERY_KEY_VALUE[place]
    ordered = isinstance(op, Join | MatMul | Einsum) or op in [
        *map(Elementwise, ("Sub", "RealDiv"))
    ]
    return (place, *later)[:4] if ordered else later


def _kind(op: Op) -> tuple[str, ...]:
    named = isinstance(op, Activation) or op in [*map(Elementwise, ("Mul", "AddV2"))]
    return (op.name,) if named else ("Flip",) * isinstance(op, Flip)  # type: ignore[attr-defined]
