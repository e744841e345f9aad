"""The graph as a Keras file. Keras is not needed for that; `port` then makes `model.keras`."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ports.codegen import helpers, tree
from ports.codegen.conditions import SizeChecks
from ports.codegen.constants import recognised
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.lowering import emit
from ports.codegen.names import class_name, input_names
from ports.codegen.plan import Placement, Plan
from ports.codegen.printer import printed
from ports.codegen.program import (
    BUFFER,
    MAX_WRITTEN_CONSTANT,
    MEMBER,
    Block,
    Member,
    Role,
    Step,
    Tensor,
)
from ports.codegen.source_file import HERE, SourceFile
from ports.codegen.templates import Template, Templates
from ports.codegen.tree import SELF, Expression, Name, call
from ports.errors import PortsError
from ports.framework import Framework
from ports.frameworks import writing
from ports.frameworks.keras import classes, half_precision, initializers
from ports.frameworks.keras.functions import BuildFunction, LayerFunction
from ports.frameworks.keras.source_file import source_file
from ports.frameworks.keras.stated_shapes import state_shapes
from ports.frameworks.writing import Constants, Draft, Port
from ports.graph.core import Graph, Node, Origin
from ports.graph.decoding import Decoding
from ports.graph.orders import channels_last, source_order
from ports.ops.activation import Activation, PReLU
from ports.ops.conv import Conv, ConvTranspose
from ports.ops.dense import Dense, Flatten
from ports.ops.elementwise import Elementwise
from ports.ops.indexing import Index
from ports.ops.loop import Loop
from ports.ops.noise import Noise
from ports.ops.norm import Norm
from ports.ops.pad import Pad
from ports.ops.pool import AdaptivePool, Pool
from ports.ops.reduce import Reduce
from ports.ops.registered import ports_in
from ports.ops.resize import Resize
from ports.ops.shape import Join

STAGED_WEIGHTS = "staged.npz"  # beside the folder, until `model.keras` is made from them
CHECK_SIZES = "CheckSizes"
PLAIN_OPS = (
    Conv, ConvTranspose, Pool, AdaptivePool, Reduce, Resize, Pad, Norm, Activation, PReLU, Noise,
    Dense, Flatten, Join, Index,
)  # fmt: skip
MERGES = Elementwise("AddV2"), Elementwise("Mul")
Borders = dict[Expression, Expression]


def write(draft: Draft, folder: Path) -> Port:
    templates, model = draft.templates, draft.templates.root.block
    title = f"{templates.root.name}, ported from PyTorch. `load()` gives the trained model."
    draft.file.write(folder / "model.py", title, draft.code)
    weights = {name: tensor.array for name, tensor in _tensors(templates, model).items()}
    np.savez(folder.parent / STAGED_WEIGHTS, allow_pickle=False, **weights)
    if draft.constants.stored:
        np.savez(folder / "constants.npz", allow_pickle=False, **draft.constants.stored)
    port = draft.port(functools.partial(_tensors, templates))
    steps = defaultdict(list)
    for step in port.plan.steps:
        steps[step.member].append(step)
    for name, layer in _layers(templates, model):
        for path, member in templates.walk(layer, name):
            if member.tensors:
                port.layer_names.setdefault(member.source, path)
                port.paths[member] = path
        port.borders |= _borders(layer, name, steps)
    return port


def _borders(layer: Member, name: str, steps: dict[Member | None, list[Step]]) -> Borders:
    """The input and the outputs of a layer that is called once."""
    calls = [steps[member] for member in layer.walk() if member.tensors]
    if layer.is_bare or any(len(each) != 1 or each[0].region_call for each in calls):
        return {}
    found = Name("model").method("get_layer", name)
    ends: Block | Step = layer if isinstance(layer, Block) else calls[0][0]
    if isinstance(ends, Step) and not (
        isinstance(ends.value, tree.Call) and ends.value.function == MEMBER
    ):
        return {}
    borders: Borders = {}
    is_plain = isinstance(ends, Block) or ends.value == call(MEMBER, *ends.inputs)
    if len(ends.inputs) == 1 and is_plain:
        borders[ends.inputs[0]] = found.attribute("input")
    if isinstance(ends, Block) and ends.outputs[1:]:
        return borders | {y: found.attribute("output")[i] for i, y in enumerate(ends.outputs)}
    if isinstance(ends, Block) or isinstance(ends.target, tree.Variable):
        borders[ends.outputs[0]] = found.attribute("output")
    return borders


def _tensors(templates: Templates, model: Block) -> dict[str, Tensor]:
    """Each under its layer's name and its place among that layer's weights."""
    return {
        f"{name}/{place}": tensor
        for name, layer in _layers(templates, model)
        for place, tensor in enumerate(_weights(layer))
    }


def drafted(graphs: list[Graph], keep_layout: bool) -> Draft:
    """The first graph is the source's. Any others are the same at other hyper-parameters."""
    graph = graphs[0]
    constants, file = Constants(), source_file(class_name(graph.name, "Model"), ports_in(graph))
    if graph.decoding:
        _offer_generate(file, graph.decoding)
    lower = functools.partial(_lower, constants, keep_layout, bool(graph.half_precision))
    plans, models = writing.folded(graphs, lower)
    state_shapes(plans, models)
    templates = Templates(
        models, classes.dialect({*file.taken_names, CHECK_SIZES, initializers.FUNCTION})
    )
    for model in models:
        _refuse_equal_names(templates, model)
    code: list[tree.Statement] = []
    if graph.signature.conditions:
        code.append(templates.table.common([*map(_checking_class, plans)]))
    layer_class: Callable[[Templates, Template], classes.LayerClass] = classes.LayerClass
    if graph.half_precision:
        layer_class = functools.partial(half_precision.HalfLayerClass, plan=plans[0])
    for template in templates.inner:
        definition = layer_class if template.block.is_class else LayerFunction
        code.append(definition(templates, template).code())
    build = BuildFunction(templates, plans)
    if build.initialize:
        code.append(build.initialize)
    code += build.code(), *half_precision.loader(build.loader(), graph.half_precision)
    return Draft(plans, templates, constants, file, code)


