"""The graph as a Keras file. Keras is not needed for that; `port` then makes `model.keras`."""

import builtins
import hashlib
import re
from collections import Counter
from pathlib import Path

import numpy as np

from ports.codegen.emitter import Placement, Plan
from ports.codegen.folding import fold
from ports.codegen.keras_emitter import CONSTANT, KerasEmitter, KerasState
from ports.codegen.names import Namespace, class_name, identifier, input_names
from ports.codegen.program import MAX_WRITTEN_CONSTANT, MEMBER, Argument, Member, invoke, literal
from ports.codegen.statements import substitute, tidy
from ports.codegen.tree import omit_if_default
from ports.errors import PortsError
from ports.frameworks import helpers, writing
from ports.frameworks.keras.functions import FunctionWriter
from ports.frameworks.writing import Port
from ports.graph.core import Graph, Origin
from ports.graph.orders import channels_last, source_order

STAGED_WEIGHTS = "staged.npz"  # beside the folder, until `model.keras` is made from them
CHECK_SIZES = "CheckSizes"
IMPORTS = {
    "Path": "from pathlib import Path",
    "Any": "from typing import Any",
    "keras": "import keras",
    "np": "import numpy as np",
    "layers": "from keras import layers",
    "ops": "from keras import ops",
}
LOAD = '''
def load() -> keras.Model:
    """The trained model."""
    return keras.saving.load_model(HERE / "model.keras")
'''


def write(graph: Graph, folder: Path, keep_layout: bool) -> Port:
    state = KerasState("")
    plan, inputs, outputs = writing.planned(graph, lambda plan: _lower(plan, state, keep_layout))
    constants = writing.Constants()
    for member in plan.members.values():
        if member.kind == CONSTANT:
            member.arguments = [Argument("value", _constant(constants, member), True)]
    codes = [[held.code for held in side] for side in (inputs, outputs)]
    model = fold(graph.name, plan.steps, codes[0], codes[1], reusable=False)
    port = Port(plan, model, [held.order for held in inputs], [held.order for held in outputs])
    writing.write_source(folder / "model.py", _module(port, state))

    named = [(path.replace(".", "_"), member) for path, member in model.walk() if member.tensors]
    if clashes := [name for name, count in Counter(name for name, _ in named).items() if count > 1]:
        raise PortsError(f"Two layers would both be named {clashes[0]} in Keras. Rename one.")
    port.layer_names = {member.source: name for name, member in reversed(named)}
    weights = {}
    for name, member in named:
        for place, tensor in enumerate(member.tensors.values() if member.kind != CONSTANT else ()):
            weights[f"{name}/{place}"] = tensor.array
            port.keep(f"{name}/{place}", tensor)
    np.savez(folder.parent / STAGED_WEIGHTS, allow_pickle=False, **weights)
    if constants.stored:
        np.savez(folder / "constants.npz", allow_pickle=False, **constants.stored)
    return port


def _constant(constants: writing.Constants, member: Member) -> str:
    array = member.tensors["value"].array
    if array.size > MAX_WRITTEN_CONSTANT:
        return f"np.load(HERE / 'constants.npz')[{constants.store(member.name, array)!r}]"
    return invoke("np.array", array, literal(array.dtype.name))


def _lower(plan: Plan, state: KerasState, keep_layout: bool) -> writing.Lowered:
    graph = plan.graph
    for value in graph.inputs:
        image = not keep_layout and writing.is_image(value, plan, channels_last=False)
        order = (channels_last if image else source_order)(value.rank)
        plan.placements[value] = Placement(plan.variable(), order)
    inputs = [plan.placements[value] for value in graph.inputs]
    if graph.signature.conditions:
        _pass_through_checks(KerasEmitter(plan, state, Origin("check_sizes", "", 0), None))
    state.latest, state.fused, state.dynamic = plan.placements[graph.inputs[0]].code, set(), {}
    for node in graph.nodes:
        if node not in state.fused:
            node.op.to_keras(KerasEmitter(plan, state, node.origin, node))  # type: ignore[attr-defined]

    emitter, outputs = (
        KerasEmitter(plan, state, Origin("output", "", 0, named=False), None),
        list[Placement](),
    )
    for value in graph.outputs:
        order = emitter.order(value)
        if keep_layout or value.rank < 4 or order != channels_last(value.rank):
            order = source_order(value.rank)
        code = emitter.get(value, order)
        if any(code == held.code for held in (*outputs, *inputs)):
            code = emitter.layer("layers.Identity", code)  # each output needs a layer of its own
        outputs.append(Placement(code, order))
    return plan, inputs, outputs


