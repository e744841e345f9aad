"""The graph as a PyTorch file with its weights. PyTorch itself is not needed to write it."""

import builtins
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from ports.codegen.emitter import Emitter, Placement, Plan
from ports.codegen.folding import fold
from ports.codegen.names import Namespace, class_name, identifier
from ports.codegen.program import BUFFER, MAX_WRITTEN_CONSTANT, Argument, joined, literal
from ports.codegen.statements import tidy
from ports.frameworks import helpers, writing
from ports.frameworks.torch import initializers
from ports.frameworks.torch.classes import ClassWriter, annotation, method
from ports.frameworks.writing import Port
from ports.graph.core import Graph, Node, Origin, Value
from ports.graph.orders import channels_first, source_order
from ports.ops.activation import Activation
from ports.ops.custom import Registered

IMPORTS = {
    "math": "import math",
    "Callable": "from collections.abc import Callable",
    "Iterable": "from collections.abc import Iterable",
    "Path": "from pathlib import Path",
    "Any": "from typing import Any",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "load_file": "from safetensors.torch import load_file",
    "nn": "from torch import nn",
}
DEEP_CNN = 16  # convolutions
LOAD = '''
def load() -> {name}:
    """The trained model, ready for inference."""
    model = {name}()
    model.load_state_dict(load_file(HERE / "weights.safetensors"))
    return model.eval()
'''


def write(graph: Graph, folder: Path, keep_layout: bool) -> Port:
    plan, inputs, outputs = writing.planned(graph, lambda plan: _lower(plan, keep_layout))
    constants = writing.Constants()
    for member in plan.members.values():
        if member.kind == BUFFER:
            code = _constant(constants, member.name, member.tensors.pop("").array)
            member.arguments = [Argument(member.arguments[0].name, code, True, kind="torch.Tensor")]
        member.epilogue = initializers.epilogue(member)
    codes = [[held.code for held in side] for side in (inputs, outputs)]
    model = fold(graph.name, plan.steps, codes[0], codes[1])
    port = Port(plan, model, [held.order for held in inputs], [held.order for held in outputs])
    writing.write_source(folder / "model.py", _module(graph, port))
    port.layer_names = {member.source: path for path, member in reversed([*model.walk()]) if path}
    save_file(_state(port), folder / "weights.safetensors")
    if constants.stored:
        save_file(constants.stored, folder / "constants.safetensors")
    return port


def _constant(constants: writing.Constants, name: str, array: np.ndarray) -> str:
    if array.size > MAX_WRITTEN_CONSTANT:
        return f"load_file(HERE / 'constants.safetensors')[{constants.store(name, array)!r}]"
    flat = array.reshape(-1) if array.ndim > 1 and array.size == max(array.shape) else array
    usual = array.dtype.name in ("float32", "int32", "int64", "bool")
    code = f"torch.tensor({literal(flat)}{'' if usual else f', dtype=torch.{array.dtype.name}'})"
    return code if flat is array else f"{code}.view{array.shape}"


def head_of(output: Value) -> Node | None:
    """The softmax or sigmoid that ends an output."""
    op = output.node and output.node.op
    return output.node if isinstance(op, Activation) and op.name in ("softmax", "sigmoid") else None


def _lower(plan: Plan, keep_layout: bool) -> writing.Lowered:
    graph, heads = plan.graph, [head_of(value) for value in plan.graph.outputs]
    for value in graph.inputs:
        image = not keep_layout and writing.is_image(value, plan, channels_last=True)
        plan.placements[value] = Placement(
            plan.variable(), (channels_first if image else source_order)(value.rank)
        )
    for node in graph.nodes:
        if node not in heads or node.outputs[0] in plan.consumers:
            node.op.to_torch(Emitter(plan, node.origin, node))  # type: ignore[attr-defined]

    emitter, outputs = Emitter(plan, Origin("output", "", 0, named=False)), []
    for value, head in zip(graph.outputs, heads, strict=True):
        value = head.inputs[0] if head else value
        order = emitter.order(value)
        if keep_layout or value.rank < 4 or order != channels_first(value.rank):
            order = source_order(value.rank)
        outputs.append(Placement(emitter.get(value, order), order))
    return plan, [plan.placements[value] for value in graph.inputs], outputs


def _state(port: Port) -> dict[str, np.ndarray]:
    state = {}
    for path, member in port.model.walk():
        for name, tensor in member.tensors.items():
            port.keep(joined(path, name), tensor)
            state[joined(path, name)] = np.asarray(tensor.array, order="C")
        if "running_mean" in member.tensors:
            state[joined(path, "num_batches_tracked")] = np.zeros((), np.int64)
    return state