def _offer_generate(file: SourceFile, decoding: Decoding) -> None:
    tokens = call("SimpleNamespace", start=decoding.start, pad=decoding.pad, ends=[*decoding.ends])
    file.definitions["TOKENS"] = helpers.Definition(printed(tree.Assign(Name("TOKENS"), tokens)))
    file.offered.append("generate")


def _refuse_equal_names(templates: Templates, model: Block) -> None:
    for name, count in Counter(name for name, _ in _layers(templates, model)).items():
        if count > 1:
            raise PortsError(f"Two layers would both be named {name} in Keras. Rename one.")


def _layers(templates: Templates, block: Block, prefix: str = "") -> Iterator[tuple[str, Member]]:
    """The Functional model's own layers that have weights, with their names."""
    for name, member in templates.children(block):
        name = "_".join(filter(None, (prefix, name)))
        if isinstance(member, Block) and not member.is_class:
            yield from _layers(templates, member, name)
        elif member.has_weights:
            yield name, member


def _weights(layer: Member) -> Iterator[Tensor]:
    """In the order of Keras's `weights`: a layer's own, the trainable first, then its layers'."""
    for member in layer.walk():
        if isinstance(member, Block):
            own = [bare.tensors[""] for bare in member.members if bare.is_bare]
            yield from sorted(own, key=lambda tensor: not tensor.trainable)
        elif not member.is_bare:
            yield from member.tensors.values()