def _pass_through_checks(emitter: KerasEmitter) -> None:
    inputs, held = emitter.plan.graph.inputs, emitter.plan.placements
    call = invoke(MEMBER, *(held[value].code for value in inputs))
    checked = emitter.unpack(call, ", ".join(["{}"] * len(inputs)), Member.module(CHECK_SIZES, {}))
    for value, code in zip(inputs, checked, strict=True):
        held[value] = Placement(code, held[value].order)


def _checking_class(port: Port) -> str:
    names = input_names(len(port.input_orders))
    checks = writing.SizeChecks.of(port, names, "ops.shape({})", set(), min="smaller", max="larger")
    requirements = (f"self.require({code}, {message})" for code, message in checks.conditions)
    body = [*checks.lengths, *requirements, f"return {', '.join(names)}"]
    lines = [f"class {CHECK_SIZES}(Checking):", f"    def call(self, {', '.join(names)}):"]
    return "\n".join([*lines, *(f"        {line}" for line in body)])


def _function_name(title: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", title).lower()


def _module(port: Port, state: KerasState) -> str:
    definitions = helpers.available("keras_ref", IMPORTS, [])
    for body, (name, count) in state.dynamic.items():
        names = input_names(count)
        code = tidy(substitute(body, {f"${place}": name for place, name in enumerate(names)}))
        call = f"    def call(self, {', '.join(names)}):\n        return {code}"
        definitions[name] = helpers.Definition(f"class {name}(Dynamic):\n{call}")
    definitions[CHECK_SIZES] = helpers.Definition(_checking_class(port))
    reserved = {*definitions, *dir(builtins), "build", "load", "HERE", "l", "I", "O"}
    *inner, root = writing.blocks(port.model, {})
    function_names = Namespace({*reserved, *(p for block in inner for p in block.parameters)})
    for block in inner:
        block.name = function_names.claim(_function_name(class_name(block.name, "Block")))
    reserved |= {block.name for block in inner}
    title = class_name(root.name, "Model")
    functions = ["\n".join(FunctionWriter(block, reserved, False).source()) for block in inner]
    functions.append("\n".join(_build(FunctionWriter(root, reserved, True), port, title)))
    code = "\n\n".join([*functions, LOAD])
    imports, used = helpers.preamble(f"{code}\nPath", definitions)
    used = registered(used, title)
    head = f'"""{title}, ported from PyTorch. `load()` gives the trained model."""'
    return "\n\n".join(
        [head, "\n".join(imports), "HERE = Path(__file__).resolve().parent", *used, code]
    )


def registered(sources: list[str], title: str) -> list[str]:
    """Keras has one registry of classes, where two ports must not replace each other's."""
    package = f"{title}_{hashlib.sha256(''.join(sources).encode()).hexdigest()[:6]}"
    register = f'@keras.saving.register_keras_serializable("{package}")\n'
    return [register * source.startswith("class") + source for source in sources]


def _build(writer: FunctionWriter, port: Port, title: str) -> list[str]:
    graph, block = port.plan.graph, writer.block
    namespace = Namespace({*writer.reserved, *"xyz"})
    layer_names = Namespace(block.attributes)
    names = [namespace.claim(identifier(value.name, "inputs")) for value in graph.inputs]
    names = ["inputs"] if len(names) == 1 and "inputs" not in writer.reserved else names
    lines = [
        f'"""{writing.signature(port, names)}, with Keras\'s initial weights."""',
    ]
    for name, value, order in zip(names, graph.inputs, port.input_orders, strict=True):
        shape = tuple(value.shape[axis] for axis in order[1:])
        dtype = omit_if_default(value.dtype, "float32")
        lines.append(
            f"{name} = {invoke('keras.Input', shape, dtype=dtype, name=layer_names.claim(name))}"
        )

    def listed(items: list[str]) -> str:
        return items[0] if len(items) == 1 else f"[{', '.join(items)}]"

    keys = graph.output_keys
    outputs = writing.packed(block.outputs, keys) if keys else listed(block.outputs)
    lines += writer.body(names, f"keras.Model({listed(block.inputs)}, {outputs}, name={title!r})")
    return ["def build() -> keras.Model:", *(f"    {line}" for line in lines)]
