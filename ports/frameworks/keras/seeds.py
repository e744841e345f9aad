"""Layers that were given one seed. Their draws go together, and those of a port do not."""

from collections import defaultdict
from typing import Any

from ports.errors import PortsError
from ports.frameworks.keras.trace import Trace
from ports.graph.core import Graph, Note
from ports.ops.sampling import drawing_layers
from ports.report.causes import Cause

DRAW_ONCE = "Draw once for both, as by joining an image and its mask along the channels first."


def note_shared_seeds(graph: Graph, training: Trace) -> None:
    groups: dict[tuple[type, int], dict[str, None]] = defaultdict(dict)
    for call in training.calls:
        draws = call.training or not call.whole
        for seed in _seeds_of(call.layer) if draws else ():
            groups[type(call.layer), seed][call.origin.name] = None
    in_inference = set(drawing_layers(graph))
    for first, *others in (list(names) for names in groups.values() if len(names) > 1):
        problem = f"has the seed of {', '.join(others)}, so they draw the same numbers"
        if len(in_inference & {first, *others}) > 1:
            raise PortsError(f"{first} {problem}. A port cannot follow that.", DRAW_ONCE)
        message = f"It {problem}; in the port each draws its own."
        graph.notes.append(Note(Cause.DROPOUT, first, message, DRAW_ONCE))


def _seeds_of(layer: Any) -> set[int]:
    """Those of its own generators in Keras 3, and the one that it was given in Keras 2."""
    generators = [
        *getattr(layer, "_seed_generators", ()),
        getattr(layer, "_random_generator", None),
    ]
    seeds = (
        getattr(each, name, None) for each in generators for name in ("_initial_seed", "_seed")
    )
    return {seed for seed in seeds if isinstance(seed, int)}
