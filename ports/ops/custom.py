"""What custom layers bring: weights of their own, and the ports that users register for them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.plan import LayoutConflictError
from ports.codegen.program import MEMBER, PARAMETER, Member, Role, Tensor
from ports.errors import explained
from ports.graph.core import Op, Weight
from ports.graph.mapping import Permute

Port = TypeVar("Port", bound=Callable[..., Any])


@dataclass(frozen=True)
class Parameter(Op):
    weight: Weight

    is_pure = True

    def weights_by_role(self) -> dict[str, Weight | None]:
        return {"value": self.weight}

    def to_torch(self, emitter: Emitter) -> None:
        member, attribute = emitter.plan.owners.get(self.weight, (None, ""))
        if member is None:
            sizes = self.weight.array.shape
            shape = {"features": sizes[0]} if len(sizes) == 1 else {"shape": sizes}
            member = Member.module(PARAMETER, shape, {"": Tensor.of(self.weight)})
            member = emitter.adopt(member, self.weight.name)
        # A weight that is tied to a stock layer's is read from that layer's module.
        tensor = member.tensors[attribute]
        steps = tensor.mapping.steps
        if len(tensor.sources) > 1 or (
            steps and (len(steps) > 1 or not isinstance(steps[0], Permute))
        ):
            raise LayoutConflictError(emitter.origin.name)
        variable = emitter.step(MEMBER.attribute(attribute), member, Role.BARE)
        emitter.give(variable, steps[0].axes if steps and isinstance(steps[0], Permute) else None)

    def to_keras(self, emitter: KerasEmitter) -> None:
        """Its first user makes it, in the order of axes that it wants."""


@dataclass(frozen=True)
class Registration:
    source: Any  # a class, a function, or a name
    port: Callable[..., Any]
    arguments: Callable[[Any], dict[str, Any]]

    def settings(self, layer: Any) -> dict[str, Any]:
        with explained(f"The `arguments` of {self.port.__name__} fail on a {type(layer).__name__}"):
            found = dict(self.arguments(layer))
            tree.expression(found)
        return found


REGISTERED: dict[str, Registration] = {}


def register(
    layer: Callable[..., Any] | str,
    *,
    arguments: Callable[[Any], dict[str, Any]] = lambda layer: {},
) -> Callable[[Port], Port]:
    """Make the decorated class or function the port of a layer, a module or a function.

    `layer` is a class, a function, the name of a class, or the name of one layer in a model. The
    port's source is copied into the generated file. That of a layer or a module gets its input
    tensors, with their axes as in the source, and a class also gets its weights. `arguments` gives
    its keyword arguments, as plain values, for a layer. That of a function is called as that was.
    """

    def decorate(port: Port) -> Port:
        name = layer if isinstance(layer, str) else layer.__name__
        REGISTERED[name] = Registration(layer, port, arguments)
        return port

    return decorate


def registration_of(layer: object, name: str) -> Registration | None:
    """For a layer or a module that has this name in its model."""
    if (found := REGISTERED.get(name)) and isinstance(found.source, str):
        return found
    found = REGISTERED.get(type(layer).__name__)
    if not found or isinstance(found.source, str):
        return found
    # A class may have been read anew from its file, and its port may have its name.
    is_class = isinstance(found.source, type)
    return found if is_class and _is_module(found.source) == _is_module(type(layer)) else None


def _is_module(kind: type) -> bool:
    return any(base.__module__ == "torch.nn.modules.module" for base in kind.__mro__)
