"""The code that a user fills in, to port a layer that was refused."""

from collections.abc import Iterator
from contextlib import contextmanager

from ports.codegen import tree
from ports.codegen.names import class_name, snake_case
from ports.codegen.printer import printed
from ports.codegen.tree import SELF, Name, call
from ports.errors import PortsError
from ports.framework import Framework
from ports.frameworks.construction import named_parameters
from ports.frameworks.source import Source
from ports.graph.core import SIZE, Node, Origin, Value, Weight
from ports.ops.custom import REGISTERED, register
from ports.ops.registered import Registered
from ports.sources.given import Given
from ports.sources.opening import STOCK_PACKAGES
from ports.sources.reading import graph_of

MAX_SKELETONS = 5
NOT_SETTINGS = ("name", "dtype", "trainable", "autocast", "seed", "device", "training")
IMPORTS = {  # by the source's framework
    Framework.KERAS: ("import torch", "from torch import nn"),
    Framework.TORCH: ("import keras", "from keras import layers, ops"),
}


class Missing:
    """Stands for the port that the user is to write."""


def skeletons(source: Source, given: Given, refused: list[Origin]) -> list[str]:
    """The lines of a file. It has no port for a layer that could not be cut out of the model.

    The model is read again as if they were registered, which shows just what each port would get.
    """
    layers = [origin for origin in refused if origin.layer]
    # A stock class has other layers too, which need no port.
    keys = dict.fromkeys(origin.kind if origin.is_scope else origin.name for origin in layers)
    if not keys:
        return []
    try:
        with _registered(list(keys)):
            graph = graph_of(source, given)
    except PortsError:
        return []
    calls: dict[str, dict[str, Node]] = {}  # by key and by layer
    for node in graph.all_nodes():
        if isinstance(node.op, Registered) and node.op.port is Missing:
            key = node.origin.name if node.origin.name in keys else node.origin.kind
            calls.setdefault(key, {}).setdefault(node.origin.name, node)
    targets: dict[str, Node] = {}
    for key, nodes in calls.items():
        are_alike = len({*map(_outline, nodes.values())}) == 1
        targets |= {key: next(iter(nodes.values()))} if are_alike else nodes
    lines = [*IMPORTS[source.framework], "", "import ports"] if targets else []
    for key, node in list(targets.items())[:MAX_SKELETONS]:
        lines += ["", "", *printed(_skeleton(key, node, source)).splitlines()]
    return lines


@contextmanager
def _registered(keys: list[str]) -> Iterator[None]:
    before = dict(REGISTERED)
    try:
        for key in keys:
            register(key, arguments=_settings)(Missing)
        yield
    finally:
        REGISTERED.clear()
        REGISTERED.update(before)


def _settings(layer: object) -> dict[str, object]:
    """The numbers, flags and words that its constructor took, and that it has kept."""
    if type(layer).__module__.startswith(STOCK_PACKAGES):  # whose port serves it alone
        return {}
    names = (name for name in named_parameters(type(layer)) if name not in NOT_SETTINGS)
    kept = {name: getattr(layer, name, None) for name in names}
    return {name: value for name, value in kept.items() if type(value) in (int, float, bool, str)}


def _outline(node: Node) -> object:
    """Equal for the layers that one port can serve."""
    assert isinstance(node.op, Registered)
    weights = tuple((name, w.array.shape, w.trainable) for name, w in node.op.weights)
    return len(node.inputs), len(node.outputs), weights


def _skeleton(key: str, node: Node, source: Source) -> tree.Statement:
    """A class for a layer that has weights, and else a function."""
    op, kind = node.op, node.origin.kind
    assert isinstance(op, Registered)
    name = f"{class_name(kind if key == kind else f'{kind}_{key}', 'Layer')}Port"
    settings = [setting for setting, _ in op.arguments if setting not in op.input_names]
    taken = {setting: Name("layer").attribute(setting) for setting in settings}
    arguments = {"arguments": tree.Lambda(_parameters("layer"), tree.expression(taken))}
    decorators = (call("ports.register", key, **(arguments if taken else {})),)

    takes = (f"{each} {_type(x)}" for each, x in zip(op.input_names, node.inputs, strict=True))
    about = f"{', '.join(takes)} -> {', '.join(map(_type, node.outputs))}"
    body = (tree.Raise(Name("NotImplementedError")),)
    if not op.weights:
        parameters = _parameters(*op.input_names, *settings)
        return tree.Function(snake_case(name), parameters, body, None, about, decorators)
    to_keras = source.framework is Framework.TORCH
    base, method = ("layers.Layer", "call") if to_keras else ("nn.Module", "forward")
    forward = tree.Function(method, _parameters("self", *op.input_names), body, None, about)
    methods = _constructor(op, settings, to_keras), forward
    return tree.Class(name, Name(base), methods, "", decorators)


def _parameters(*names: str) -> tuple[tree.Parameter, ...]:
    return tuple(map(tree.Parameter, names))


def _constructor(op: Registered, settings: list[str], to_keras: bool) -> tree.Function:
    parameters, handed_on = ["self", *settings], []
    if to_keras:
        parameters.append("**kwargs")
        handed_on.append(tree.Argument("", tree.Starred(Name("kwargs"))))
    body: list[tree.Statement] = [
        tree.Evaluate(tree.Call(call("super").attribute("__init__"), tuple(handed_on)))
    ]
    weights = dict(op.weights)
    kept = (setting for setting in settings if setting not in weights)
    body += (tree.Assign(SELF.attribute(setting), Name(setting)) for setting in kept)
    making = _keras_weight if to_keras else _torch_weight
    body += (tree.Assign(SELF.attribute(name), making(w)) for name, w in weights.items())
    return tree.Function("__init__", _parameters(*parameters), tuple(body))


def _keras_weight(weight: Weight) -> tree.Expression:
    trainable = tree.omit_if_default(weight.trainable, True)
    return SELF.method("add_weight", weight.array.shape, trainable=trainable)


def _torch_weight(weight: Weight) -> tree.Expression:
    trains = tree.omit_if_default(weight.trainable, True)
    return call("nn.Parameter", call("torch.zeros", weight.array.shape), requires_grad=trains)


def _type(value: Value) -> str:
    if value.dtype == SIZE:
        return "(a size)"
    sizes = (str(size or ("?" if axis else "batch")) for axis, size in enumerate(value.shape))
    shape = f"({', '.join(sizes)})"
    return shape if value.dtype == "float32" else f"{shape} of {value.dtype}"
