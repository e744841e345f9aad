"""The graph as a PyTorch file with its weights. PyTorch itself is not needed to write it."""

import functools
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from ports.codegen import tree
from ports.codegen.constants import recognised
from ports.codegen.lowering import emit, planned
from ports.codegen.plan import Placement, Plan
from ports.codegen.program import BUFFER, MAX_WRITTEN_CONSTANT, Block, Member, Tensor, joined
from ports.codegen.source_file import HERE
from ports.codegen.templates import Templates
from ports.codegen.torch_emitter import TorchEmitter
from ports.codegen.tree import Expression, Name, call, omit_if_default
from ports.codegen.vocabularies import LOADING, VOCABULARIES, LookupMember
from ports.framework import Framework
from ports.frameworks import writing
from ports.frameworks.torch import classes, initializers
from ports.frameworks.torch.model_class import ModelClass, head_of
from ports.frameworks.torch.source_file import source_file
from ports.frameworks.torch.step_code import lower_step, step_code
from ports.frameworks.torch.write_function import FunctionBody
from ports.frameworks.writing import Constants, Draft, Port, StepCode
from ports.graph.core import Graph, Origin
from ports.graph.orders import channels_first, source_order
from ports.graph.step import StepGraph, step_of
from ports.ops.registered import ports_in

INFERRED_DTYPES = ("float32", "int32", "int64", "bool")


def write(draft: Draft, folder: Path) -> Port:
    templates, model = draft.templates, draft.templates.root.block
    title = f"{templates.root.name}, ported from Keras. `load()` gives the trained model."
    draft.file.write(folder / "model.py", title, draft.code)
    tensors = _tensors(templates, model).items()
    state = {name: np.asarray(tensor.array, order="C") for name, tensor in tensors}
    save_file(state, folder / "weights.safetensors")
    if draft.constants.stored:
        save_file(draft.constants.stored, folder / "constants.safetensors")
    draft.constants.vocabularies.write(folder)
    port = draft.port(functools.partial(_tensors, templates))
    for path, member in templates.walk(model):
        if path:
            port.layer_names.setdefault(member.source, path)
    return port


def _tensors(templates: Templates, model: Block) -> dict[str, Tensor]:
    """Its state dict."""
    found: dict[str, Tensor] = {}
    for path, member in templates.walk(model):
        found |= {joined(path, name): tensor for name, tensor in member.tensors.items()}
        if "running_mean" in member.tensors:
            found[joined(path, "num_batches_tracked")] = Tensor(np.zeros((), np.int64))
    return found


def drafted(graphs: list[Graph], keep_layout: bool) -> Draft:
    """The first graph is the source's. Any others are the same at other hyper-parameters."""
    graph = graphs[0]
    constants = Constants()
    file = source_file(ports_in(graph))
    file.definitions[VOCABULARIES.text] = LOADING
    plans, models = writing.folded(graphs, functools.partial(_lower, constants, keep_layout))
    templates = Templates(models, classes.dialect(file.taken_names))
    model = ModelClass(templates, plans[0])
    inner = [classes.ModuleClass(templates, template).code() for template in templates.inner]
    draft = Draft(plans, templates, constants, file, [*inner, model.code(), *model.functions()])
    if step := step_of(graph):
        draft.step = step_code(model, plans[0], step) if step.weights() else _alone(step, plans[0])
    return draft


def _alone(step: StepGraph, model: Plan) -> StepCode:
    """A step that calls the model as a whole needs none of its members."""
    inputs, outputs = ([end.order for end in ends] for ends in (model.inputs, model.outputs))
    plan = planned(step, lambda plan: lower_step(plan, step, inputs, outputs))
    beside = plan.placements[step.inputs[0]].code
    return step_code(FunctionBody.of(plan, source_file().taken_names, beside), plan, step)


def _lower(constants: Constants, keep_layout: bool, plan: Plan) -> None:
    graph, heads = plan.graph, [*map(head_of, plan.graph.outputs)]
    for value in graph.inputs:
        is_image = not keep_layout and writing.is_image(value, plan, channels_last=True)
        plan.take(value, channels_first(value.rank) if is_image else source_order(value.rank))
    nodes = (node for node in graph.nodes if node not in heads or node.outputs[0] in plan.consumers)
    emit(plan, nodes, TorchEmitter)

    emitter = TorchEmitter(plan, Origin("output", "", 0, named=False))
    for value, head in zip(graph.outputs, heads, strict=True):
        value = head.inputs[0] if head else value
        order = emitter.order(value)
        if keep_layout or value.rank < 4 or order != channels_first(value.rank):
            order = source_order(value.rank)
        plan.outputs.append(Placement(emitter.variable(emitter.get(value, order)), order))

    if (step := step_of(graph)) and step.weights():
        lower_step(
            plan, step, *([end.order for end in ends] for ends in (plan.inputs, plan.outputs))
        )

    for member in plan.members.values():
        if member.kind == BUFFER:
            member.arguments = [tree.argument(member.part, _constant(constants, member), True)]
        if isinstance(member, LookupMember):
            constants.vocabularies.store(member)
        member.epilogue = initializers.epilogue(member)


def _constant(constants: Constants, member: Member) -> Expression:
    """The code that makes a buffer. Where that is exact, the weights need not hold it too."""
    is_state = member.start is not None
    array = member.tensors[""].array if member.start is None else member.start
    if is_state and array.ndim and array.dtype == np.float32 and not array.any():
        return call("torch.zeros", *array.shape)  # each size can then be that of a layer beside it
    pattern = recognised(array, Framework.TORCH)
    if not is_state and (not pattern or pattern.is_exact):
        member.tensors.clear()
    if pattern:
        return pattern.expression
    if array.size > MAX_WRITTEN_CONSTANT:
        stored = call("load_file", HERE / "constants.safetensors")
        return stored[constants.store(member.name, array)]
    flat = array.reshape(-1) if array.ndim > 1 and array.size == max(array.shape) else array
    dtype = None if array.dtype.name in INFERRED_DTYPES else Name(f"torch.{array.dtype.name}")
    code = call("torch.tensor", flat, dtype=omit_if_default(dtype, None))
    return code if flat is array else code.method("view", *array.shape)
