"""The graph as a PyTorch file with its weights. PyTorch itself is not needed to write it."""

import builtins
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ruff.__main__ import find_ruff_bin
from safetensors.numpy import save_file

from ports.errors import PortsError
from ports.frameworks.torch import helpers, initializers
from ports.frameworks.torch.classes import ClassWriter, Constants, annotation, method
from ports.graph.core import Graph, Node, Origin, Value
from ports.graph.folding import fold
from ports.graph.layout import (
    Held,
    LayoutConflictError,
    Order,
    Plan,
    Site,
    channels_first,
    source_order,
)
from ports.graph.names import Namespace, class_name, identifier
from ports.graph.program import BUFFER, Argument, Block, Member, joined
from ports.graph.statements import tidy
from ports.ops.activation import Activation
from ports.ops.custom import Registered
from ports.ops.windows import ChannelOp

LOAD = '''
def load() -> {name}:
    """The trained model, ready for inference."""
    model = {name}()
    model.load_state_dict(load_file(HERE / "weights.safetensors"))
    return model.eval()
'''


@dataclass
class Port:
    """What was written, for checking it."""

    plan: Plan
    model: Member
    input_orders: list[Order]
    output_orders: list[Order]
    heads: list[Node | None]  # the softmax or sigmoid that ends each output

    @property
    def trainable_parameters(self) -> int:
        return sum(weight.array.size for weight in self.plan.owners if weight.trainable)


def write(graph: Graph, folder: Path, keep_layout: bool) -> Port:
    heads = [_head(value) for value in graph.outputs]
    try:
        try:
            plan, inputs, outputs = _lower(Plan(graph), heads, keep_layout)
        except LayoutConflictError:
            plan, inputs, outputs = _lower(Plan(graph, absorb_flatten=False), heads, keep_layout)
    except LayoutConflictError as conflict:
        raise PortsError(
            f"{conflict} shares a weight that PyTorch would hold in two forms."
        ) from None

    constants = Constants()
    for member in plan.members.values():
        if member.kind == BUFFER:
            code = constants.code(member.name, member.tensors.pop("").array)
            member.arguments = [Argument(member.arguments[0].name, code, True, kind="torch.Tensor")]
        member.epilogue = initializers.epilogue(member)
    codes = [[held.code for held in side] for side in (inputs, outputs)]
    model = fold(graph.name, plan.steps, *codes)
    port = Port(
        plan, model, [held.order for held in inputs], [held.order for held in outputs], heads
    )

    (folder / "model.py").write_text(_module(graph, port), encoding="utf-8")
    _format(folder / "model.py")
    save_file(_state(model), folder / "weights.safetensors")
    if constants.stored:
        save_file(constants.stored, folder / "constants.safetensors")
    return port


def _head(output: Value) -> Node | None:
    op = output.node and output.node.op
    return output.node if isinstance(op, Activation) and op.name in ("softmax", "sigmoid") else None


def _lower(
    plan: Plan, heads: list[Node | None], keep_layout: bool
) -> tuple[Plan, list[Held], list[Held]]:
    graph = plan.graph
    for value in graph.inputs:
        image = not keep_layout and _is_image(value, plan)
        plan.held[value] = Held(
            plan.variable(), (channels_first if image else source_order)(value.rank)
        )
    for node in graph.nodes:
        if node not in heads or node.outputs[0] in plan.consumers:
            node.op.to_torch(Site(plan, node.origin, node))

    site, outputs = Site(plan, Origin("output", "", 0, named=False)), []
    for value, head in zip(graph.outputs, heads, strict=True):
        value = head.inputs[0] if head else value
        order = site.order(value)
        if keep_layout or value.rank < 4 or order != channels_first(value.rank):
            order = source_order(value.rank)
        outputs.append(Held(site.get(value, order), order))
    return plan, [plan.held[value] for value in graph.inputs], outputs


def _is_image(value: Value, plan: Plan) -> bool:
    """Whether an input is a channels-last image or volume: by its first layer, or by its shape."""
    if value.rank not in (4, 5):
        return False
    pending, seen = [value], {value}
    while pending:
        for node in plan.consumers.get(pending.pop(0), ()):
            if isinstance(node.op, ChannelOp):
                return node.op.channels_last
            keeps_axes = type(node.op).__name__ not in ("Transpose", "Reshape", "Dense")
            following = [
                v for v in node.outputs if v.rank == value.rank and v not in seen and keeps_axes
            ]
            seen.update(following)
            pending += following
    return value.shape[-1] in (1, 3, 4)


