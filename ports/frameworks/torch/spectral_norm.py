"""Finding PyTorch's two kinds of spectral normalisation in a graph that was read in inference."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.spectral_norm import SpectralNorm as Hook

from ports.codegen.program import joined
from ports.graph.core import Graph, Initializer, Node, Value, Weight
from ports.graph.mapping import Location
from ports.ops.custom import Parameter
from ports.ops.elementwise import Elementwise
from ports.ops.spectral_norm import SpectralNorm
from ports.ops.torch_call import parameter
from ports.report.causes import Cause


@dataclass(frozen=True)
class Normalised:
    op: SpectralNorm
    vectors: list[Weight]  # `u` and `v`


def with_spectral_norms(graph: Graph, model: nn.Module) -> Graph:
    """Each division of a weight by its norm becomes the op that also updates that norm."""
    norms = dict(_spectral_norms(model))
    if not norms:
        return graph
    layers = set()
    regions = [region for node in graph.all_nodes() for region in node.op.regions]
    for nodes in (graph.nodes, *(region.nodes for region in regions)):
        for node in list(nodes):
            weight = parameter(node.inputs[0]) if node.op == Elementwise("RealDiv") else None
            if weight and (norm := norms.get(weight.locations[0].name)):
                _replace(node, norm, nodes)
                layers.add(node.origin.name)
    graph.prune()
    # Should such a layer do anything else in training, its verification says so.
    graph.notes = [
        note
        for note in graph.notes
        if not (note.cause is Cause.TRAINING_BRANCH and note.layer in layers)
    ]
    return graph


def _replace(division: Node, norm: Normalised, nodes: list[Node]) -> None:
    division.op, division.inputs = norm.op, division.inputs[:1]
    for vector in norm.vectors:
        value = Value(vector.array.shape, vector.array.dtype.name)
        value.node = Node(Parameter(vector), (), (value,), division.origin)
        nodes.insert(nodes.index(division), value.node)
        division.inputs += (value,)


def _spectral_norms(model: nn.Module) -> Iterator[tuple[str, Normalised]]:
    """Each with the name of the parameter that it divides."""

    def normalised(settings: Any, stem: str, u_first: bool) -> Normalised:
        op = SpectralNorm(settings.dim, settings.n_power_iterations, settings.eps, u_first)
        return Normalised(op, [_vector(model, stem, name) for name in "uv"])

    for name, module in model.named_modules():
        for hook in module._forward_pre_hooks.values():
            if type(hook) is Hook:
                stem = joined(name, f"{hook.name}_")
                yield f"{stem}orig", normalised(hook, stem, u_first=False)
        # Only the first of a list is given the parameter itself. A vector has no `_u`.
        is_first = name.endswith(".0") and type(module) is parametrizations._SpectralNorm
        if is_first and hasattr(module, "_u"):
            original = f"{name.removesuffix('.0')}.original"
            yield original, normalised(module, f"{name}._", u_first=True)


def _vector(model: nn.Module, stem: str, name: str) -> Weight:
    array = model.get_buffer(stem + name).detach().cpu().numpy().copy()
    about_unit = Initializer("normal", (0.0, array.size**-0.5))
    return Weight(name, array, False, about_unit, (Location(stem + name),))
