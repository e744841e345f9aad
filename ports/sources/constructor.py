"""How a source model is made again, as it is or with other arguments."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ports.errors import ModelError, PortsError, explained, users_code
from ports.frameworks.adapter import ADAPTERS
from ports.frameworks.construction import Construction, Settings, named_parameters
from ports.frameworks.host import unnoticed
from ports.frameworks.opened import Opened
from ports.graph.core import Graph, ModuleCall
from ports.sources.arguments import find_arguments


@dataclass
class Constructor:
    arguments: dict[str, object]  # the source's, in the signature's order, with the defaults
    framework: Construction
    maker: Callable[..., Any]
    passed: dict[str, object]  # what `maker` is called with
    # A model of these arguments whose construction was watched. It may have no values.
    watched: Any = field(default=None, repr=False)

    def make(self, **changes: object) -> Any:
        """A new model. Raises `PortsError` or `ModelError` where the user's code fails."""
        with unnoticed():
            with explained("The model's arguments cannot be copied"):
                arguments = self.framework.copied(self.passed | changes)
            with users_code(), self.framework.watching():
                return self.maker(**arguments)

    def sketch(self, **changes: object) -> Any:
        """The same without the weights' values, where the user's code can do without them."""
        try:
            with self.framework.without_values():
                return self.make(**changes)
        except (PortsError, ModelError):
            return self.make(**changes)


def constructor_of(opened: Opened) -> Constructor | None:
    """None where no call is known to make this model."""
    framework = _construction(opened.model)
    if opened.make_again:
        arguments = _with_defaults(framework, opened.maker, opened.args)
        return Constructor(arguments, framework, opened.make_again, opened.args, opened.model)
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
    return Constructor(arguments, framework, trial.maker, passed, watched)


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
    for scope in dict.fromkeys(scope for node in graph.nodes for scope in node.origin.scopes):
        call = graph.module_calls.setdefault(scope, ModuleCall())
        call.settings = dict(settings.get(framework.key_of(scope), {}))


def _construction(model: Any) -> Construction:
    return ADAPTERS[Opened(model).framework].construction()


def _with_defaults(framework: Construction, maker: Any, given: dict[str, Any]) -> dict[str, object]:
    arguments = {name: item.default for name, item in named_parameters(maker).items()} | given
    return {
        name: value
        for name, value in arguments.items()
        if name not in framework.PLUMBING and value is not inspect.Parameter.empty
    }
