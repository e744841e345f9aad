"""What custom layers bring: weights of their own, and the ports that users register for them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.plan import LayoutConflictError
from ports.codegen.program import MEMBER, PARAMETER, Member, Role, Tensor
from ports.graph.core import Op, Value, Weight
from ports.graph.mapping import Permute
from ports.ops.registry import Call, reads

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
    port: Callable[..., Any]
    arguments: Callable[[Any], dict[str, Any]]


REGISTERED: dict[str, Registration] = {}


def register(
    layer: type | str, *, arguments: Callable[[Any], dict[str, Any]] = lambda layer: {}
) -> Callable[[Port], Port]:
    """Make the decorated `nn.Module` class, or function, the port of a Keras layer class.

    Its source is copied into the generated file. It gets the layer's input tensors, with their axes
    as in Keras, and its parameters are filled from the layer's weights of the same names.
    `arguments` gives its keyword arguments, as plain values, for a layer.
    """

    def decorate(port: Port) -> Port:
        REGISTERED[layer if isinstance(layer, str) else layer.__name__] = Registration(
            port, arguments
        )
        return port

    return decorate


@dataclass(frozen=True)
class Registered(Op):
    port: Callable[..., Any]
    arguments: tuple[tuple[str, Any], ...]
    weights: tuple[Weight, ...]

    def to_torch(self, emitter: Emitter) -> None:
        name, options = self.port.__name__, dict(self.arguments)
        inputs, count = [*map(emitter.get, emitter.inputs)], len(emitter.outputs)
        if isinstance(self.port, type):
            # The class draws its own initial weights.
            tensors = {weight.name: Tensor(weight.array, (weight,)) for weight in self.weights}
            module = Member.module(name, {}, tensors, **options)
            emitter.give_all(emitter.unpack(tree.call(MEMBER, *inputs), count, module))
        else:
            emitter.give_all(emitter.unpack(tree.call(name, *inputs, **options), count))


@reads("registered")
def registered(call: Call, *, port: Callable[..., Any], arguments: dict[str, Any]) -> list[Value]:
    given = call.arguments.items()
    groups = (item for name, item in given if name != "mask" and not name.endswith("_mask"))
    items = (
        item for group in groups for item in (group if isinstance(group, list | tuple) else [group])
    )
    op = Registered(port, tuple(arguments.items()), tuple(call.weights))
    return call.add_many(op, [item for item in items if isinstance(item, Value)], call.results)
