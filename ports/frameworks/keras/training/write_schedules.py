"""A PyTorch scheduler, as a class or a callback in a Keras port's `training.py`."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ports.codegen.names import Namespace
from ports.codegen.tree import (
    NONE,
    SELF,
    Assign,
    Call,
    Class,
    Conditional,
    Expression,
    Function,
    If,
    Literal,
    Name,
    Parameter,
    Return,
    Statement,
    Tuple,
    call,
    expression,
    omit_if_default,
    operation,
)
from ports.graph.groups import Group, Plateau, Scheduler
from ports.graph.step_formulas import STEP, Number, StepFormula, is_whole

ANY, MODEL, RESUME, MONITOR = Name("Any"), Name("model"), Name("resume"), Name("monitor")
WHOLE_STEP, T = Name("step"), Name("t")  # the scheduler's own count, as an integer and a float
PLATEAU_FUNCTION = "reduce_on_plateau"


@dataclass
class ScheduleClasses:
    """Groups whose schedules differ only in their arguments share a class."""

    classes: dict[object, Class] = field(default_factory=dict)

    def instance(self, scheduler: Scheduler, unit: str = "step") -> Call:
        key = scheduler.rate, scheduler.momentum, scheduler.name
        if key not in self.classes:
            name = f"Schedule{len(self.classes) + 1}" if self.classes else "Schedule"
            self.classes[key] = _class(scheduler, name, unit)
        return call(self.classes[key].name, **scheduler.settings)


def _class(scheduler: Scheduler, name: str, unit: str) -> Class:
    self, methods = Parameter("self"), list[Function]()
    own = {argument: SELF.attribute(argument) for argument in scheduler.settings}
    if own:
        parameters = (Parameter(argument, Name("float")) for argument in own)
        keep = tuple(Assign(attribute, Name(argument)) for argument, attribute in own.items())
        methods.append(Function("__init__", (self, *parameters), keep, NONE))
    for method, formula in (("__call__", scheduler.rate), ("momentum", scheduler.momentum)):
        if formula is not None:
            body = _body(formula, scheduler.every)
            methods.append(Function(method, (self, Parameter("step", ANY)), body, ANY))
    config = Name("dict")[Name("str"), ANY]
    methods.append(Function("get_config", (self,), (Return(expression(own)),), config))
    period = f"{scheduler.every} steps" if scheduler.every > 1 else unit
    about = f"PyTorch's {scheduler.name}, which moves on after every {period}."
    base = Name("keras.optimizers.schedules.LearningRateSchedule")
    return Class(name, base, tuple(methods), about)


def _body(formula: Number, every: int = 1) -> tuple[Statement, ...]:
    writer = FormulaWriter(formula)
    if every > 1:
        writer.lines.append(Assign(WHOLE_STEP, WHOLE_STEP // every))
    result = writer.code(formula)
    if not isinstance(formula, StepFormula):
        result = call("ops.convert_to_tensor", result, "float32")
    return *writer.lines, Return(result)


class FormulaWriter:
    """A part that is used twice gets a variable."""

    def __init__(self, formula: Number) -> None:
        self.lines: list[Statement] = []
        self.names, self.named = Namespace(set()), dict[Number, Expression]()
        self.uses = Counter[Number]()
        self._count(formula)

    def _count(self, x: Number) -> None:
        self.uses[x] += 1
        if isinstance(x, StepFormula) and self.uses[x] == 1:
            for operand in x.operands:
                self._count(operand)

    def code(self, x: Number) -> Expression:
        """In float32."""
        if not isinstance(x, StepFormula):
            return expression(x)
        if x.op == "argument":
            return SELF.attribute(x.name)
        if x not in self.named:
            code = self._computed(x)
            if x != STEP and (self.uses[x] == 1 or x.op == "<"):
                return code
            self.named[x] = T if x == STEP else Name(self.names.claim("x"))
            self.lines.append(Assign(self.named[x], code))
        return self.named[x]

    def _float(self, x: Number) -> Expression:
        return self.code(x if isinstance(x, StepFormula) else float(x))

    def _computed(self, x: StepFormula) -> Expression:
        subject: tuple[Any, ...] = x.op, *x.operands
        match subject:
            case ("step",) | ("//" | "%", _, _) if is_whole(x):
                return call("ops.cast", _whole(x), "float32")
            case "sum", last:
                name = self.names.claim("log_factor")
                self.lines.append(Function(name, (Parameter("step", ANY),), _body(x.term), ANY))
                return call("running_sum", Name(name), _whole(last))
            case "**", float(base), power if base > 0 and float(np.float32(base)) != base:
                # In float32 the base would be rounded, and its error would grow with the step.
                return call("ops.exp", self.code(power) * call("math.log", base))
            case "*", factor, other if factor == math.pi:
                return Name("math.pi") * self.code(other)
            case "//" | "%" | "+" | "-" | "*" | "/" | "**" | "<", a, b:
                return operation(x.op, self.code(a), self.code(b))
            case "negative", a:
                return -self.code(a)
        return call(f"ops.{x.op}", *map(self._float, x.operands))


def _whole(x: Number) -> Expression:
    if not isinstance(x, StepFormula):
        return expression(x)
    return WHOLE_STEP if x == STEP else operation(x.op, *map(_whole, x.operands))


def following_epochs(groups: list[Group], classes: ScheduleClasses) -> list[Statement]:
    """Unless the user gives another rate."""
    schedules = {
        place: classes.instance(group.by_epochs, "epoch")
        for place, group in enumerate(groups)
        if group.by_epochs
    }
    if not schedules:
        return []
    epoch = groups[0].epoch and Conditional(Literal(groups[0].epoch), RESUME, Literal(0))
    callback = call("EpochScheduler", MODEL, schedules, epoch=omit_if_default(epoch, 0))
    made = Conditional(expression([callback]), operation("is", Name("lr"), NONE), expression([]))
    return [Assign(Name("callbacks"), made), _fit_with(Name("callbacks"))]


def _fit_with(callbacks: object) -> Statement:
    fit = call("functools.partial", Name("fit_with"), MODEL, callbacks)
    return Assign(MODEL.attribute("fit"), fit)


def monitor_parameter(groups: list[Group]) -> Parameter:
    monitor = next(group.plateau.monitor for group in groups if group.plateau)
    return Parameter(MONITOR.text, Name("str"), Literal(monitor))


def plateau_function(groups: list[Group]) -> Function:
    """It adds a callback for each optimizer that has one."""
    by_owner: dict[str, dict[int, Plateau]] = {}
    for place, group in enumerate(groups):
        if group.plateau:
            by_owner.setdefault(group.owner, {})[place] = group.plateau
    body, names, callbacks = list[Statement](), Namespace(set()), []
    for plateaus in by_owner.values():
        callbacks.append(callback := Name(names.claim("plateau")))
        first = next(iter(plateaus.values()))
        lowest = {place: each.min_lr for place, each in plateaus.items()}
        body.append(Assign(callback, call("TorchPlateau", MONITOR, lowest, **first.settings)))
        if first.progress:
            counters = Tuple(tuple(map(callback.attribute, ("best", "bad_epochs", "cooling"))))
            body.append(If(RESUME, (Assign(counters, expression(first.progress)),)))
    parameters = (
        Parameter("model", Name("keras.Model")),
        Parameter("resume", Name("bool"), Literal(False)),
        monitor_parameter(groups),
    )
    about = "Give `model.fit` PyTorch's ReduceLROnPlateau. A model that is reloaded needs it again."
    return Function(PLATEAU_FUNCTION, parameters, (*body, _fit_with(callbacks)), NONE, about)
