"""A model's own training step, as statements that use the port's modules."""

from ports.codegen import tree
from ports.codegen.definitions import Definition
from ports.codegen.lowering import emit
from ports.codegen.plan import Placement, Plan
from ports.codegen.program import MEMBER, Role, Step
from ports.codegen.statements import Body
from ports.codegen.torch_emitter import TorchEmitter
from ports.codegen.tree import SELF, Name, Tuple, Variable
from ports.frameworks.writing import StepCode, packed
from ports.graph.core import Origin
from ports.graph.orders import Order
from ports.graph.step import StepGraph
from ports.ops.activation import Activation
from ports.ops.training_step import MODEL

OWN_NAMES = {"model", "optimizer", "inputs", "targets", "sample_weight", "penalty"}
ROOT = Origin("step", "", 0, named=False)


def lower_step(plan: Plan, step: StepGraph, inputs: list[Order], outputs: list[Order]) -> None:
    """After the model's steps, whose ends are in these orders. It begins with an ENTRY step."""
    plan.model_orders = inputs, outputs
    orders = [*inputs, *step.target_orders(inputs, outputs)]
    for value, order in zip(step.inputs, orders, strict=True):
        plan.place(value, Placement(Variable(), order))
    given = Tuple(tuple(plan.placements[value].code for value in step.inputs))
    plan.steps.append(Step(given, Name("batch"), ROOT, role=Role.ENTRY))
    emit(plan, step.nodes, TorchEmitter)

    emitter = TorchEmitter(plan, ROOT)
    if step.is_whole:
        result = packed([*map(emitter.get, step.outputs)], step.output_keys)
    else:
        ends = [*map(emitter.get, step.outputs[1:], outputs)]
        result = Tuple((emitter.get(step.outputs[0]), Tuple(tuple(ends))))
    emitter.assign(Tuple(()), result, None, Role.EFFECT)
    for logits, head in step.heads.items():
        if isinstance(head, Activation) and (placement := plan.placements.get(logits)):
            plan.heads[placement.code] = head.code(MEMBER, placement.order)


def step_code(definition: Definition, plan: Plan, step: StepGraph) -> StepCode:
    """From the definition that has its steps: the model's, or one of its own."""
    steps = definition.template.steps
    entry, *inner, last = steps[[each.role for each in steps].index(Role.ENTRY) :]
    names, reserved = plan.names_in(step.model_call), definition.reserved | OWN_NAMES
    given, count = tree.variables_in(entry.target), len(step.inputs) - len(step.targets)
    inputs: dict[Variable, str] = {}
    for kind, variables in ("inputs", given[:count]), ("targets", given[count:]):
        for place, variable in enumerate(variables):
            name = names.get(variable, "data")
            if len(variables) == 1 or name in {*reserved, *inputs.values(), "data"}:
                name = kind if len(variables) == 1 else f"{kind}_{place}"
            inputs[variable] = name
    body = Body(inputs, names, plan.specs, reserved, follows_author=True)
    statements = body.statements([*map(definition.line, inner)], last.value)
    return StepCode([*inputs.values()], [tree.substituted(s, {SELF: MODEL}) for s in statements])
