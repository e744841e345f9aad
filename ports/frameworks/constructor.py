"""A call that makes a source model again, as it is or with other arguments."""

import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ports.errors import ModelError, PortsError, explained, users_code
from ports.frameworks.construction import Construction
from ports.frameworks.host import unnoticed

Trials = dict[str, list[int]]  # for arguments that change together: each one's value in each trial


@dataclass
class Constructor:
    arguments: dict[str, object]  # the source's, in the signature's order, with the defaults
    framework: Construction
    maker: Callable[..., Any]
    passed: dict[str, object]  # what `maker` is called with
    # A model of these arguments whose construction was watched. It may have no values.
    watched: Any = field(default=None, repr=False)
    assumed: list[str] = field(default_factory=list)  # defaults that the model does not confirm
    # The source's functions were watched. A variant's always are, but it must be read alike.
    shows_functions: bool = False
    # Where the arguments are a config's, which every module is given: values to try, in groups.
    trials: list[Trials] = field(default_factory=list)

    def make(self, **changes: object) -> Any:
        """A new model. Raises `PortsError` or `ModelError` where the user's code fails."""
        with unnoticed():
            with explained("The model's arguments cannot be copied"):
                arguments = self.framework.copied(self.passed | changes)
            return self.framework.watched(users_code()(lambda: self.maker(**arguments)))

    def sketch(self, **changes: object) -> Any:
        """The same without the weights' values, where the user's code can do without them."""
        try:
            with self.framework.without_values():
                return self.make(**changes)
        except (PortsError, ModelError):
            return self.make(**changes)

    @functools.cached_property
    def resized(self) -> list[Any]:
        """Sketches with each integer argument doubled in turn, to tell what depends on sizes."""
        models: list[Any] = []
        if self.trials:  # whose models show that too
            return models
        for name, value in self.arguments.items():
            if type(value) is int and value > 0:
                with suppress(PortsError, ModelError), self.framework.without_values():
                    models.append(self.make(**{name: 2 * value}))
        return models


FindConstructor = Callable[[Any], Constructor | None]  # of a live model
