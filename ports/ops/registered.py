"""A call of the port that the user has registered for a layer, a module or a function."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.names import Namespace, identifier
from ports.codegen.program import MEMBER, Member, Role, Tensor
from ports.codegen.tree import Expression, Name, Variable, one_or_tuple
from ports.graph.core import Graph, Op, Value, Weight
from ports.ops.registry import Call, RefusedError, reads, reads_torch
from ports.ops.torch_call import TorchCall, parameter

INPUT = Name("input")  # in the arguments of a call, each stands for the node's next input


@dataclass(frozen=True)
class Registered(Op):
    port: Callable[..., Any]
    passed: tree.Call  # with the arguments of the port's call
    arguments: tuple[tuple[str, Any], ...] = ()  # for its constructor, or for a function's call
    weights: tuple[tuple[str, Weight], ...] = ()
    input_names: tuple[str, ...] = ()  # as the source has them
    # A PyTorch source's own call on the inputs, for the comparer.
    original: Callable[[list[Any]], Any] | None = field(default=None, compare=False)

    @property
    def title(self) -> str:
        return f"{self.port.__name__}_layer"

    def _call(self, emitter: Emitter, function: Expression, **more: object) -> tree.Call:
        inputs = map(emitter.get, emitter.inputs)
        passed = tree.rewritten(self.passed, lambda node: next(inputs) if node is INPUT else None)
        return tree.Call(function, passed.arguments + tree.call("", **more).arguments)

    def to_torch(self, emitter: Emitter) -> None:
        name, settings = self.port.__name__, dict(self.arguments)
        if isinstance(self.port, type):
            # The class draws its own initial weights.
            tensors = {key: Tensor(weight.array, (weight,)) for key, weight in self.weights}
            module = Member.module(name, {}, tensors, **settings)
            code = self._call(emitter, MEMBER)
            emitter.give_all(emitter.unpack(code, len(emitter.outputs), module))
            return
        # Keras calls a helper inside a layer, where its tensors are real ones.
        role = Role.HELPER if emitter.plan.is_functional else Role.LAYER
        results = [Variable() for _ in emitter.outputs]
        code = self._call(emitter, Name(name), **settings)
        emitter.assign(one_or_tuple(results), code, None, role)
        emitter.give_all(results)

    def to_keras(self, emitter: KerasEmitter) -> None:
        self.to_torch(emitter)


def ports_in(graph: Graph) -> list[Callable[..., Any]]:
    ops = (node.op for node in graph.all_nodes())
    return list(dict.fromkeys(op.port for op in ops if isinstance(op, Registered)))


@dataclass
class WholeCall:
    """What the PyTorch tracer records of a registered call, beside its arguments."""

    port: Callable[..., Any]
    original: Callable[..., Any] = field(repr=False)
    settings: dict[str, Any] | None = None  # None for a function


def _with_each(item: Any, replacement: Callable[[Value], object]) -> Any:
    if isinstance(item, dict):
        return {key: _with_each(part, replacement) for key, part in item.items()}
    if isinstance(item, list | tuple):
        parts = [_with_each(part, replacement) for part in item]
        return parts if isinstance(item, list) else tuple(parts)
    return replacement(item) if isinstance(item, Value) else item


def _named_inputs(arguments: dict[str, Any]) -> Iterator[tuple[str, Value]]:
    names = Namespace({"self"})
    for name, item in arguments.items():
        values = list[Value]()
        _with_each(item, values.append)
        for value in values:
            yield names.claim(identifier(name, "x")), value


def _of_function(port: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Registered:
    if isinstance(port, type):
        raise RefusedError(
            f"the port of a function must be one too, and {port.__name__} is a class"
        )
    args, kwargs = _with_each((args, kwargs), lambda value: INPUT)
    try:
        return Registered(port, tree.call("", *args, **kwargs))
    except TypeError as error:
        raise RefusedError(f"its call cannot be handed to {port.__name__}. {error}") from None


def _attribute(name: str) -> str:
    return name if name.isidentifier() else identifier(name, "weight")


def _of_layer(
    port: Callable[..., Any],
    settings: dict[str, Any],
    input_names: list[str],
    weights: list[tuple[str, Weight]],
) -> Registered:
    if not isinstance(port, type) and any(weight.trainable for _, weight in weights):
        raise RefusedError(f"it has weights, so its port {port.__name__} must be a class")
    names = Namespace()
    named = tuple((names.claim(_attribute(name)), weight) for name, weight in weights)
    passed = tree.call("", *[INPUT] * len(input_names))
    return Registered(port, passed, tuple(settings.items()), named, tuple(input_names))


@reads("registered")
def registered(
    call: Call, *, port: Callable[..., Any], arguments: dict[str, Any] | None = None
) -> list[Value]:
    given = call.arguments.items()
    inputs = dict(_named_inputs({k: v for k, v in given if not f"_{k}".endswith("_mask")}))
    if arguments is None:
        op = _of_function(port, call.arguments["args"], call.arguments["kwargs"])
    else:
        op = _of_layer(port, arguments, [*inputs], [(w.name, w) for w in call.weights])
    return call.add_many(op, [*inputs.values()], call.results)


@reads_torch("registered")
def torch_registered(
    call: TorchCall, whole: WholeCall, args: Any, kwargs: dict[str, Any], tensors: dict[str, Value]
) -> list[Value]:
    values = list[Value]()
    _with_each((args, kwargs), values.append)
    if whole.settings is None:
        op = _of_function(whole.port, args, kwargs)
    else:
        names = inspect.signature(whole.original).bind_partial(*args).arguments
        weights = [(name, _weight(call, x)) for name, x in tensors.items()]
        inputs = dict(_named_inputs({**names, **kwargs}))
        op = _of_layer(whole.port, whole.settings, [*inputs], weights)

    def original(inputs: list[Any]) -> Any:
        remaining = iter(inputs)
        positional, named = _with_each((args, kwargs), lambda value: next(remaining))
        return whole.original(*positional, **named)

    return call.add_many(dataclasses.replace(op, original=original), values, call.results)


def _weight(call: TorchCall, value: Value) -> Weight:
    if weight := parameter(value):
        return weight
    if value.constant is None:
        raise RefusedError("it keeps state between calls, which a registered port cannot")
    return call.whole(value.name, value.constant, trainable=False)