def _state(model: Member) -> dict[str, np.ndarray]:
    state = {}
    for path, member in model.walk():
        for name, tensor in member.tensors.items():
            state[joined(path, name)] = np.asarray(tensor.array, order="C")
        if "running_mean" in member.tensors:
            state[joined(path, "num_batches_tracked")] = np.zeros((), np.int64)
    return state


def _blocks(member: Member, found: dict[Block, None]) -> dict[Block, None]:
    """Every class, each after those that it uses."""
    if isinstance(member.kind, Block) and member.kind not in found:
        for child in member.children:
            _blocks(child, found)
        found[member.kind] = None
    return found


def _module(graph: Graph, port: Port) -> str:
    registered = [node.op.port for node in graph.nodes if isinstance(node.op, Registered)]
    definitions = helpers.available(list(dict.fromkeys(registered)))
    reserved = {*definitions, *dir(builtins), "self", "load", "HERE", "l", "I", "O"}
    *inner, root = _blocks(port.model, {})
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


def _root_class(writer: ClassWriter, graph: Graph, port: Port) -> list[str]:
    block = writer.block
    namespace = Namespace({*writer.reserved, "y", "z"})
    names = [namespace.claim(identifier(value.name, "x")) for value in graph.inputs]
    names = ["x"] if len(names) == 1 else names
    parameters = [f"{name}: torch.Tensor" for name in names]
    takes = zip(names, graph.inputs, port.input_orders, strict=True)
    gives = zip(graph.outputs, port.output_orders, strict=True)
    summary = ", ".join(f"{name} {_shape(value, order)}" for name, value, order in takes)
    summary += f" -> {', '.join(_shape(value, order) for value, order in gives)}"

    initialise = initializers.initialize(port.model)
    start = ["self.initialize()"] * bool(initialise) + initializers.freezing(port.model)
    lines = [f"class {block.name}(nn.Module):", f'    """{summary}"""']
    lines += method("__init__", [], "None", ["super().__init__()", *writer.constructor, *start])
    if initialise:
        lines += method("initialize", [], "None", ['"""Keras\'s initial weights."""', *initialise])

    keys = graph.output_keys
    returns = "dict[str, torch.Tensor]" if keys else annotation(len(graph.outputs))

    def packed(items: list[str]) -> str:
        if not keys:
            return ", ".join(items)
        return (
            "{"
            + ", ".join(f"{_quoted(key)}: {item}" for key, item in zip(keys, items, strict=True))
            + "}"
        )

    body = writer.body(names, packed(block.outputs))
    if not any(port.heads):
        return lines + method("forward", parameters, returns, body)

    kinds = {head.op.name for head in port.heads if head and isinstance(head.op, Activation)}
    losses = " or ".join(
        f"`{'CrossEntropy' if k == 'softmax' else 'BCEWithLogits'}Loss`" for k in sorted(kinds)
    )
    about = f'"""The scores before {" or ".join(sorted(kinds))}: what {losses} expects."""'
    call = f"self.logits({', '.join(names)})"
    if keys:
        scores = [f"y[{_quoted(key)}]" for key in keys]
    else:
        scores = [call] if len(port.heads) == 1 else [f"y[{i}]" for i in range(len(port.heads))]
    finished = [
        head.op.code(score, order) if head and isinstance(head.op, Activation) else score
        for score, head, order in zip(scores, port.heads, port.output_orders, strict=True)
    ]
    forward = [f"y = {call}"] * (scores != [call]) + [tidy(f"return {packed(finished)}")]
    return (
        lines
        + method("logits", parameters, returns, [about, *body])
        + method("forward", parameters, returns, forward)
    )


def _quoted(key: str) -> str:
    """A string literal in which nothing looks like a variable of a step."""
    return repr(key).replace("$", r"\x24")


def _shape(value: Value, order: Order) -> str:
    sizes = (
        "batch" if axis == 0 and not value.shape[axis] else value.shape[axis] or "?"
        for axis in order
    )
    return f"({', '.join(map(str, sizes))})"


def _format(path: Path) -> None:
    """Sorted imports and Ruff's default style, whatever project lies around."""
    for command in (["check", "--select=I", "--fix-only"], ["format"]):
        ruff = [find_ruff_bin(), *command, "--isolated", "--no-cache", path.name]
        subprocess.run(ruff, cwd=path.parent, capture_output=True, check=True)
