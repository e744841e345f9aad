"""A Keras setup as the `training.py` of a PyTorch port."""

from pathlib import Path

from ports.codegen.tree import Function
from ports.frameworks import writing
from ports.frameworks.torch.source_file import source_file
from ports.frameworks.torch.training import write_step
from ports.frameworks.torch.training.write_callbacks import callback_functions
from ports.frameworks.torch.training.write_fit import FitWriter
from ports.frameworks.torch.training.write_losses import loss_functions, penalty_function
from ports.frameworks.torch.training.write_metrics import MetricsWriter, needs_outputs
from ports.frameworks.torch.training.write_optimizer import write_optimizers
from ports.graph.training import Setup, SetupPart


def write_training(setup: Setup, port: writing.Port, folder: Path) -> None:
    MetricsWriter(setup, port, set()).leave_out_unwritable()
    fit = FitWriter(setup, port.plan.graph)
    functions: list[Function] = write_optimizers(setup, port, folder)
    if setup.step and setup.step.is_whole:
        step = write_step.train_step(setup.step, port, setup.minds_unit_axis)
        functions += [*penalty_function(setup, port), step]
    elif SetupPart.STEP not in setup.missing:
        functions += loss_functions(setup, port, with_outputs=needs_outputs(setup))
        if not fit.is_plain:
            functions += MetricsWriter(setup, port, {each.name for each in functions}).functions()
        functions.append(fit.train_step())
        if fit.evaluates:
            functions.append(fit.evaluate())
    functions += callback_functions(setup.fit.callbacks, functions)
    about = "How the model in model.py was trained in Keras."
    source_file().write(folder / "training.py", about, [*functions, fit.fit()])
