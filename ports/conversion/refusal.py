"""Telling the user which layers have no port, and how to give them one."""

from ports.conversion.skeletons import skeletons
from ports.errors import PortsError, listed
from ports.frameworks.source import Source
from ports.graph.core import Graph, Origin, Unsupported
from ports.sources.given import Given

MAX_LAYERS, MAX_REASONS = 100, 3
FILL_IN = "To port such a layer yourself, fill this in, and pass the file as --custom-objects:"
IN_ITS_OWN_CODE = (
    "For a step in the model's own code, give `ports.register` the function that it calls, or "
    "move the step into a layer of its own and convert again."
)
SEE = "docs/register.md says more, and docs/support.md lists what needs no port."


def refuse_unsupported(graph: Graph, source: Source, given: Given) -> None:
    """Each layer is named once, with its first reasons, since the later ones often follow."""
    origins: dict[str, Origin] = {}
    reasons: dict[str, dict[str, None]] = {}
    for node in graph.all_nodes():
        if isinstance(node.op, Unsupported):
            origins.setdefault(node.origin.name, node.origin)
            reasons.setdefault(node.origin.name, {})[node.op.reason] = None
    if not origins:
        return
    lines = []
    for name, origin in origins.items():
        about = ", ".join(filter(None, (origin.kind, origin.place)))
        lines.append(f"{name} ({about}): {'; '.join(list(reasons[name])[:MAX_REASONS])}")
    advice = way_out(source, given, list(origins.values()))
    raise PortsError("These layers cannot be ported exactly:", *listed(lines, MAX_LAYERS), *advice)


def way_out(source: Source, given: Given, refused: list[Origin]) -> list[str]:
    code = skeletons(source, given, refused)
    lines = [FILL_IN, "", *(f"    {line}".rstrip() for line in code), ""] if code else []
    if not code or not all(origin.layer for origin in refused):
        lines.append(IN_ITS_OWN_CODE)
    return [*lines, SEE]
