"""A graph without weights, such as that of a loss, as the body of a function of Keras."""

import functools
from collections.abc import Collection, Sequence

import numpy as np

from ports.codegen import regions, tree
from ports.codegen.constants import recognised
from ports.codegen.definitions import Definition
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.lowering import emit, planned
from ports.codegen.names import identifier
from ports.codegen.plan import Placement, Plan
from ports.codegen.program import BUFFER, MEMBER, Block, Member, Role, Step
from ports.codegen.statements import Line
from ports.codegen.templates import Templates
from ports.codegen.tree import Expression, call
from ports.framework import Framework
from ports.frameworks.keras import classes
from ports.frameworks.keras.source_file import source_file
from ports.graph.core import Graph, Origin
from ports.graph.objective import MAX_CONSTANT
from ports.graph.orders import Order, source_order
from ports.graph.training import UnportableError


def write_function(
    graph: Graph, name: str, input_orders: Sequence[Order], taken: Collection[str] = ()
) -> tree.Function:
    """Its parameters have the names of the graph's inputs. Its results are in the source's layout.

    `taken` are the other names at the top of its file, besides the imports and the helpers.
    """
    plan = planned(graph, functools.partial(_lower, input_orders))
    definition = FunctionBody.of(plan, plan.steps, taken)
    parameters = tuple(map(tree.Parameter, definition.input_names))
    return tree.Function(name, parameters, tuple(definition.body()))


def _lower(input_orders: Sequence[Order], plan: Plan) -> None:
    for value, order in zip(plan.graph.inputs, input_orders, strict=True):
        plan.take(value, order)
    emit(plan, plan.graph.nodes, FunctionEmitter)
    give_outputs(plan)


def give_outputs(plan: Plan) -> None:
    emitter = FunctionEmitter(plan, Origin("output", "", 0, named=False))
    for value in plan.graph.outputs:
        variable = emitter.variable(emitter.get(value))
        plan.outputs.append(Placement(variable, source_order(value.rank)))


class FunctionEmitter(KerasEmitter):
    @property
    def in_a_class(self) -> bool:
        """It runs on real tensors, as a layer's `call` does."""
        return True


class FunctionBody(Definition):
    """A function has no members, so it makes each constant and each layer where it uses it."""

    @classmethod
    def of(cls, plan: Plan, steps: list[Step], taken: Collection[str]) -> "FunctionBody":
        inputs = [variable for end in plan.inputs for variable in tree.variables_in(end.code)]
        given = zip(inputs, plan.graph.inputs, strict=True)
        own = {variable: identifier(value.name, "x") for variable, value in given}
        names = plan.names_in(plan.graph.model_call)
        block = Block(
            "Function",
            steps=[*map(_without_member, regions.closed(steps, 0))],
            inputs=inputs,
            outputs=[variable for end in plan.outputs for variable in tree.variables_in(end.code)],
            is_module=True,
            names=names | own,
            specs=plan.specs,
        )
        templates = Templates([block], classes.dialect({*source_file("").taken_names, *taken}))
        return cls(templates, templates.root)

    def line(self, step: Step) -> Line:
        return Line(step.target, step.value, step.role)


def _without_member(step: Step) -> Step:
    if not (member := step.member):
        return step
    made = _constant(member.tensors[""].array) if member.kind == BUFFER else _layer(member)
    role = Role.ARITHMETIC if step.role is Role.BARE else step.role
    return Step(step.target, tree.substituted(step.value, {MEMBER: made}), step.origin, None, role)


def _layer(member: Member) -> Expression:
    if member.has_weights:
        raise UnportableError(f"it uses {member.source}, which has weights")
    return member.construction


def _constant(array: np.ndarray) -> Expression:
    if (pattern := recognised(array, Framework.KERAS)) and pattern.is_exact:
        return call("ops.array", pattern.expression)
    if array.size > MAX_CONSTANT:
        raise UnportableError(f"it holds a constant of {array.size:,} values")
    return call("ops.array", array, array.dtype.name)
