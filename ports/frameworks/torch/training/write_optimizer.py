"""A Keras optimizer, as `make_optimizer` of a PyTorch port's `training.py`, and its state."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from ports.codegen.names import Namespace, identifier
from ports.codegen.source_file import HERE
from ports.codegen.tree import (
    NONE,
    Assign,
    Call,
    Comprehension,
    Conditional,
    Dict,
    Evaluate,
    Expression,
    For,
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
from ports.frameworks import writing
from ports.frameworks.torch.training.parameters import (
    own_parameters,
    sparse_embeddings,
    stacked_and_joined,
    tensor_names,
    trained_by,
)
from ports.frameworks.torch.training.weight_layouts import unusual_layouts
from ports.frameworks.torch.training.write_constraints import constrain
from ports.frameworks.torch.training.write_schedules import learning_rate
from ports.graph.optimizers import Clipping, ClippingKind, Dialect, Optimizer, OptimizerKind
from ports.graph.training import Setup, SetupPart

STATE_FILE = "optimizer.safetensors"
MODEL, OPTIMIZER, RESUME, LR = Name("model"), Name("optimizer"), Name("resume"), Name("lr")
NAME, P, ANY = Name("name"), Name("p"), Name("Any")
OPTIMIZER_TYPE = Name("torch.optim.Optimizer")
AFTER_MOVING = "Make it after `model.to(device)`."
# The kinds that follow the squares of an embedding's lookups: by this function, or by themselves.
SQUARING = {
    OptimizerKind.ADAM: "sparse_adam",
    OptimizerKind.NADAM: "sparse_nadam",
    OptimizerKind.ADAGRAD: "sparse_adagrad",
    OptimizerKind.ADADELTA: "sparse_adadelta",
    OptimizerKind.RMSPROP: None,
    OptimizerKind.FTRL: None,
    OptimizerKind.LAMB: None,
    OptimizerKind.ADAFACTOR: None,
    OptimizerKind.MUON: None,
}


class Names(NamedTuple):
    """Those of one optimizer's functions, and what its keys in the file of state begin with."""

    maker: str = "make_optimizer"
    schedule: str = "learning_rate"
    prefix: str = ""


def _names(setup: Setup) -> dict[str, Names]:
    if len(setup.optimizers) == 1:
        return dict.fromkeys(setup.optimizers, Names())
    taken = Namespace({"optimizer"})
    stems = {name: taken.claim(identifier(name, "optimizer")) for name in setup.optimizers}
    return {name: Names(f"make_{stem}", f"{stem}_rate", f"{stem}/") for name, stem in stems.items()}


def write_optimizers(setup: Setup, port: writing.Port, folder: Path) -> list[Function]:
    """Saves their state, and gives `make_optimizer` after the functions that it calls."""
    if SetupPart.OPTIMIZER not in setup.missing:
        with setup.trying(SetupPart.OPTIMIZER):
            return _write(setup, port, folder)
    return []


def _write(setup: Setup, port: writing.Port, folder: Path) -> list[Function]:
    functions, state, names = [], dict[str, np.ndarray](), _names(setup)
    for name, record in setup.optimizers.items():
        if record.schedule and not record.lacks_schedule:
            schedule, record.schedule = record.schedule, record.schedule.as_missing()
            with setup.trying(SetupPart.SCHEDULE):
                functions.append(learning_rate(schedule, names[name].schedule))
                record.schedule, port.schedules[name] = schedule, names[name].schedule
        if _has_saved_state(record):
            state |= {names[name].prefix + key: x for key, x in _state(record, port).items()}
        functions.append(_make_one(record, names[name], setup, port))
    if state:
        save_file(state, folder / STATE_FILE)
    return [*functions, _make_all(setup, names)] if len(names) > 1 else functions


def end_of_fit(setup: Setup) -> list[Statement]:
    """Keras finalises only the optimizer that the model was compiled with."""
    record = setup.optimizers.get("optimizer")
    if SetupPart.OPTIMIZER in setup.missing or not (record and record.averaging):
        return []
    compiled = OPTIMIZER["optimizer"] if len(setup.optimizers) > 1 else OPTIMIZER
    return [Evaluate(call("use_averages", compiled))]


def _parameters(rate_type: Expression, needs_rate: bool) -> tuple[Parameter, ...]:
    first = Parameter("model", Name("nn.Module")), Parameter("resume", Name("bool"), Literal(True))
    if needs_rate:
        return *first, Parameter("*"), Parameter("lr", rate_type)
    return *first, Parameter("lr", rate_type, NONE)


