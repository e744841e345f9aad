"""A PyTorch setup as the `training.py` of a Keras port."""

from pathlib import Path

from ports.codegen.printer import printed
from ports.codegen.tree import Class, Evaluate, Function, Name, Parameter, Return
from ports.frameworks import helpers, writing
from ports.frameworks.keras.write import IMPORTS, registered
from ports.frameworks.keras.write_losses import compile_call, targets_taken
from ports.frameworks.keras.write_optimizer import make_optimizer, save_state
from ports.frameworks.keras.write_schedules import schedule_class
from ports.graph.training import Setup


def write_training(setup: Setup, port: writing.Port, folder: Path) -> None:
    optimizer = setup.optimizer
    if optimizer.has_state:
        save_state(optimizer, port, folder)
    classes = [schedule_class(optimizer.schedule)] if optimizer.schedule else []
    _write_file(folder / "training.py", classes, _compile_model(setup, port))


def _write_file(path: Path, classes: list[Class], function: Function) -> None:
    """The classes are registered with Keras as the helpers are, so that a saved model loads."""
    code = printed(function)
    definitions = helpers.available("keras_ref", IMPORTS | {"math": "import math"}, [])
    definitions["HERE"] = helpers.Definition("HERE = Path(__file__).resolve().parent")
    definitions |= {each.name: helpers.Definition(printed(each)) for each in classes}
    imports, used = helpers.preamble(code, definitions)
    title = '"""The loss and the optimizer that the model in model.py had in PyTorch."""'
    parts = [title, "\n".join(imports), *registered(used, "Training"), code]
    writing.write_source(path, "\n\n".join(parts))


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
