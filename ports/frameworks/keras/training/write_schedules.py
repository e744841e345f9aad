"""A PyTorch scheduler, as the class `Schedule` of a Keras port's `training.py`."""

from collections import Counter
from collections.abc import Callable

from ports.codegen.tree import (
    Assign,
    Body,
    Class,
    Comprehension,
    Expression,
    Function,
    Name,
    Parameter,
    Return,
    call,
    expression,
    operation,
)
from ports.graph.optimizers import Schedule, ScheduleKind

T = Name("t")  # the scheduler's own count of its steps
MAX_RESTARTS = 24  # periods that at least double outlast any count that float32 holds exactly


def schedule_class(schedule: Schedule) -> Class:
    position: Expression = Name("step")
    if schedule.start:
        position -= schedule.start
    if schedule.every > 1:
        position //= schedule.every
    count = Assign(T, call("ops.cast", position, "float32"))
    body = count, *BODIES[schedule.kind](**schedule.settings)

    self, anything = Parameter("self"), Name("Any")
    config = Name("dict")[Name("str"), anything]
    methods = (
        Function("__call__", (self, Parameter("step", anything)), body, anything),
        Function("get_config", (self,), (Return(expression({})),), config),
    )
    period = f"{schedule.every} steps" if schedule.every > 1 else "step"
    about = f"PyTorch's {schedule.kind}, which moves on after every {period}."
    return Class(
        "Schedule", Name("keras.optimizers.schedules.LearningRateSchedule"), methods, about
    )


def _step(rate: float, step_size: int, gamma: float) -> Body:
    return (Return(rate * expression(gamma) ** (T // step_size)),)


def _multi_step(rate: float, milestones: Counter[int], gamma: float) -> Body:
    m = Name("m")
    is_past = call("ops.cast", operation(">=", T, m), "float32")
    passed = Comprehension(is_past, m, expression(sorted(milestones.elements())), is_list=False)
    return (Return(rate * expression(gamma) ** call("sum", passed)),)


def _exponential(rate: float, gamma: float) -> Body:
    return (Return(rate * call("ops.exp", T * call("math.log", gamma))),)


def _annealed(rate: float, eta_min: float, elapsed: Expression, period: object) -> Return:
    end, cosine = expression(eta_min), call("ops.cos", Name("math.pi") * elapsed / period)
    return Return(end + (rate - end) * (1 + cosine) / 2)


def _cosine(rate: float, T_max: int, eta_min: float) -> Body:
    return (_annealed(rate, eta_min, T, T_max),)


def _warm_restarts(rate: float, T_0: int, T_mult: int, eta_min: float) -> Body:
    if T_mult == 1:
        return (_annealed(rate, eta_min, T % T_0, T_0),)
    lengths, start = Name("lengths"), Name("start")
    factors = expression([T_0]) + expression([T_mult]) * MAX_RESTARTS
    is_over = operation("<=", call("np.cumsum", lengths), T)
    return (
        Assign(lengths, call("np.cumprod", factors, dtype="float32")),
        Assign(start, call("ops.sum", call("ops.where", is_over, lengths, 0.0))),
        _annealed(rate, eta_min, T - start, start * (expression(T_mult) - 1) + T_0),
    )


def _linear(rate: float, start_factor: float, end_factor: float, total_iters: int) -> Body:
    done, start = Name("done"), expression(start_factor)
    return (
        Assign(done, call("ops.minimum", T / total_iters, 1.0)),
        Return(rate * (start + (end_factor - start) * done)),
    )


def _polynomial(rate: float, total_iters: int, power: float) -> Body:
    return (Return(rate * call("ops.maximum", 1 - T / total_iters, 0.0) ** power),)


# Each takes the first rate, and the arguments of PyTorch's class.
BODIES: dict[ScheduleKind, Callable[..., Body]] = {
    ScheduleKind.STEP_LR: _step,
    ScheduleKind.MULTI_STEP_LR: _multi_step,
    ScheduleKind.EXPONENTIAL_LR: _exponential,
    ScheduleKind.COSINE_ANNEALING_LR: _cosine,
    ScheduleKind.COSINE_ANNEALING_WARM_RESTARTS: _warm_restarts,
    ScheduleKind.LINEAR_LR: _linear,
    ScheduleKind.POLYNOMIAL_LR: _polynomial,
}
