"""How a source model was made: its arguments, its modules' settings, and its initial weights."""

import functools
import inspect
from typing import Any

from ports.errors import PortsError
from ports.framework import Framework
from ports.frameworks.adapter import ADAPTERS, KERAS, TORCH
from ports.frameworks.construction import Construction, Settings, named_parameters
from ports.frameworks.constructor import Constructor
from ports.frameworks.opened import Opened
from ports.frameworks.size_names import is_size, trials_of
from ports.graph.core import Graph, ModuleCall
from ports.sources.arguments import find_arguments


def constructor_of(opened: Opened) -> Constructor | None:
    """None where no call is known to make this model."""
    framework = _construction(opened.model)
    if opened.framework is Framework.TORCH and (own := TORCH.own_constructor(opened.model)):
        return own
    if opened.make_again:
        arguments = _with_defaults(framework, opened.maker, opened.args)
        made = Constructor(arguments, framework, opened.make_again, opened.args, opened.model)
        made.shows_functions = framework.knows_its_functions(opened.model)
        return made
    if framework.is_stock(opened.model):
        return None
    kind = type(opened.model)
    trial = Constructor({}, framework, functools.partial(framework.make_like, opened.model), {})
    found = find_arguments(framework, opened.model, opened.args, trial.sketch)
    if found is None and opened.args:
        raise PortsError(
            f"{kind.__name__} does not make this model from the args that were given.",
            "Give all that its constructor was given, or none if the model was changed since.",
        )
    if found is None:
        return None
    passed, watched = found
    arguments = _with_defaults(framework, kind, passed)
    shown = framework.outline(watched).values()
    known = {*opened.args, *vars(opened.model)}
    defaults = {name: value for name, value in arguments.items() if name not in known}
    assumed = [
        name
        for name, value in defaults.items()
        if isinstance(value, bool) or (isinstance(value, float) and value not in shown)
    ]
    made = Constructor(arguments, framework, trial.maker, passed, watched, assumed)
    if opened.framework is Framework.KERAS and KERAS.names_its_sizes(opened.model):
        numbers = {name: n for name, n in arguments.items() if type(n) is int and n > 0}
        made.trials = trials_of({name: n for name, n in numbers.items() if is_size(name)})
    return made


def settings_of(model: Any) -> dict[str | int, Settings]:
    """The numbers that each module's or custom layer's own constructor was given.

    A module is under its dotted path and a layer under its id. The model itself is under "".
    """
    return _construction(model).settings_of(model)


def add_settings(graph: Graph, model: Any, constructor: Constructor | None = None) -> None:
    """Enter each scope's settings in the model's graph.

    A live PyTorch model keeps only some as attributes: pass its `constructor`, which saw them all.
    """
    framework = _construction(model)
    if constructor and not framework.knows_its_settings(model):
        model = constructor.watched
    settings = framework.settings_of(model)
    graph.model_call.settings = settings.get("", {})
    arguments = constructor.arguments if constructor and constructor.trials else {}
    of_all: Settings = {name: item for name, item in arguments.items() if type(item) is int}
    for scope in dict.fromkeys(scope for node in graph.nodes for scope in node.origin.scopes):
        call = graph.module_calls.setdefault(scope, ModuleCall())
        call.settings.update(of_all | settings.get(framework.key_of(scope), {}))


def add_initializers(graph: Graph, model: Any, constructor: Constructor | None) -> list[str]:
    """Fill in each weight's initialiser, and note what is unknown. Gives what was only assumed.

    The model is the source, or one that the source's constructor made with other arguments.
    """
    adapter = ADAPTERS[Opened(model).framework]
    return adapter.add_initializers(graph, model, constructor, lambda m: constructor_of(Opened(m)))


def _construction(model: Any) -> Construction:
    return ADAPTERS[Opened(model).framework].construction()


def _with_defaults(framework: Construction, maker: Any, given: dict[str, Any]) -> dict[str, object]:
    arguments = {name: item.default for name, item in named_parameters(maker).items()} | given
    return {
        name: value
        for name, value in arguments.items()
        if name not in framework.PLUMBING and value is not inspect.Parameter.empty
    }
