"""How a PyTorch source's weights start, which its modules do not remember."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ports.errors import ModelError, PortsError
from ports.frameworks.constructor import Constructor, FindConstructor
from ports.frameworks.torch import construction, starts
from ports.frameworks.torch.starts import Start
from ports.graph.core import Graph, Note
from ports.report.causes import Cause

MAX_DRAWN_VALUES = 1 << 22  # a bigger model is not made again with values
UNKNOWN = "How {} is drawn could not be followed, so `build()` starts it otherwise."
FIX = "None is needed for `load()`. To train from scratch, set the initializer in model.py."
DEFAULTS = (
    "initial weights: they are those of a new {}, made with its defaults for {} (pass args if "
    "the model had others)"
)
NOT_MADE_AGAIN = (
    "initial weights: {} could not be made again, so `build()` starts each layer as its own class "
    "does (name the model as file.py:name, or pass its args)"
)


def add_initializers(
    graph: Graph, model: nn.Module, constructor: Constructor | None, find: FindConstructor
) -> list[str]:
    parameters, reading = dict(model.named_parameters()), Reading(find)
    reading.read(model, "", constructor)
    found, unknown = reading.seen, reading.unfollowed
    if parameters.keys() - found.keys():
        found = starts.starts_by_resetting(model) | found
    for name in parameters.keys() - found.keys():
        found[name] = starts.start_by_role(name, parameters[name])
        unknown.add(name)

    used = set()
    for weight in graph.weights():
        names = [location.name for location in weight.locations if location.name in parameters]
        used.update(names)
        weight.initializer = starts.initializer_of(weight, found) or weight.initializer
        if names and weight.initializer is None:
            by_role = {name: starts.start_by_role(name, parameters[name]) for name in names}
            weight.initializer = starts.initializer_of(weight, by_role)
            unknown.update(names)
    _note_unknown(graph, [name for name in parameters if name in unknown and name in used])
    return reading.assumed[:1]


@dataclass
class Reading:
    """What constructing the model, or the parts of it that can be made again, has shown."""

    find_constructor: FindConstructor
    seen: dict[str, Start] = field(default_factory=dict)
    unfollowed: set[str] = field(default_factory=set)  # parameters that were made in another way
    assumed: list[str] = field(default_factory=list)
    _constructors: dict[Any, Constructor | None] = field(default_factory=dict)

    def read(self, module: nn.Module, prefix: str, constructor: Constructor | None) -> None:
        if constructor and (fresh := _fresh(module, constructor)) is not None:
            self._read_fresh(fresh, prefix, constructor)
            return
        has_layers = any(list(child.parameters()) for child in module.children())
        if has_layers and not construction.is_stock(module):  # it may have drawn theirs anew
            self.assumed.append(NOT_MADE_AGAIN.format(type(module).__name__))
        for name, child in module.named_children():
            # Once the layers' starts are assumed, only parameters outside them are worth a trial.
            is_wanted = list(child.parameters(recurse=not self.assumed))
            self.read(child, f"{prefix}{name}.", self._constructor(child) if is_wanted else None)

    def _constructor(self, module: nn.Module) -> Constructor | None:
        likeness = type(module), frozenset(construction.outline(module).items())
        if likeness not in self._constructors:
            self._constructors[likeness] = self.find_constructor(module)
        return self._constructors[likeness]

    def _read_fresh(self, fresh: nn.Module, prefix: str, constructor: Constructor) -> None:
        found = starts.starts_of(fresh)
        self.unfollowed |= {prefix + n for n, _ in fresh.named_parameters() if n not in found}
        by_hand = [name for name, start in found.items() if start.is_by_hand]
        if by_hand and constructor.assumed:
            self.assumed.append(
                DEFAULTS.format(type(fresh).__name__, ", ".join(constructor.assumed))
            )
        resized = constructor.resized if by_hand else []
        variants = [starts.starts_of(model) for model in resized]
        for name in by_hand:
            others = [variant[name] for variant in variants if name in variant]
            found[name] = starts.with_fan(found[name], others)
        self.seen |= {prefix + name: start for name, start in found.items()}


def _fresh(module: nn.Module, constructor: Constructor) -> nn.Module | None:
    """A model whose construction was watched: with values to check, unless that is dear."""
    if construction.knows_its_settings(module):
        return module
    fresh = constructor.watched
    parameters = list(fresh.parameters())
    is_small = sum(parameter.numel() for parameter in parameters) <= MAX_DRAWN_VALUES
    try:
        if not construction.knows_its_settings(fresh):
            return constructor.make() if is_small else constructor.sketch()
        if is_small and any(parameter.is_meta for parameter in parameters):
            constructor.watched = constructor.make()
    except (PortsError, ModelError):
        return None
    return constructor.watched


def _note_unknown(graph: Graph, names: list[str]) -> None:
    """One finding for them all, since a pretrained body has hundreds."""
    if names:
        what = names[0] if len(names) == 1 else f"{names[0]} (and {len(names) - 1:,} more)"
        layer = names[0].rpartition(".")[0] or names[0]
        graph.notes.append(Note(Cause.INITIALIZER, layer, UNKNOWN.format(what), FIX))
