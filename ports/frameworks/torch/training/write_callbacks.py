"""Keras's callbacks, as `make_callbacks` of a PyTorch port's `training.py`."""

from ports.codegen.transcription import transcribed
from ports.codegen.tree import Function, Name, Return, call, expression
from ports.frameworks.torch.source_file import source_file
from ports.frameworks.torch.training.write_losses import TAKEN_NAMES
from ports.frameworks.torch.training.write_metrics import OWN_NAMES
from ports.graph.fit import Callback


def callback_functions(callbacks: list[Callback], others: list[Function]) -> list[Function]:
    """`make_callbacks`, after the schedules that it names. `others` are in the file too."""
    functions, made = list[Function](), []
    for callback in callbacks:
        schedule = []
        if callback.schedule:
            taken = {each.name for each in (*others, *functions)}
            taken.update(source_file().taken_names, TAKEN_NAMES, OWN_NAMES)
            functions += transcribed(callback.schedule, "epoch_rate", 2, taken)
            schedule = [Name(functions[-1].name)]
        made.append(call(callback.stock.name, *schedule, **callback.stock.options))
    maker = Function("make_callbacks", (), (Return(expression(made)),))
    return [*functions, maker] if made else []
