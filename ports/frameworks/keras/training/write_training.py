"""A PyTorch setup as the `training.py` of a Keras port."""

from pathlib import Path

from ports.codegen.tree import (
    NONE,
    Assign,
    Evaluate,
    Function,
    If,
    Literal,
    Name,
    Parameter,
    Return,
    Statement,
    call,
    operation,
)
from ports.frameworks import writing
from ports.frameworks.keras.source_file import source_file
from ports.frameworks.keras.training import write_schedules
from ports.frameworks.keras.training.write_losses import write_loss
from ports.frameworks.keras.training.write_optimizer import (
    LR,
    MODEL,
    OPTIMIZER,
    RESUME,
    OptimizerWriter,
)
from ports.graph.groups import Group, groups_of
from ports.graph.training import Setup, SetupPart

ANY = Name("Any")


def write_training(setup: Setup, port: writing.Port, folder: Path) -> None:
    groups = [] if SetupPart.OPTIMIZER in setup.missing else groups_of(setup)
    loss = write_loss(setup, port, folder)
    code: list[Statement] = []
    body, after_compiling = [*loss.preparing], []
    if groups:
        writer = OptimizerWriter(groups, port)
        if writer.has_state:
            writer.save_state(folder)
        body += writer.statements()
        after_compiling = write_schedules.following_epochs(groups, writer.schedules)
        code += writer.schedules.classes.values()
    else:
        set_rate = Assign(OPTIMIZER.attribute("learning_rate"), LR)
        body.append(If(operation("is not", LR, NONE), (set_rate,)))
    code += loss.definitions
    body += *loss.compiling, *after_compiling
    if any(group.plateau for group in groups):
        code.append(plateaus := write_schedules.plateau_function(groups))
        body.append(Evaluate(call(plateaus.name, MODEL, RESUME, write_schedules.MONITOR)))
    parameters, about = _parameters(setup, groups), _about(setup, groups)
    body.append(Return(MODEL))
    code.append(Function("compile_model", parameters, tuple(body), Name("keras.Model"), about))
    title = "The loss and the optimizer that the model in model.py had in PyTorch."
    source_file("Training").write(folder / "training.py", title, code)


def _parameters(setup: Setup, groups: list[Group]) -> tuple[Parameter, ...]:
    """Each part that is missing is required, by keyword."""
    usual = [
        Parameter("model", Name("keras.Model")),
        Parameter("resume", Name("bool"), Literal(True)),
    ]
    required = [] if setup.has_loss else [Parameter("loss", ANY)]
    if not groups:
        required.append(Parameter("optimizer", Name("keras.optimizers.Optimizer")))
    if any(group.lacks_schedule for group in groups):
        is_by_name = len({group.owner for group in groups}) > 1
        required.append(Parameter("lr", Name("dict")[Name("str"), ANY] if is_by_name else ANY))
    else:
        usual.append(Parameter("lr", ANY, NONE))
    if any(group.plateau for group in groups):
        usual.append(write_schedules.monitor_parameter(groups))
    if required:
        usual += Parameter("*"), *required
    return *usual, Parameter("**options", ANY)


def _about(setup: Setup, groups: list[Group]) -> str:
    carried = ["loss"] if setup.has_loss else []
    carried += dict.fromkeys(group.kind for group in groups)
    about = f"PyTorch's {' and '.join(carried)}"
    if groups:
        about += f", at step {groups[0].step:,}"
    about += ". `options`, such as metrics, go to `compile`."
    notes = []
    if len({group.owner for group in groups}) < len(groups):
        notes.append("`lr` is the largest rate, and the other groups keep their ratios to it.")
    if len({group.owner for group in groups}) > 1:
        notes.append("`lr` is for every optimizer, or a dict by their names.")
    lacking = {g.schedule.name: g.position for g in groups if g.schedule and g.lacks_schedule}
    for name, position in lacking.items():
        notes.append(
            f"Pass a schedule as `lr`, in place of {name}. It resumes at step {position:,}."
        )
    return "\n\n".join([about, "\n".join(notes)] if notes else [about])
