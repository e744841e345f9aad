"""A PyTorch setup as the `training.py` of a Keras port."""

from pathlib import Path

from ports.codegen.tree import Evaluate, Function, Name, Parameter, Return
from ports.frameworks import writing
from ports.frameworks.keras.source_file import source_file
from ports.frameworks.keras.training.write_losses import compile_call, targets_taken
from ports.frameworks.keras.training.write_optimizer import make_optimizer, save_state
from ports.frameworks.keras.training.write_schedules import schedule_class
from ports.graph.training import Setup, UnportableError


def write_training(setup: Setup, port: writing.Port, folder: Path) -> None:
    if setup.missing:
        raise UnportableError(next(iter(setup.missing.values())))
    optimizer = setup.optimizer
    if optimizer.has_state:
        save_state(optimizer, port, folder)
    classes = [schedule_class(optimizer.schedule)] if optimizer.schedule else []
    about = "The loss and the optimizer that the model in model.py had in PyTorch."
    code = [*classes, _compile_model(setup, port)]
    source_file("Training").write(folder / "training.py", about, code)


def _compile_model(setup: Setup, port: writing.Port) -> Function:
    parameters = Parameter("model", Name("keras.Model")), Parameter("**options", Name("Any"))
    body = (
        *make_optimizer(setup.optimizer, port),
        *targets_taken(setup.terms),
        Evaluate(compile_call(setup.terms, port)),
        Return(Name("model")),
    )
    about = (
        f"PyTorch's loss and {setup.optimizer.kind}, at step {setup.optimizer.step:,}. "
        "`options`, such as metrics, go to `compile`."
    )
    return Function("compile_model", parameters, body, Name("keras.Model"), about)
