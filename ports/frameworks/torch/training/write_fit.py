"""`train_step`, `evaluate` and `fit` of a PyTorch port's `training.py`.

Where only one loss is logged they are plain loops. Otherwise they keep their logs in `Metrics`.
"""

from collections.abc import Iterator

from ports.codegen.tree import (
    NONE,
    Assign,
    Break,
    Comprehension,
    Conditional,
    DictComprehension,
    Evaluate,
    Expression,
    For,
    FormattedString,
    Function,
    If,
    Literal,
    Name,
    Parameter,
    Return,
    Starred,
    Statement,
    Tuple,
    call,
    expression,
    operation,
)
from ports.frameworks.torch.training.write_losses import class_weights, supplied
from ports.frameworks.torch.training.write_metrics import (
    BATCH_PARAMETERS,
    METRICS,
    batch_size,
    by_keyword,
    needs_outputs,
    passed,
)
from ports.frameworks.torch.training.write_optimizer import end_of_fit
from ports.frameworks.torch.training.write_precision import update
from ports.graph.core import Graph
from ports.graph.training import Setup, SetupPart

MODEL, OPTIMIZER, BATCHES, BATCH = Name("model"), Name("optimizer"), Name("batches"), Name("batch")
EPOCH, EPOCHS, VALIDATION = Name("epoch"), Name("epochs"), Name("validation")
LOGS, HISTORY, STEPS, B = Name("logs"), Name("history"), Name("steps"), Name("b")
CALLBACK, CALLBACKS = Name("callback"), Name("callbacks")
NAME, VALUE = Name("name"), Name("x")


