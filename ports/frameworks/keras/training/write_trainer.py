"""A loss that needs more than one output and its targets, as a model around the port."""

import functools
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ports.codegen import tree
from ports.codegen.lowering import emit, planned
from ports.codegen.names import Namespace, identifier, short_name
from ports.codegen.plan import Plan
from ports.codegen.program import BUFFER, MEMBER, Member, Role, Step
from ports.codegen.source_file import HERE
from ports.codegen.tree import SELF, Assign, Evaluate, Expression, Name, Return, call
from ports.frameworks.keras import classes
from ports.frameworks.keras.stated_shapes import built_from
from ports.frameworks.keras.training.shared_layers import SharedLayers, StepEmitter
from ports.frameworks.keras.training.taps import Cut, cut_out_the_model
from ports.frameworks.keras.write_function import FunctionBody, give_outputs
from ports.frameworks.writing import Port
from ports.graph.core import walk
from ports.graph.objective import MAX_CONSTANT, Objective
from ports.graph.training import SetupPart, UnportableError
from ports.ops.in_training import TRAINING

TRAINER, WEIGHTS = "Trainer", "training_weights.npz"
MODEL = Name("model")
# Those of a `keras.Model` and of its helpers, besides a layer's.
MODEL_ATTRIBUTES = """
    around batch_loss compile compiled compute_loss compute_metrics distribute_strategy evaluate
    export fit get_layer history inputs layers loss loss_of model opened optimizer outputs predict
    save summary target_keys
"""


def write_trainer(objective: Objective, port: Port, folder: Path) -> tuple[tree.Class, Expression]:
    """Its class, and the code that makes it of `model`. The port learns of its own weights."""
    cut = cut_out_the_model(objective, port)
    shared = SharedLayers(port, objective.own_weights)
    plan = planned(cut.graph, functools.partial(_lower, cut, shared))
    own = OwnLayers(plan, port)
    steps = [_with_layer(step, shared, own) for step in plan.steps]
    if own.arrays:
        np.savez(folder / WEIGHTS, allow_pickle=False, **own.arrays)
    made = call(f"{TRAINER}.around", MODEL, *([HERE / WEIGHTS] if own.arrays else []))
    return _class(objective, cut, own, FunctionBody.of(plan, steps, {TRAINER})), made


def _lower(cut: Cut, shared: SharedLayers, plan: Plan) -> None:
    for value, order in zip(plan.graph.inputs, cut.orders, strict=True):
        plan.take(value, order)
    emit(plan, plan.graph.nodes, functools.partial(StepEmitter, shared=shared))  # type: ignore[arg-type]
    give_outputs(plan)
    del plan.outputs[1:]


@dataclass
class OwnLayers:
    """Those that the port lacks, which the constructor makes."""

    plan: Plan
    port: Port
    statements: list[tree.Statement] = field(default_factory=list)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    attributes: dict[Member, Expression] = field(default_factory=dict)

    def __post_init__(self) -> None:
        in_the_port = (path.partition(".")[0] for path in self.port.paths.values())
        taken = f"{classes.LAYER_ATTRIBUTES} {MODEL_ATTRIBUTES}".split()
        self.names = Namespace({*taken, *in_the_port})

    def of(self, step: Step, member: Member) -> Expression:
        if member not in self.attributes:
            self.attributes[member] = self._make(step, member)
        return self.attributes[member]

    def _make(self, step: Step, member: Member) -> Expression:
        wanted = member.name if member.tensors else short_name(member.kind)
        name = self.names.claim(identifier(wanted.removeprefix("held."), "layer"))
        layer, made = SELF.attribute(name), member.construction
        if member.is_bare:
            tensor = member.tensors[""]
            dtype = tree.omit_if_default(tensor.array.dtype.name, "float32")
            trainable = tree.omit_if_default(tensor.trainable, True)
            made = call("TorchParameter", tensor.array.shape, dtype, trainable=trainable)
        if member.tensors:
            made = tree.Call(made.function, (*made.arguments, tree.argument("name", name)))
        self.statements.append(Assign(layer, made))
        self.statements += (tree.substituted(line, {MEMBER: layer}) for line in member.epilogue)
        if shapes := [self.plan.specs[variable].shape for variable in built_from(step)]:
            self.statements.append(Evaluate(layer.method("build", *shapes)))
        for weight in (weight for tensor in member.tensors.values() for weight in tensor.sources):
            self.port.locations.pop(weight, None)  # of an earlier draft
        for place, tensor in enumerate(member.tensors.values()):
            self.port.keep(f"{name}/{place}", tensor)
            self.arrays[f"{name}/{place}"] = tensor.array
        return layer.attribute("value") if member.is_bare else layer