def _make_all(setup: Setup, names: dict[str, Names]) -> Function:
    rates, made = Name("rates"), {}
    for name, record in setup.optimizers.items():
        rate = rates[name] if record.lacks_schedule else rates.method("get", name)
        made[name] = call(names[name].maker, MODEL, RESUME, lr=rate)
    by_name = Conditional(
        LR, call("isinstance", LR, Name("dict")), call("dict.fromkeys", [*names], LR)
    )
    return Function(
        "make_optimizer",
        _parameters(ANY, any(record.lacks_schedule for record in setup.optimizers.values())),
        (Assign(rates, by_name), Return(expression(made))),
        Name("dict")[Name("str"), OPTIMIZER_TYPE],
        "Each optimizer by its name. `lr` is for all of them, or a dict by those names.",
    )


def _make_one(record: Optimizer, names: Names, setup: Setup, port: writing.Port) -> Function:
    made = _constructor(_as_torch_holds_it(record), port)
    hooks = [*_resuming(record, names, port), *_hooks(record, names, setup, port)]
    body = (Assign(OPTIMIZER, made), *hooks, Return(OPTIMIZER)) if hooks else (Return(made),)
    about = f"Keras's {record.kind}, at step {record.step:,}. {AFTER_MOVING}"
    if record.schedule:
        about += "\n\n`lr` is a number or a function of the step."
    rate_type = ANY if record.schedule else operation("|", Name("float"), NONE)
    parameters = _parameters(rate_type, record.lacks_schedule)
    return Function(names.maker, parameters, body, OPTIMIZER_TYPE, about)


def _has_saved_state(record: Optimizer) -> bool:
    return any(record.slots.values())


def _resuming(record: Optimizer, names: Names, port: writing.Port) -> Iterator[Statement]:
    """`restore` knows a trained parameter by its value, which a new one may share if it is flat."""
    tensors = port.as_ported({weight: weight.array for weight in trained_by(record, port)}).values()
    flat = [x for x in tensors if not np.ptp(x)]
    is_ambiguous = _has_saved_state(record) and any(x.size > 1 or x.item() in (0, 1) for x in flat)
    counts = record.schedule or record.averaging or record.loss_scale or record.accumulation > 1
    if (is_ambiguous or (record.calls and counts)) and len(flat) < len(tensors):
        yield Assign(RESUME, operation("and", RESUME, call("is_trained", MODEL, HERE)))
    if not _has_saved_state(record):
        return
    prefix = omit_if_default(names.prefix, "")
    restore = call("restore", OPTIMIZER, MODEL, HERE / STATE_FILE, prefix=prefix)
    body: list[Statement] = [Evaluate(restore)]
    if record.kind is OptimizerKind.SGD and record.has_momentum and _is_stock(record):
        state, ratio = Name("state"), expression(record.rate) / operation("or", LR, record.rate)
        rescale = Assign(state["momentum_buffer"], ratio, "*")
        body.append(For(state, OPTIMIZER.attribute("state").method("values"), (rescale,)))
    yield If(RESUME, tuple(body))


def _hooks(
    record: Optimizer, names: Names, setup: Setup, port: writing.Port
) -> Iterator[Statement]:
    """What Keras does around the update, in its order."""
    step = omit_if_default(_if_resumed(record.calls, 0), 0)
    if record.schedule:
        rate = LR if record.lacks_schedule else _unless_given(Name(names.schedule))
        yield Evaluate(call("schedule", OPTIMIZER, rate, step=step))
    if record.accumulation > 1:
        yield Evaluate(call("accumulate_gradients", OPTIMIZER, record.accumulation, step=step))
    squares = record.squares_lookups and record.kind in SQUARING
    embeddings = sparse_embeddings(record, setup, port) if squares or record.clipping else []
    if embeddings:
        port.separates_lookups = True
        yield Evaluate(call("separate_lookups", OPTIMIZER, embeddings))
    if record.clipping:
        yield Evaluate(_clip(record, record.clipping, port))
    if record.weight_decay and not _decays_by_itself(record):
        yield Evaluate(call("decay", OPTIMIZER, record.weight_decay, _decayed(record, port)))
    if embeddings:
        update = SQUARING[record.kind] if squares else None
        updates = [Name(update)] if update else []
        yield Evaluate(
            call("sum_lookups", OPTIMIZER, *updates, squares=omit_if_default(squares, True))
        )
    if averaging := record.averaging:
        options = {
            "overwrite_every": omit_if_default(averaging.overwrite_every, None),
            "step": step,
            "accumulation": omit_if_default(record.accumulation, 1),
            "keeps_start": omit_if_default(averaging.keeps_start, False),
        }
        yield Evaluate(call("average_weights", OPTIMIZER, averaging.momentum, **options))
    trained = trained_by(record, port)
    if constraints := {w: each for w, each in setup.constraints.items() if w in trained}:
        yield constrain(constraints, port)
        yield Evaluate(OPTIMIZER.method("register_step_post_hook", Name("constrain")))
    if scale := record.loss_scale:
        now, good_steps = _if_resumed(scale.scale, scale.first), _if_resumed(scale.good_steps, 0)
        yield Evaluate(
            call(
                "add_scaler", OPTIMIZER, now, scale.growth_interval, omit_if_default(good_steps, 0)
            )
        )


