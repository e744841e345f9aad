"""A Keras optimizer as a record."""

import dataclasses
import functools
from typing import Any

import numpy as np

from ports.frameworks.keras.function_graph import read_function
from ports.frameworks.keras.layers import is_stock
from ports.frameworks.keras.run import Source
from ports.frameworks.keras.training.optimizer import (
    SCHEDULES,
    STAND_IN_RATE,
    Running,
    config_of,
    counter_of,
    decays,
    is_legacy,
    rate_at,
    read_schedule,
    schedule_of,
)
from ports.graph.core import Value, Weight
from ports.graph.optimizers import (
    ACCUMULATED,
    AVERAGE,
    BY_KERAS_CLASS,
    SPECS,
    Averaging,
    Clipping,
    ClippingKind,
    Dialect,
    Optimizer,
    OptimizerKind,
    Schedule,
    ScheduleKind,
    Slot,
)
from ports.graph.training import Setup, SetupPart, UnportableError, rounded

UNPORTED = ("adaptive_epsilon", "loss_scale_factor")


def enter(
    setup: Setup, name: str, source: Source, optimizer: Any, variables: dict[Weight, Any]
) -> None:
    """Add it to the setup, or enter there what of it is missing. It trains `variables`."""
    with setup.trying(SetupPart.OPTIMIZER):
        record = setup.optimizers[name] = describe(optimizer, variables)
        if record.schedule and record.lacks_schedule:
            with setup.trying(SetupPart.SCHEDULE):
                record.schedule = _traced(record.schedule, source, optimizer)


def describe(optimizer: Any, variables: dict[Weight, Any]) -> Optimizer:
    """A schedule that is not Keras's own is only named."""
    kind, dialect = _kind_and_dialect(optimizer)
    config = _portable_config(optimizer)
    names = [setting.name for setting in SPECS[kind].settings]
    settings = {name: rounded(config[name]) for name in names if name in config}
    record = Optimizer(kind, dialect, _first_rate(config["learning_rate"]), settings)
    record.accumulation = int(config.get("gradient_accumulation_steps") or 1)
    record.step, record.pending = divmod(int(counter_of(optimizer).numpy()), record.accumulation)
    record.averaging = _averaging(optimizer, config)
    record.loss_scale = vars(optimizer).get("ported_loss_scale")
    is_keras_3 = dialect is Dialect.KERAS and not hasattr(optimizer, "_index_dict")
    record.squares_lookups = is_keras_3 and not config.get("global_clipnorm")  # which sums them
    record.schedule = _schedule(optimizer, config, record)
    record.clipping = _clipping(config)
    if kind is OptimizerKind.NADAM:
        _read_nadam(optimizer, config, record)

    trained = {weight: variable for weight, variable in variables.items() if weight.trainable}
    record.weights = list(trained)
    record.running = Running(optimizer, list(trained.values()))
    if kind is OptimizerKind.MUON:
        record.orthogonalised = [
            w for w, v in trained.items() if not optimizer._should_use_adamw(v)
        ]
    if config.get("weight_decay") or settings.get("adam_weight_decay"):
        record.weight_decay = rounded(config["weight_decay"] or 0.0)
        record.undecayed = [w for w, v in trained.items() if not optimizer._use_weight_decay(v)]
    if record.calls or _has_state(optimizer):
        for place, slot in enumerate(_slots(record)):
            held = {w: _slot_variable(optimizer, v, slot, place) for w, v in trained.items()}
            record.slots[slot.name] = {
                w: np.array(v.numpy()) for w, v in held.items() if v is not None
            }
    return record


def _averaging(optimizer: Any, config: dict[str, Any]) -> Averaging | None:
    if not config.get("use_ema"):
        return None
    momentum, every = rounded([config["ema_momentum"], config["ema_overwrite_frequency"]])
    return Averaging(momentum, every, keeps_start=hasattr(optimizer, "_index_dict"))


def _slots(record: Optimizer) -> list[Slot]:
    slots = [s for s in record.spec.slots if s.needs is None or record.settings.get(s.needs.name)]
    if record.averaging:
        slots.append(Slot(AVERAGE, "_model_variables_moving_average", ""))
    if record.pending:
        slots.append(Slot(ACCUMULATED, "_accumulated_gradients", ""))
    return slots


