"""A graph without weights, such as that of a loss or a schedule, as a function of PyTorch."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ports.codegen import regions, tree
from ports.codegen.constants import recognised
from ports.codegen.definitions import Definition
from ports.codegen.lowering import emit, planned
from ports.codegen.names import Namespace, identifier
from ports.codegen.plan import Placement, Plan
from ports.codegen.program import BUFFER, MEMBER, Block, Member, Role, Step
from ports.codegen.statements import Line
from ports.codegen.templates import Templates
from ports.codegen.torch_emitter import TorchEmitter
from ports.codegen.tree import Expression, Name, call
from ports.framework import Framework
from ports.frameworks.torch import classes
from ports.frameworks.torch.source_file import source_file
from ports.graph.core import Graph, Origin
from ports.graph.orders import Order, source_order
from ports.graph.training import UnportableError

MAX_CONSTANT = 4096  # values, which are written out


@dataclass
class WrittenFunction:
    code: tree.Function
    output_orders: list[Order]


def write_function(
    graph: Graph,
    name: str,
    input_orders: Sequence[Order] = (),
    taken: Collection[str] = (),
    docstring: str = "",
) -> WrittenFunction:
    """Its parameters have the names of the graph's inputs, and by default the source's layout.

    `taken` are the other names at the top of its file, besides the imports and the helpers.
    """
    plan = planned(graph, functools.partial(_lower, input_orders))
    names = {*source_file().taken_names, *taken}
    name = Namespace(names).claim(identifier(name, "function"))
    definition = FunctionBody.of(plan, {*names, name})
    parameters = tuple(tree.Parameter(each, classes.TENSOR) for each in definition.input_names)
    count = len(graph.outputs)
    returns = classes.TENSOR if count == 1 else Name("tuple")[(classes.TENSOR,) * count]
    code = tree.Function(name, parameters, tuple(definition.body()), returns, docstring)
    return WrittenFunction(code, [end.order for end in plan.outputs])


def _lower(input_orders: Sequence[Order], plan: Plan) -> None:
    graph = plan.graph
    for place, value in enumerate(graph.inputs):
        plan.take(value, input_orders[place] if input_orders else source_order(value.rank))
    emit(plan, graph.nodes, TorchEmitter)
    give_outputs(plan)


def give_outputs(plan: Plan) -> None:
    """In the source's layout."""
    emitter = TorchEmitter(plan, Origin("output", "", 0, named=False))
    for value in plan.graph.outputs:
        plan.outputs.append(
            Placement(emitter.variable(emitter.get(value)), source_order(value.rank))
        )


class FunctionBody(Definition):
    """A function has no members, so it makes each constant and each layer where it uses it."""

    @classmethod
    def of(cls, plan: Plan, taken: set[str], beside: Expression | None = None) -> "FunctionBody":
        """Constants are made on the device of `beside`, or of the first input."""
        inputs = [variable for end in plan.inputs for variable in tree.variables_in(end.code)]
        given = zip(inputs, plan.graph.inputs, strict=False)
        own = {variable: identifier(value.name, "x") for variable, value in given}
        names = plan.names_in(plan.graph.model_call)
        steps = [
            _without_member(step, beside or inputs[0]) for step in regions.closed(plan.steps, 0)
        ]
        block = Block(
            "Function",
            steps=steps,
            inputs=inputs,
            outputs=[variable for end in plan.outputs for variable in tree.variables_in(end.code)],
            is_module=True,
            names=own | {variable: name for variable, name in names.items() if variable not in own},
            specs=plan.specs,
        )
        templates = Templates([block], classes.dialect(taken))
        return cls(templates, templates.root)

    def line(self, step: Step) -> Line:
        return Line(step.target, step.value, step.role)


def _without_member(step: Step, beside: Expression) -> Step:
    """`beside` is a tensor on the device that constants are for."""
    if not step.member:
        return step
    if step.member.kind == BUFFER:
        made = _constant(step.member.tensors[""].array, beside.attribute("device"))
    else:
        made = _layer(step.member)
    role = Role.ARITHMETIC if step.role is Role.BARE else step.role
    return Step(step.target, tree.substituted(step.value, {MEMBER: made}), step.origin, None, role)


def _layer(member: Member) -> Expression:
    if member.has_weights:
        raise UnportableError(f"it uses {member.source}, which has weights")
    return member.construction


def _constant(array: np.ndarray, device: Expression) -> Expression:
    if (pattern := recognised(array, Framework.TORCH)) and pattern.is_exact:
        return pattern.expression.method("to", device)
    if array.size > MAX_CONSTANT:
        raise UnportableError(f"it holds a constant of {array.size:,} values")
    is_inferred = array.dtype.name in ("float32", "int32", "int64", "bool")
    dtype = None if is_inferred else Name(f"torch.{array.dtype.name}")
    return call("torch.tensor", array, dtype=tree.omit_if_default(dtype, None), device=device)