def _clip(record: Optimizer, clipping: Clipping, port: writing.Port) -> Expression:
    stacked, joined = stacked_and_joined(trained_by(record, port), port)
    if clipping.kind is not ClippingKind.NORM or not (stacked or joined):
        return call("clip", OPTIMIZER, *clipping)
    options = {"stacked": omit_if_default(stacked, {}), "joined": omit_if_default(joined, [])}
    return call("clip_each_weight", OPTIMIZER, clipping.limit, **options)


def _if_resumed(saved: float, fresh: float) -> Expression:
    if saved == fresh:
        return expression(fresh)
    return Conditional(expression(saved), RESUME, expression(fresh))


def _unless_given(rate: object) -> Expression:
    return Conditional(expression(rate), operation("is", LR, NONE), LR)


def _is_stock(record: Optimizer) -> bool:
    return record.spec.torch_is_exact(record)


def _decays_by_itself(record: Optimizer) -> bool:
    """Whether its class can shrink the weights as Keras does. Otherwise a hook does."""
    return record.kind is OptimizerKind.MUON or (
        record.spec.torch_can_decouple_decay and not record.undecayed
    )


def _decayed(record: Optimizer, port: writing.Port) -> Expression:
    own = own_parameters(record, port)
    if not (spared := tensor_names(record.undecayed, port)):
        return own
    decays = operation("not in", NAME, spared)
    items = MODEL.method("named_parameters")
    return Comprehension(P, Tuple((NAME, P)), items, is_list=False, condition=decays)


def _constructor(record: Optimizer, port: writing.Port) -> Call:
    spec = record.spec
    options = spec.torch_arguments(record.settings)
    if record.kind is OptimizerKind.MUON:
        spared = [MODEL.attribute(name) for name in tensor_names(record.undecayed, port)]
        options["weight_decay"] = omit_if_default(record.weight_decay, 0.0)
        options["undecayed"] = omit_if_default(spared, [])
    elif record.weight_decay and _decays_by_itself(record):
        options |= {"weight_decay": record.weight_decay, "decoupled_weight_decay": True}
    if spec.is_layerwise and (layouts := unusual_layouts(record, trained_by(record, port), port)):
        options["layouts"] = Dict(
            tuple(map(MODEL.attribute, layouts)), tuple(map(expression, layouts.values()))
        )
    name = f"torch.optim.{spec.torch_classes[0]}" if _is_stock(record) else f"Keras{record.kind}"
    rate = {} if record.schedule else {"lr": _unless_given(record.rate)}
    return call(name, own_parameters(record, port), **rate, **options)


def _as_torch_holds_it(record: Optimizer) -> Optimizer:
    """With the settings and slots at which the port's class takes the same steps."""
    settings, slots = dict(record.settings), dict(record.slots)

    def rescale(slot: str, factor: float, offset: float = 0.0) -> None:
        if slot in slots:
            slots[slot] = {weight: array * factor + offset for weight, array in slots[slot].items()}

    if record.is_plain_sgd:
        settings["nesterov"] = False  # which Keras ignores here, and PyTorch refuses
    elif record.kind is OptimizerKind.SGD:
        # From past steps to past gradients. KerasSGD divides by the rate itself, at each step.
        rescale("momentum_buffer", -1 / record.rate if _is_stock(record) else -1)
    elif record.kind is OptimizerKind.ADAGRAD and record.dialect is Dialect.KERAS:
        # Keras's epsilon is inside the root, where it is part of the sum.
        rescale("sum", 1, offset=settings["epsilon"])
        settings["initial_accumulator_value"] += settings["epsilon"]
        settings["epsilon"] = 0.0
    return dataclasses.replace(record, settings=settings, slots=slots)


def _state(record: Optimizer, port: writing.Port) -> dict[str, np.ndarray]:
    """Each tensor is under `parameter:slot`. PyTorch keeps the counters for each parameter too."""
    state = {}
    for slot, arrays in _as_torch_holds_it(record).slots.items():
        for name, array in port.as_ported(arrays).items():
            state[f"{name}:{slot}"] = array
    for name in tensor_names(trained_by(record, port), port):
        state[f"{name}:step"] = np.array(record.step, np.float32)
        if record.kind is OptimizerKind.NADAM:
            state[f"{name}:mu_product"] = np.array(record.momentum_product, np.float32)
    return state