def _kind_and_dialect(optimizer: Any) -> tuple[OptimizerKind, Dialect]:
    name = type(optimizer).__name__
    if why := getattr(optimizer, "unported", None):
        raise UnportableError(why)
    if name == "TorchAdam":  # of the reference runs
        return OptimizerKind.ADAM, Dialect.TORCH
    if name not in BY_KERAS_CLASS or not is_stock(type(optimizer)):
        raise UnportableError(f"the optimizer {name} has no port")
    return BY_KERAS_CLASS[name], Dialect.LEGACY if is_legacy(optimizer) else Dialect.KERAS


def _portable_config(optimizer: Any) -> dict[str, Any]:
    config = config_of(optimizer)
    for key in UNPORTED:
        if config.get(key):
            raise UnportableError(f"the optimizer's {key} has no port")
    return config


def _stock(schedule: Any) -> Schedule | None:
    name = type(schedule).__name__
    if name not in SCHEDULES or not is_stock(type(schedule)):
        return None
    return read_schedule({"class_name": name, "config": schedule.get_config()})


def _first_rate(rate: Any) -> float:
    if not callable(rate):
        return rounded(float(rate))
    if not (stock := _stock(rate)):
        return STAND_IN_RATE
    return stock.settings.get("initial_learning_rate", stock.settings.get("values", [0.0])[0])


def _schedule(optimizer: Any, config: dict[str, Any], record: Optimizer) -> Schedule | None:
    """The `decay` of old Keras is a schedule too. Nadam's is something else."""
    if callable(given := config["learning_rate"]):
        if not decays(optimizer) and (stock := _stock(given)):
            return stock
        name = getattr(given, "__name__", type(given).__name__)
        return Schedule(ScheduleKind.OTHER, {}, other_name=name)
    if not decays(optimizer):
        return None
    settings = {
        "initial_learning_rate": record.rate,
        "decay_steps": 1,
        "decay_rate": rounded(config["decay"]),
        "staircase": False,
    }
    return Schedule(ScheduleKind.INVERSE_TIME_DECAY, settings)


def _traced(named: Schedule, source: Source, optimizer: Any) -> Schedule:
    schedule = schedule_of(optimizer)
    if why := getattr(schedule, "unported", None):
        raise UnportableError(why)
    title, step = f"the schedule {named.name}", Value((), "int64", "step")
    function = functools.partial(rate_at, optimizer)
    written = getattr(schedule, "written", schedule.__call__)
    graph = read_function(source.keras, function, [step], title, written)
    return dataclasses.replace(named, kind=ScheduleKind.TRACED, function=graph)


def _clipping(config: dict[str, Any]) -> Clipping | None:
    for kind in ClippingKind:
        if limit := config.get(kind):
            return Clipping(kind, rounded(float(limit)))
    return None


def _read_nadam(optimizer: Any, config: dict[str, Any], record: Optimizer) -> None:
    """How fast its momentum rises, and the product of all its momenta so far."""
    if record.dialect is Dialect.LEGACY:
        record.settings["momentum_decay"] = rounded(config["decay"])
        record.momentum_product = float(optimizer._m_cache.numpy())
    else:
        record.settings["momentum_decay"] = 1.0
        record.momentum_product = float(optimizer._u_product.numpy())
    if hasattr(optimizer, "_u_product_counter") and record.momentum_product > 1e-6:
        record.caveat = (
            "In a compiled step, Keras 2's Nadam advances its bias correction once for each "
            "weight. The port does so once a step, which shows in the first dozen steps."
        )


def _has_state(optimizer: Any) -> bool:
    """Early versions saved some optimizers without a step count."""
    return is_legacy(optimizer) and any(np.ptp(slot) for slot in optimizer.get_weights())


def _slot_variable(optimizer: Any, variable: Any, slot: Slot, place: int) -> Any:
    """None where this weight has no such slot."""
    if is_legacy(optimizer):
        return optimizer.get_slot(variable, slot.legacy_name)
    if hasattr(optimizer, "_index_dict"):  # Keras 2
        index = optimizer._index_dict[optimizer._var_key(variable)]
    else:
        index = optimizer._get_variable_index(variable)
    for name in slot.keras_attribute, slot.keras_attribute.lstrip("_"):  # Keras 2's Lion has no _
        if by_weight := getattr(optimizer, name, None):
            return by_weight[index]
    return optimizer.slots[index][place]  # as our `TorchAdam` holds them
