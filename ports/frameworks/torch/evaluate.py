"""Running one node of a graph, from either source, by the code that the writer gives it."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ports.codegen import helpers
from ports.codegen.plan import Plan
from ports.codegen.printer import printed
from ports.codegen.program import BUFFER, MEMBER, Member
from ports.codegen.torch_emitter import TorchEmitter
from ports.codegen.tree import AnyCode, Assign, Expression, Name, substituted, variables_in
from ports.codegen.vocabularies import TOKENS, LookupMember
from ports.errors import users_code
from ports.frameworks.structures import mapped
from ports.frameworks.torch.calls import tensors_in
from ports.frameworks.torch.source_file import IMPORTS
from ports.graph.core import SIZE, Graph, Node, Value
from ports.graph.orders import source_order
from ports.ops import sizes
from ports.ops.augmentation import Augmentation
from ports.ops.custom import Parameter
from ports.ops.gradients import WithGradient
from ports.ops.noise import Noise
from ports.ops.registered import Registered
from ports.ops.scalars import AsSize


@functools.cache
def _namespace() -> dict[str, Any]:
    definitions = helpers.available("torch_impl", IMPORTS, [])
    needed = helpers.needed(list(definitions), definitions)
    namespace: dict[str, Any] = {}
    exec("\n".join(definition.source for definition in needed), namespace)
    return namespace


def evaluate(node: Node, known: Mapping[Value, Any]) -> list[Any]:
    """Its results in inference, in the source's layout, from the arrays and lengths it uses."""
    op = node.op
    given = {v: known[v] if v.constant is None else v.constant for v in node.uses}
    if isinstance(op, Parameter):
        return [op.weight.array]
    if isinstance(op, Noise | Augmentation | WithGradient):
        return [given[node.inputs[0]]]
    if isinstance(op, Registered) and op.original:  # whose port is Keras's
        tensors = [given[v] if v.dtype == SIZE else _tensor(given[v]) for v in node.inputs]
        with torch.no_grad(), users_code():
            return [result.numpy() for result in tensors_in(op.original(tensors))]
    if isinstance(op, sizes.Length):
        return [given[node.inputs[0]].shape[op.axis]]
    if isinstance(op, AsSize):
        return [int(given[node.inputs[0]])]
    if isinstance(op, sizes.Arithmetic):
        return [sizes.OPERATORS[op.sign](*(given.get(size, size) for size in op.operands))]  # type: ignore[arg-type]

    # The arrays may have other sizes than the graph's, where they come from the other model.
    stand_ins = {
        v: Value.of(x)
        if v.dtype == SIZE or (v.constant is not None and not v.rank)
        else Value(x.shape, x.dtype.name)
        for v, x in given.items()
    }

    def concrete(part: Any) -> Any:
        if not isinstance(part, Value):
            return part
        return given[part] if part.dtype == SIZE else stand_ins[part]

    fields = {f.name: mapped(concrete, getattr(op, f.name)) for f in dataclasses.fields(op)}
    outputs = [Value(value.shape, value.dtype) for value in node.outputs]
    inputs = tuple(stand_ins[value] for value in node.inputs)
    copy = Node(dataclasses.replace(op, **fields), inputs, tuple(outputs), node.origin)
    plan = Plan(Graph("", outputs=outputs, nodes=[copy]))
    scope = dict(
        _namespace(), **({op.port.__name__: op.port} if isinstance(op, Registered) else {})
    )
    names: dict[Expression, Name] = {}

    def named(code: AnyCode) -> AnyCode:
        for variable in variables_in(code):
            names.setdefault(variable, Name(f"v{len(names)}"))
        return substituted(code, names)

    for value, stand_in in stand_ins.items():
        if stand_in.constant is None:
            plan.take(stand_in, source_order(stand_in.rank))
            scope[printed(named(plan.inputs[-1].code))] = _tensor(given[value])
    emitter = TorchEmitter(plan, node.origin, copy)
    emitter.emit()
    results = [emitter.get(value) for value in outputs]
    with torch.no_grad():
        for step in plan.steps:
            scope[MEMBER.text] = step.member and _made(step.member, scope)
            code = compile(printed(named(Assign(step.target, step.value))), "<step>", "exec")
            with users_code():  # the tensors of the other model may not fit
                exec(code, scope)
    return [scope[printed(named(result))].numpy(force=True) for result in results]


def _tensor(array: np.ndarray) -> torch.Tensor:
    shareable = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if shareable and array.ndim else np.array(array))


def _made(member: Member, scope: dict[str, Any]) -> Any:
    state = {name: _tensor(tensor.array) for name, tensor in member.tensors.items()}
    if member.kind == BUFFER:
        return state[""]
    if isinstance(member, LookupMember):
        scope[TOKENS.text] = member.vocabulary.tokens
    # On the meta device no time goes into initial weights.
    large = member.kind.startswith(("nn.Conv", "nn.Linear"))
    with torch.device("meta") if large else contextlib.nullcontext():
        module = eval(printed(member.construction), scope)
    module.load_state_dict(state, strict=False, assign=True)
    return module.eval()
