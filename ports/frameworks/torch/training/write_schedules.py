"""A Keras schedule, as the function `learning_rate` of a PyTorch port's `training.py`."""

from collections.abc import Callable

from ports.codegen.names import identifier
from ports.codegen.tree import (
    Assign,
    Body,
    Code,
    Comprehension,
    Expression,
    Function,
    If,
    Name,
    Parameter,
    Return,
    Statement,
    While,
    call,
    expression,
    operation,
    rewritten,
)
from ports.frameworks.torch.write_function import write_function
from ports.graph.optimizers import Schedule, ScheduleKind

STEP, STEPS, LEFT, PI = Name("step"), Name("steps"), Name("left"), Name("math.pi")


def learning_rate(schedule: Schedule, name: str) -> Function:
    if schedule.function:
        written = write_function(schedule.function, name).code
        # It computes on a tensor, which divides by zero and rounds as Keras's does.
        first = Assign(STEP, call("torch.as_tensor", STEP))
        body: Body = (first, *(rewritten(line, _as_float) for line in written.body))
        about, step_type = f"Keras's {identifier(schedule.name, 'schedule')}.", Name("Any")
    else:
        body, about, step_type = BODIES[schedule.kind](**schedule.settings), "", Name("int")
    return Function(name, (Parameter("step", step_type),), body, Name("float"), about)


def _as_float(code: Code) -> Code | None:
    if isinstance(code, Function):  # a local one, whose results are not the rate
        return code
    return Return(call("float", code.value)) if isinstance(code, Return) else None


def _periods(decay_steps: float, staircase: bool) -> Expression:
    return STEP // decay_steps if staircase else STEP / decay_steps


def _down_to(alpha: float) -> Expression:
    """The share of the peak rate: one while all is left, and `alpha` at the end."""
    return alpha + (1 - expression(alpha)) * LEFT


def _exponential(
    initial_learning_rate: float, decay_steps: float, decay_rate: float, staircase: bool
) -> Body:
    decay = expression(decay_rate) ** _periods(decay_steps, staircase)
    return (Return(initial_learning_rate * decay),)


def _inverse_time(
    initial_learning_rate: float, decay_steps: float, decay_rate: float, staircase: bool
) -> Body:
    divisor = 1 + decay_rate * _periods(decay_steps, staircase)
    return (Return(expression(initial_learning_rate) / divisor),)


def _piecewise_constant(boundaries: list[float], values: list[float]) -> Body:
    boundary = Name("boundary")
    is_past = operation(">", STEP, boundary)
    passed = Comprehension(is_past, boundary, expression(boundaries), is_list=False)
    return (Return(expression(values)[call("sum", passed)]),)


def _polynomial(
    initial_learning_rate: float,
    decay_steps: float,
    end_learning_rate: float,
    power: float,
    cycle: bool,
) -> Body:
    steps, end = expression(decay_steps), expression(end_learning_rate)
    if cycle:
        steps *= call("max", call("math.ceil", STEP / decay_steps), 1)
    return (
        Assign(STEPS, steps),
        Assign(LEFT, call("max", 1 - STEP / STEPS, 0) ** power),
        Return(end + (initial_learning_rate - end) * LEFT),
    )


def _cosine(
    initial_learning_rate: float,
    decay_steps: float,
    alpha: float,
    warmup_target: float | None = None,
    warmup_steps: float = 0,
) -> Body:
    start = expression(initial_learning_rate)
    warmup: list[Statement] = []
    if warmup_target is None:
        peak, elapsed = start, expression(STEP)
    else:
        peak, elapsed = expression(warmup_target), STEP - warmup_steps
        rising = start + (peak - start) * STEP / warmup_steps
        warmup.append(If(operation("<", STEP, warmup_steps), (Return(rising),)))
    done = call("min", elapsed / decay_steps, 1)
    return (
        *warmup,
        Assign(LEFT, (1 + call("math.cos", PI * done)) / 2),
        Return(peak * _down_to(alpha)),
    )


def _cosine_restarts(
    initial_learning_rate: float, first_decay_steps: float, t_mul: float, m_mul: float, alpha: float
) -> Body:
    peak = Name("peak")
    restart = (Assign(STEP, STEPS, "-"), Assign(STEPS, expression(t_mul), "*"))
    return (
        Assign(expression((STEPS, peak)), expression((first_decay_steps, 1.0))),
        While(operation(">=", STEP, STEPS), (*restart, Assign(peak, expression(m_mul), "*"))),
        Assign(LEFT, peak * (1 + call("math.cos", PI * STEP / STEPS)) / 2),
        Return(initial_learning_rate * _down_to(alpha)),
    )


# Each takes the arguments of Keras's class.
BODIES: dict[ScheduleKind, Callable[..., Body]] = {
    ScheduleKind.EXPONENTIAL_DECAY: _exponential,
    ScheduleKind.INVERSE_TIME_DECAY: _inverse_time,
    ScheduleKind.PIECEWISE_CONSTANT_DECAY: _piecewise_constant,
    ScheduleKind.POLYNOMIAL_DECAY: _polynomial,
    ScheduleKind.COSINE_DECAY: _cosine,
    ScheduleKind.COSINE_DECAY_RESTARTS: _cosine_restarts,
}