def _with_layer(step: Step, shared: SharedLayers, own: OwnLayers) -> Step:
    """With the code for its member, unless that is a small constant."""
    member, value = step.member, step.value
    if not member or (member.kind == BUFFER and member.tensors[""].array.size <= MAX_CONSTANT):
        return step
    if step.node and any(node.op.updates_in_training for node in walk([step.node])):
        if step.region_call:
            why = "its loss calls a layer with dropout or statistics inside a branch or a loop"
            raise UnportableError(why, SetupPart.LOSS)
        value = tree.rewritten(value, _in_the_mode)
    if shared.holds(member):
        value = shared.calling(member, value, step.node)
    else:
        value = tree.substituted(value, {MEMBER: own.of(step, member)})
    if member.is_bare:  # a bare variable lacks some of a tensor's operators
        return Step(step.target, call("ops.convert_to_tensor", value), step.origin)
    role = Role.LAYER if step.role in (Role.NORM, Role.NOISE) else step.role
    return Step(step.target, value, step.origin, None, role, step.node)


def _in_the_mode(code: tree.Code) -> tree.Call | None:
    if not (isinstance(code, tree.Call) and code.function == MEMBER):
        return None
    others = (argument for argument in code.arguments if argument.name != TRAINING.text)
    return tree.Call(MEMBER, (*others, tree.argument(TRAINING.text, TRAINING)))


def _class(objective: Objective, cut: Cut, own: OwnLayers, function: FunctionBody) -> tree.Class:
    body: list[tree.Statement] = []
    if (keys := tuple(target.key for target in objective.targets)) != (None,):
        body.append(Assign(Name("target_keys"), tree.expression(keys)))
    if constructor := _constructor(cut, own):
        body.append(constructor)
    if not cut.trains_the_model:
        about = "Only for metrics. The loss calls the layers in its own way."
        result = Return(SELF.method("model", Name("inputs")))
        parameters = tree.Parameter("self"), tree.Parameter("inputs")
        body.append(tree.Function("call", parameters, (result,), docstring=about))
    statements = function.body()
    names = [*function.input_names]
    given = [*cut.arguments]
    if any(TRAINING in statement.walk() for statement in statements):
        names.append(TRAINING.text)
        given.append(TRAINING)
    loss = Return(SELF.method("loss_of", *given))
    body.append(classes.method("batch_loss", ("x", "y", "y_pred", TRAINING.text), (loss,)))
    body.append(classes.method("loss_of", names, statements))
    base = Name("TorchFeatureTrainer" if cut.features else "TorchTrainer")
    return tree.Class(
        TRAINER, base, tuple(body), "The model, with the loss that it had in PyTorch."
    )


def _constructor(cut: Cut, own: OwnLayers) -> tree.Function | None:
    statements = [*own.statements]
    if cut.graph.has_sizes_that_follow_values:
        statements.append(
            tree.Comment("Sizes in the loss follow values, so it cannot be compiled.")
        )
        statements.append(Assign(SELF.attribute("supports_jit"), tree.Literal(False)))
    if not (statements or cut.features):
        return None
    given = MODEL, *([tree.expression(cut.features)] if cut.features else [])
    arguments = *(tree.argument("", item, positional=True) for item in given), classes.KWARGS
    first = Evaluate(tree.Call(call("super").attribute("__init__"), arguments))
    parameters = (
        tree.Parameter("self"),
        tree.Parameter(MODEL.text, Name("keras.Model")),
        tree.Parameter("**kwargs", Name("Any")),
    )
    return tree.Function("__init__", parameters, (first, *statements), tree.NONE)
