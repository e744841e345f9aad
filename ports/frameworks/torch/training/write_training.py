"""A Keras setup as the `training.py` of a PyTorch port."""

from pathlib import Path

from ports.codegen.tree import (
    NONE,
    Assign,
    Comprehension,
    Evaluate,
    For,
    Function,
    If,
    Literal,
    Name,
    Parameter,
    Return,
    Tuple,
    call,
    expression,
    operation,
)
from ports.frameworks import writing
from ports.frameworks.torch.source_file import source_file
from ports.frameworks.torch.training.write_losses import inputs_in_order, loss_functions
from ports.frameworks.torch.training.write_optimizer import write_optimizers
from ports.graph.core import Graph
from ports.graph.training import Setup, UnportableError

MODEL, OPTIMIZER = Name("model"), Name("optimizer")
INPUTS, TARGETS, ANY = Name("inputs"), Name("targets"), Name("Any")


def write_training(setup: Setup, port: writing.Port, folder: Path) -> None:
    if setup.missing:
        raise UnportableError(next(iter(setup.missing.values())))
    functions = [
        *write_optimizers(setup, port, folder),
        *loss_functions(setup, port),
        _train_step(),
        _fit(port.plan.graph),
    ]
    about = "The loss and the optimizer that the model in model.py had in Keras."
    source_file().write(folder / "training.py", about, functions)


def _train_step() -> Function:
    loss = Name("loss")
    parameters = (
        Parameter("model", Name("nn.Module")),
        Parameter("optimizer", Name("torch.optim.Optimizer")),
        Parameter("inputs", ANY),
        Parameter("targets", ANY),
    )
    body = (
        If(operation("not", MODEL.attribute("training")), (Evaluate(MODEL.method("train")),)),
        Evaluate(OPTIMIZER.method("zero_grad")),
        Assign(loss, call("compute_loss", MODEL, INPUTS, TARGETS)),
        Evaluate(loss.method("backward")),
        Evaluate(OPTIMIZER.method("step")),
        Return(loss.method("detach")),
    )
    about = "One update. Gives the loss before it."
    return Function("train_step", parameters, body, Name("torch.Tensor"), about)


def _fit(graph: Graph) -> Function:
    history, losses, sizes = Name("history"), Name("losses"), Name("sizes")
    loss, size = Name("loss"), Name("size")
    batch = (
        *inputs_in_order(graph),
        Assign(loss, call("train_step", MODEL, OPTIMIZER, INPUTS, TARGETS)),
        Evaluate(losses.method("append", call("float", loss))),
        Evaluate(sizes.method("append", call("len", INPUTS[0] if graph.inputs[1:] else INPUTS))),
    )
    totals = Comprehension(
        loss * size, Tuple((loss, size)), call("zip", losses, sizes), is_list=False
    )
    epoch = (
        Assign(Tuple((losses, sizes)), expression(([], []))),
        For(Tuple((INPUTS, TARGETS)), Name("batches"), batch),
        Evaluate(history.method("append", call("sum", totals) / call("sum", sizes))),
    )
    body = (
        Assign(OPTIMIZER, operation("or", OPTIMIZER, call("make_optimizer", MODEL))),
        Assign(history, expression([])),
        For(Name("_"), call("range", Name("epochs")), epoch),
        Evaluate(MODEL.method("eval")),
        Return(history),
    )
    parameters = (
        Parameter("model", Name("nn.Module")),
        Parameter("batches", Name("Iterable")[ANY]),
        Parameter("epochs", Name("int"), Literal(1)),
        Parameter("optimizer", ANY, NONE),
    )
    about = "Train on pairs of inputs and targets. Gives each epoch's mean loss."
    return Function("fit", parameters, body, Name("list")[Name("float")], about)
