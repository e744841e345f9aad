"""A Keras model's own `train_step` or `compute_loss`, as a function of `training.py`."""

from ports.codegen import tree
from ports.codegen.tree import (
    NONE,
    Assign,
    Evaluate,
    Expression,
    Function,
    If,
    Name,
    Parameter,
    Return,
    Statement,
    call,
    one_or_tuple,
    operation,
)
from ports.frameworks import writing
from ports.frameworks.torch.training import write_terms
from ports.graph.step import StepGraph
from ports.ops.training_step import MODEL

INPUTS, TARGETS = Name("inputs"), Name("targets")


def train_step(step: StepGraph, port: writing.Port, strict: bool) -> Function:
    is_training = MODEL.attribute("training")
    if step.starts_in_training:
        start = If(operation("not", is_training), (Evaluate(MODEL.method("train")),))
    else:
        start = If(is_training, (Evaluate(MODEL.method("eval")),))
    parameters = *map(Parameter, ("model", "optimizer", "inputs")), Parameter("targets", None, NONE)
    *body, last = _body(step, port, strict)
    result = "logs"
    if step.output_keys == ["loss"]:  # it then gives what a stock step does
        assert isinstance(last, Return) and isinstance(last.value, tree.Dict)
        last, result = Return(last.value.values[0]), "loss"
    about = f"The model's own step. Gives its {result}. {about_targets(step)}".strip()
    return Function("train_step", parameters, (start, *body, last), None, about)


def own_loss(
    step: StepGraph, port: writing.Port, strict: bool
) -> tuple[list[Statement], Expression, Expression]:
    """The statements, and then the loss and the model's outputs."""
    *body, last = _body(step, port, strict)
    assert isinstance(last, Return) and isinstance(last.value, tree.Tuple)
    loss, outputs = last.value.items
    assert isinstance(outputs, tree.Tuple)
    refusal = tree.Raise(call("ValueError", "This loss was ported without sample weights."))
    guard = If(operation("is not", Name("sample_weight"), NONE), (refusal,))
    return [guard, *body], loss, writing.packed(outputs.items, port.plan.graph.output_keys)


def about_targets(step: StepGraph) -> str:
    pairs = zip(step.inputs[::-1], step.targets[::-1], strict=False)
    forms = dict.fromkeys(t.form.description for value, t in pairs if value in step.consumers())
    return f"The targets are {', and '.join(reversed(forms))}." if forms else ""


def _body(step: StepGraph, port: writing.Port, strict: bool) -> list[Statement]:
    """The batch is first taken apart, and its targets get the form that the step was read for."""
    assert port.step
    graph, names = port.plan.graph, [*map(Name, port.step.names)]
    inputs, targets = names[: len(graph.inputs)], names[len(graph.inputs) :]
    found = write_terms.inputs_in_order(graph)
    if len(inputs) > 1:
        found.append(Assign(one_or_tuple(inputs), INPUTS))
    keys = graph.output_keys if len(graph.output_keys or ()) == len(targets) else None
    orders = step.target_orders(port.input_orders, port.output_orders)
    values, used = step.inputs[len(inputs) :], step.consumers()
    for place, (name, value, order) in enumerate(zip(targets, values, orders, strict=True)):
        given = TARGETS[keys[place]] if keys else TARGETS[place] if targets[1:] else TARGETS
        if value in used:
            found.append(Assign(name, write_terms.as_read(given, value, order, strict)))
    return [*found, *port.step.body]