def _module(graph: Graph, port: Port) -> str:
    registered = [node.op.port for node in graph.nodes if isinstance(node.op, Registered)]
    definitions = helpers.available("torch_impl", IMPORTS, list(dict.fromkeys(registered)))
    reserved = {*definitions, *dir(builtins), "self", "load", "HERE", "l", "I", "O"}
    *inner, root = writing.blocks(port.model, {})
    class_names = Namespace(reserved, separator="")
    for block in (root, *inner):
        name = class_name(block.name, "Model" if block is root else "Block")
        block.name = class_names.claim(f"{name}Block" if name in reserved else name)
    classes = ["\n".join(ClassWriter(block, reserved).source()) for block in inner]
    classes.append("\n".join(_root_class(ClassWriter(root, reserved), graph, port)))
    code = "\n\n".join([*classes, LOAD.format(name=root.name)])
    imports, used = helpers.preamble(f"{code}\nPath", definitions)
    title = f'"""{root.name}, ported from Keras. `load()` gives the trained model."""'
    return "\n\n".join(
        [title, "\n".join(imports), "HERE = Path(__file__).resolve().parent", *used, code]
    )


def _is_deep_cnn(graph: Graph, port: Port) -> bool:
    """With flat outputs, so that the memory format shows nowhere outside."""
    convolutions = sum(member.kind == "nn.Conv2d" for _, member in port.model.walk())
    ends = port.input_orders == [channels_first(4)] and all(y.rank <= 2 for y in graph.outputs)
    return ends and graph.inputs[0].dtype == "float32" and convolutions >= DEEP_CNN


def _size_checks(port: Port, inputs: list[str], reserved: set[str]) -> list[str]:
    checks = writing.SizeChecks.of(port, inputs, "{}.shape", reserved)
    lines = checks.lengths
    for condition, message in checks.conditions:
        lines += [f"if not ({condition}):", f"    raise ValueError({message})"]
    return lines


def _root_class(writer: ClassWriter, graph: Graph, port: Port) -> list[str]:
    block = writer.block
    namespace = Namespace({*writer.reserved, "y", "z"})
    names = [namespace.claim(identifier(value.name, "x")) for value in graph.inputs]
    names = ["x"] if len(names) == 1 else names
    parameters = [f"{name}: torch.Tensor" for name in names]
    heads = [head_of(value) for value in graph.outputs]

    initialise = initializers.initialize(port.model)
    start = ["self.initialize()"] * bool(initialise) + initializers.freezing(port.model)
    lines = [f"class {block.name}(nn.Module):", f'    """{writing.signature(port, names)}"""']
    lines += method("__init__", [], "None", ["super().__init__()", *writer.constructor, *start])
    if initialise:
        lines += method("initialize", [], "None", ['"""Keras\'s initial weights."""', *initialise])

    keys = graph.output_keys
    returns = "dict[str, torch.Tensor]" if keys else annotation(len(graph.outputs))
    body = writer.body(names, writing.packed(block.outputs, keys))
    if _is_deep_cnn(graph, port):
        body.insert(
            0, "x = x.contiguous(memory_format=torch.channels_last)  # quicker convolutions"
        )
    body = [*_size_checks(port, names, writer.reserved), *body]
    if not any(heads):
        return lines + method("forward", parameters, returns, body)

    kinds = {head.op.name for head in heads if head and isinstance(head.op, Activation)}
    losses = " or ".join(
        f"`{'CrossEntropy' if k == 'softmax' else 'BCEWithLogits'}Loss`" for k in sorted(kinds)
    )
    about = f'"""The scores before {" or ".join(sorted(kinds))}: what {losses} expects."""'
    call = f"self.logits({', '.join(names)})"
    if keys:
        scores = [f"y[{writing.quoted(key)}]" for key in keys]
    else:
        scores = [call] if len(heads) == 1 else [f"y[{i}]" for i in range(len(heads))]
    finished = [
        head.op.code(score, order) if head and isinstance(head.op, Activation) else score
        for score, head, order in zip(scores, heads, port.output_orders, strict=True)
    ]
    forward = [f"y = {call}"] * (scores != [call]) + [
        tidy(f"return {writing.packed(finished, keys)}")
    ]
    return (
        lines
        + method("logits", parameters, returns, [about, *body])
        + method("forward", parameters, returns, forward)
    )
