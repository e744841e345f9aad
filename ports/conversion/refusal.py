"""Telling the user which layers have no port, and how to give them one."""

from ports.conversion.skeletons import skeletons
from ports.errors import PortsError, listed
from ports.framework import Framework
from ports.frameworks.opened import Opened
from ports.frameworks.source import Source
from ports.graph.core import Graph, Node, Origin, Unsupported
from ports.ops.elementwise import Cast
from ports.sources.given import Given

MAX_LAYERS, MAX_REASONS = 100, 3
FILL_IN = "To port such a layer yourself, fill this in, and pass the file as --custom-objects:"
IN_ITS_OWN_CODE = (
    "For a step in the model's own code, give `ports.register` the function that it calls, or "
    "move the step into a layer of its own and convert again."
)
SEE = "docs/register.md says more, and docs/support.md lists what needs no port."


def refuse_unsupported(graph: Graph, opened: Opened, source: Source, given: Given) -> None:
    """Each layer is named once, with its first reasons, since the later ones often follow."""
    origins: dict[str, Origin] = {}
    reasons: dict[str, dict[str, None]] = {}
    for node in graph.all_nodes():
        if reason := _reason(node, source):
            origins.setdefault(node.origin.name, node.origin)
            reasons.setdefault(node.origin.name, {})[reason] = None
    if not origins:
        return
    lines = []
    for name, origin in origins.items():
        about = ", ".join(filter(None, (origin.kind, origin.place)))
        lines.append(f"{name} ({about}): {'; '.join(list(reasons[name])[:MAX_REASONS])}")
    advice = way_out(opened, source, given, list(origins.values()))
    raise PortsError("These layers cannot be ported exactly:", *listed(lines, MAX_LAYERS), *advice)


def _reason(node: Node, source: Source) -> str | None:
    if isinstance(node.op, Unsupported):
        return node.op.reason
    # PyTorch computes in float32 and rounds once, and Keras may round after each step.
    gives_half = any(value.dtype == "float16" for value in node.outputs)
    if source.framework is Framework.TORCH and gives_half and not isinstance(node.op, Cast):
        return "it computes in float16, which rounds too coarsely to be verified"
    return None


def way_out(opened: Opened, source: Source, given: Given, refused: list[Origin]) -> list[str]:
    if opened.way_out:
        return [opened.way_out]
    code = skeletons(source, given, refused)
    lines = [FILL_IN, "", *(f"    {line}".rstrip() for line in code), ""] if code else []
    if not code or not all(origin.layer for origin in refused):
        lines.append(IN_ITS_OWN_CODE)
    return [*lines, SEE]