class FitWriter:
    def __init__(self, setup: Setup, graph: Graph) -> None:
        self.setup, self.graph = setup, graph
        self.has_stock_step = setup.has_stock_step
        self.evaluates = self.has_stock_step and setup.fit.evaluates
        self.loss = [Parameter(each.name) for each in supplied(setup)]
        takes_targets = bool(self.loss) or any(setup.terms)
        logs_more = needs_outputs(setup) or bool(setup.fit.callbacks)
        self.is_plain = self.has_stock_step and takes_targets and not logs_more

    def train_step(self) -> Function:
        total = Name("total" if self.loss else "loss")
        batch = [Name(each.name) for each in BATCH_PARAMETERS]
        parameters = [Parameter("model"), Parameter("optimizer"), *BATCH_PARAMETERS]
        computed: Expression = call("compute_loss", MODEL, *batch, **passed(self.loss))
        forward: Statement = Assign(total, computed)
        if not self.is_plain:
            parameters.append(Parameter("metrics", default=NONE))
            logged = call("logged_loss", METRICS, MODEL, *batch, **passed(self.loss))
            forward = If(operation("is", METRICS, NONE), (forward,), (Assign(total, logged),))
        body = (
            If(operation("not", MODEL.attribute("training")), (Evaluate(MODEL.method("train")),)),
            Evaluate(OPTIMIZER.method("zero_grad")),
            forward,
            *update(OPTIMIZER, total, self.setup),
            Return(total.method("detach")),
        )
        about = "One update. Gives the loss before it."
        return Function("train_step", (*parameters, *by_keyword(self.loss)), body, None, about)

    def evaluate(self) -> Function:
        options = passed(self.loss) | {each.name: Tuple(()) for each in class_weights(self.setup)}
        if self.is_plain:
            loss = call("compute_loss", MODEL, Starred(B), **options)
            body = [self._losses(loss), Return(expression({"loss": _mean_loss()}))]
        else:
            body = [*self._logging(call("logged_loss", METRICS, MODEL, _parts(), **options))]
            body.append(Return(METRICS.method("result")))
        return Function(
            "evaluate",
            (Parameter("model"), Parameter("batches"), *by_keyword(self.loss)),
            (Evaluate(MODEL.method("eval")), *body),
            docstring="What Keras's `evaluate` gives with `return_dict=True`.",
            decorators=(call("torch.no_grad"),),
        )

    def fit(self) -> Function:
        missing = self.setup.missing
        optional = [Parameter("epochs", default=Literal(1))]
        required = [Parameter("train_step")] if SetupPart.STEP in missing else [*self.loss]
        body: list[Statement] = []
        if SetupPart.OPTIMIZER in missing:
            required.append(Parameter("optimizer"))
        else:
            optional.append(Parameter("optimizer", default=NONE))
            rate = [Parameter("lr")] if SetupPart.SCHEDULE in missing else []
            required += rate
            made = call("make_optimizer", MODEL, **passed(rate))
            body.append(Assign(OPTIMIZER, operation("or", OPTIMIZER, made)))
        optional.append(Parameter("validation" if self.evaluates else "validate", default=NONE))
        if self.setup.fit.callbacks:
            optional.append(Parameter("callbacks", default=NONE))
            unless_given = call("make_callbacks"), operation("is", CALLBACKS, NONE), CALLBACKS
            body.append(Assign(CALLBACKS, Conditional(*unless_given)))
        optional.append(Parameter("verbose", default=Literal(True)))
        epoch = (
            *self._notify("on_epoch_begin", EPOCH),
            *self._train(),
            *self._validate(),
            *self._notify("on_epoch_end", EPOCH, LOGS),
            *self._record(),
            *self._stop(),
        )
        body += [
            *self._notify("on_train_begin", MODEL, OPTIMIZER),
            Assign(HISTORY, expression({})),
            For(EPOCH, call("range", EPOCHS), epoch),
            *end_of_fit(self.setup),
            *self._notify("on_train_end"),
            Evaluate(MODEL.method("eval")),
            Return(HISTORY),
        ]
        about = "Train on the batches. Gives each epoch's logs, in a list for each name."
        if SetupPart.STEP in missing:
            about += "\n\n`train_step(model, optimizer, *batch)` gives a loss or a dict of logs."
        if not self.evaluates:
            about += "\n\n`validate(model)` gives a dict of logs, such as the loss."
        parameters = Parameter("model"), Parameter("batches"), *optional, *by_keyword(required)
        return Function("fit", parameters, tuple(body), None, about)

    def _train(self) -> Iterator[Statement]:
        """One epoch, which leaves its logs."""
        options = passed(self.loss)
        if self.is_plain:
            yield self._losses(call("train_step", MODEL, OPTIMIZER, Starred(B), **options))
            yield Assign(LOGS, expression({"loss": _mean_loss()}))
            return
        if self.has_stock_step:
            step: Expression = call(
                "train_step", MODEL, OPTIMIZER, _parts(), metrics=METRICS, **options
            )
        else:
            step = METRICS.method("average", call("train_step", MODEL, OPTIMIZER, _parts()))
        yield from self._logging(step, *self._notify("on_batch_end", METRICS), *self._stop())
        yield Assign(LOGS, METRICS.method("result"))

    def _validate(self) -> Iterator[Statement]:
        given, found = Name("validate"), call("validate", MODEL)
        if self.evaluates:
            given, found = VALIDATION, call("evaluate", MODEL, VALIDATION, **passed(self.loss))
        entered = Assign(LOGS["val_loss"], found["loss"])
        if not self.is_plain:
            name = FormattedString((Literal("val_"), NAME))
            logs = DictComprehension(name, VALUE, Tuple((NAME, VALUE)), found.method("items"))
            entered = Assign(LOGS, logs, "|")
        yield If(operation("is not", given, NONE), (entered,))

    def _record(self) -> Iterator[Statement]:
        longer = expression([Starred(HISTORY.method("get", NAME, [])), VALUE])
        items = Tuple((NAME, VALUE)), LOGS.method("items")
        yield Assign(HISTORY, DictComprehension(NAME, longer, *items))
        title = FormattedString((Literal("Epoch "), EPOCH + 1, Literal("/"), EPOCHS))
        shown = (
            call("print", title, LOGS) if self.is_plain else call("show_epoch", EPOCH, EPOCHS, LOGS)
        )
        yield If(Name("verbose"), (Evaluate(shown),))

    def _losses(self, loss: Expression) -> Statement:
        """Each batch's, with its size."""
        entry = Tuple((loss.method("item"), batch_size(B[0], self.graph)))
        return Assign(STEPS, Comprehension(entry, B, BATCHES))

    def _logging(self, step: Expression, *after: Statement) -> Iterator[Statement]:
        has_metrics = self.has_stock_step and self.setup.fit.metrics
        yield Assign(METRICS, call("make_metrics" if has_metrics else "Metrics"))
        yield For(BATCH, BATCHES, (Evaluate(step), *after))

    def _notify(self, hook: str, *arguments: Expression) -> Iterator[Statement]:
        if self.setup.fit.callbacks:
            yield For(CALLBACK, CALLBACKS, (Evaluate(CALLBACK.method(hook, *arguments)),))

    def _stop(self) -> Iterator[Statement]:
        if self.setup.fit.callbacks:
            stops = Comprehension(CALLBACK.attribute("stop"), CALLBACK, CALLBACKS, is_list=False)
            yield If(call("any", stops), (Break(),))


def _parts() -> Expression:
    return Starred(call("batch_parts", BATCH))


def _mean_loss() -> Expression:
    x, n = Name("x"), Name("n")
    total = Comprehension(x * n, Tuple((x, n)), STEPS, is_list=False)
    count = Comprehension(n, Tuple((Name("_"), n)), STEPS, is_list=False)
    return call("sum", total) / call("sum", count)
