"""Finding PyTorch's two kinds of spectral normalisation in a graph that was read in inference."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.spectral_norm import SpectralNorm as Hook

from ports.codegen.program import joined
from ports.graph.core import Graph, Weight
from ports.graph.mapping import Location
from ports.ops.elementwise import Elementwise
from ports.ops.spectral_norm import SpectralNorm
from ports.ops.torch_call import parameter
from ports.report.causes import Cause


def with_spectral_norms(graph: Graph, model: nn.Module) -> Graph:
    """Each division of a weight by its norm becomes the op that also updates that norm."""
    norms, layers = dict(_spectral_norms(model)), set()
    for node in graph.all_nodes():
        weight = parameter(node.inputs[0]) if node.op == Elementwise("RealDiv") else None
        if weight and (op := norms.get(weight.locations[0].name)):
            node.op, node.inputs = op, node.inputs[:1]
            layers.add(node.origin.name)
    if layers:
        graph.prune()
    # Should such a layer do anything else in training, its verification says so.
    graph.notes = [
        note
        for note in graph.notes
        if not (note.cause is Cause.TRAINING_BRANCH and note.layer in layers)
    ]
    return graph


def _spectral_norms(model: nn.Module) -> Iterator[tuple[str, SpectralNorm]]:
    """Each with the name of the parameter that it divides."""

    def op(settings: Any, u: str, v: str, u_first: bool) -> SpectralNorm:
        vectors = (_vector(model, u), _vector(model, v))
        return SpectralNorm(
            *vectors, settings.dim, settings.n_power_iterations, settings.eps, u_first
        )

    for name, module in model.named_modules():
        for hook in module._forward_pre_hooks.values():
            if type(hook) is Hook:
                stem = joined(name, hook.name)
                yield f"{stem}_orig", op(hook, f"{stem}_u", f"{stem}_v", u_first=False)
        # Only the first of a list is given the parameter itself. A vector has no `_u`.
        is_first = name.endswith(".0") and type(module) is parametrizations._SpectralNorm
        if is_first and hasattr(module, "_u"):
            original = f"{name.removesuffix('.0')}.original"
            yield original, op(module, f"{name}._u", f"{name}._v", u_first=True)


def _vector(model: nn.Module, name: str) -> Weight:
    array = model.get_buffer(name).detach().cpu().numpy().copy()
    return Weight(name[-1], array, False, None, (Location(name),))