def _is_plain_cnn(graph: Graph) -> bool:
    """Whether its modules only call stock layers and merge the results.

    They then become functions, as in `keras.applications`, and its file opens with Keras alone.
    """

    def is_plain(node: Node) -> bool:
        takes_tensors = all(value.constant is None and value.rank for value in node.uses)
        return takes_tensors and (isinstance(node.op, PLAIN_OPS) or node.op in MERGES)

    if any(isinstance(node.op, Loop) for node in graph.all_nodes()):
        return False  # a function in a loop would make new layers in each turn
    has_convolutions = any(isinstance(node.op, Conv | ConvTranspose) for node in graph.nodes)
    return has_convolutions and all(is_plain(node) for node in graph.nodes if node.origin.scopes)


def _lower(constants: Constants, keep_layout: bool, is_half: bool, plan: Plan) -> None:
    graph = plan.graph
    plan.is_functional, plan.uses_classes = True, not _is_plain_cnn(graph)
    for value in graph.inputs:
        is_image = not keep_layout and writing.is_image(value, plan, channels_last=False)
        plan.take(value, channels_last(value.rank) if is_image else source_order(value.rank))
    if graph.signature.conditions:
        _pass_through_checks(KerasEmitter(plan, Origin("check_sizes", "", 0)))
    if is_half:
        plan.in_float32 = half_precision.kept_in_float32(graph)
    emit(plan, graph.nodes, half_precision.HalfEmitter if is_half else KerasEmitter)

    emitter = KerasEmitter(plan, Origin("output", "", 0, named=False))
    for value in graph.outputs:
        order = emitter.order(value)
        if keep_layout or value.rank < 4 or order != channels_last(value.rank):
            order = source_order(value.rank)
        code = emitter.get(value, order)
        if any(code is end.code for end in (*plan.outputs, *plan.inputs)):
            code = emitter.layer("layers.Identity", code)  # each output needs a layer of its own
        plan.outputs.append(Placement(emitter.variable(code), order))

    _copy_overwritten_state(plan)
    for member in plan.members.values():
        if member.kind == BUFFER:
            member.arguments = [tree.argument(member.part, _constant(constants, member), True)]
    graph.notes += initializers.add_arguments(plan.members.values())


def _copy_overwritten_state(plan: Plan) -> None:
    """A variable changes in place, so old values that are needed after the write are copied."""
    needed = {end.code for end in plan.outputs}
    needed_after: dict[Member | None, set[Expression]] = {}
    for place, step in reversed(list(enumerate(plan.steps))):
        if step.role is Role.STORE:
            needed_after[step.member] = set(needed)
        elif step.role is Role.BARE and step.target in needed_after.get(step.member, ()):
            copy = call("ops.copy", MEMBER)
            plan.steps[place] = dataclasses.replace(step, value=copy, role=Role.ARITHMETIC)
        needed.update(step.inputs)


def _constant(constants: Constants, member: Member) -> Expression:
    """Its first value. The saved weights have the source's own."""
    array = member.tensors[""].array if member.start is None else member.start
    if pattern := recognised(array, Framework.KERAS):
        return pattern.expression
    if array.size > MAX_WRITTEN_CONSTANT:
        return call("np.load", HERE / "constants.npz")[constants.store(member.name, array)]
    return call("np.array", array, array.dtype.name)


def _pass_through_checks(emitter: KerasEmitter) -> None:
    plan = emitter.plan
    code = call(MEMBER, *(end.code for end in plan.inputs))
    checked = emitter.unpack(code, len(plan.inputs), Member(CHECK_SIZES))
    for value, end, variable in zip(plan.graph.inputs, plan.inputs, checked, strict=True):
        plan.place(value, Placement(variable, end.order))


def _checking_class(plan: Plan) -> tree.Class:
    names = input_names(len(plan.inputs))
    checks = SizeChecks(plan, names, classes.SHAPE, set(), ("smaller", "larger"))
    body = checks.lengths()
    body += (tree.Evaluate(SELF.method("require", *check)) for check in checks.checks())
    body.append(tree.Return(tree.one_or_tuple([*map(Name, names)])))
    return tree.Class(CHECK_SIZES, Name("Checking"), (classes.method("call", names, body),))
