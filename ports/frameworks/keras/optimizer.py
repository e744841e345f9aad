"""A Keras optimizer of our own, in the state that was saved, and its record."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from ports.errors import ModelError, users_code
from ports.frameworks.keras import layers
from ports.frameworks.keras.losses import is_stock
from ports.frameworks.keras.run import Source
from ports.frameworks.opened import Compiled
from ports.graph.core import Weight
from ports.graph.training import Optimizer, Schedule, UnportableError, rounded

# For each kind and slot: the attribute that has it, and its name before Keras 2.11.
MEAN, SQUARE = ("_momentums", "m"), ("_velocities", "v")
SLOTS = {
    "SGD": {"momentum_buffer": ("momentums", "momentum")},
    "Adam": {"exp_avg": MEAN, "exp_avg_sq": SQUARE, "max_exp_avg_sq": ("_velocity_hats", "vhat")},
    "RMSprop": {
        "square_avg": ("_velocities", "rms"),
        "momentum_buffer": ("_momentums", "momentum"),
        "grad_avg": ("_average_gradients", "mg"),
    },
    "Adagrad": {"sum": ("_accumulators", "accumulator")},
    "Adadelta": {
        "square_avg": ("_accumulated_grads", "accum_grad"),
        "acc_delta": ("_accumulated_delta_vars", "accum_var"),
    },
    "Adamax": {"exp_avg": ("_m", "m"), "exp_inf": ("_u", "v")},
    "Nadam": {"exp_avg": MEAN, "exp_avg_sq": SQUARE},
}
NEEDS = {"max_exp_avg_sq": "amsgrad", "momentum_buffer": "momentum", "grad_avg": "centered"}
SETTINGS = ("beta_1", "beta_2", "epsilon", "amsgrad", "rho", "momentum", "nesterov", "centered")
CLIPS = ("clipnorm", "global_clipnorm", "clipvalue")
UNPORTED = ("use_ema", "gradient_accumulation_steps", "adaptive_epsilon", "loss_scale_factor")
SCHEDULES = (
    "ExponentialDecay", "PiecewiseConstantDecay", "PolynomialDecay", "InverseTimeDecay",
    "CosineDecay", "CosineDecayRestarts",
)  # fmt: skip


def copy_of(source: Source, compiled: Compiled) -> Any:
    """It has no state yet."""
    given = compiled.optimizer
    if isinstance(given, dict):
        return _from_file(source, given)
    with users_code():
        given = source.keras.optimizers.get(given)
        schedule = schedule_of(given)
        # A schedule need not have a config.
        with _with_rate(given, 0.0) if schedule else nullcontext():
            config = given.get_config()
        copied = _eager(type(given), config | {"learning_rate": schedule} if schedule else config)
    vars(copied).update(item for item in vars(given).items() if _is_setting(*item))
    if getattr(given, "built", False) and source.version == 3:
        spared = [v for v in source.model.trainable_weights if not given._use_weight_decay(v)]
        copied.exclude_from_weight_decay(spared)
    return copied


def _is_setting(name: str, value: Any) -> bool:
    """Whether a copy needs this attribute, which the config may lack."""
    if name.startswith("_exclude_from_weight") or name == "gradient_transformers":
        return True
    return (
        isinstance(value, int | float) and name[0] != "_" and name not in ("built", "jit_compile")
    )


def _from_file(source: Source, saved: dict[str, Any]) -> Any:
    """Only by known names, so that nothing in a file is imported or run."""
    name, config = saved["class_name"].rpartition(">")[2], dict(saved["config"])
    optimizers = source.keras.optimizers
    legacy = source.version == 2 and "jit_compile" not in config
    kind = getattr(optimizers.legacy if legacy else optimizers, name, None)
    if name.replace("AdamW", "Adam") not in SLOTS or kind is None or not is_stock(saved):
        raise UnportableError(f"the optimizer {name} has no port")
    if isinstance(rate := config.get("learning_rate"), dict):
        schedule = _schedule(rate)
        config["learning_rate"] = getattr(optimizers.schedules, schedule.kind)(**schedule.settings)
    if name == "Adagrad":
        config.setdefault("initial_accumulator_value", 0.0)  # as before Keras 2.3
    with users_code():
        return _eager(kind, config)


def _eager(kind: Any, config: dict[str, Any]) -> Any:
    return kind.from_config(config | ({"jit_compile": False} if "jit_compile" in config else {}))


def _schedule(given: dict[str, Any]) -> Schedule:
    if (name := given["class_name"]) not in SCHEDULES or not is_stock(given):
        raise UnportableError(f"the schedule {name} has no port")
    return Schedule(name, {k: rounded(v) for k, v in given["config"].items() if k != "name"})


def _is_legacy(optimizer: Any) -> bool:
    return hasattr(optimizer, "get_slot")


def schedule_of(optimizer: Any) -> Any:
    """The schedule or function that gives its rate, or None."""
    rate = optimizer._hyper["learning_rate"] if _is_legacy(optimizer) else optimizer._learning_rate
    return rate if callable(rate) else None


def _with_rate(optimizer: Any, rate: Any) -> AbstractContextManager[None]:
    if _is_legacy(optimizer):
        return layers.patched([(optimizer, "_hyper", {**optimizer._hyper, "learning_rate": rate})])
    return layers.patched([(optimizer, "_learning_rate", rate)])


def moved_on(source: Source, optimizer: Any, steps: int) -> AbstractContextManager[None]:
    """Meanwhile its schedule is this many steps ahead of its own count."""
    schedule = schedule_of(optimizer)

    class Ahead(source.keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[name-defined]
        def __call__(self, step: Any) -> Any:
            return schedule(step + steps)

    return _with_rate(optimizer, Ahead()) if steps and is_schedule(schedule) else nullcontext()


def is_schedule(rate: Any) -> bool:
    """Whether it is a function of the step. Any other callable takes no argument."""
    return hasattr(rate, "get_config")


def decays(optimizer: Any) -> bool:
    """Whether its rate falls by the `decay` of old Keras. Nadam's is something else."""
    return bool(getattr(optimizer, "_initial_decay", 0)) and not hasattr(optimizer, "_m_cache")


def rates(optimizer: Any, steps: np.ndarray) -> np.ndarray:
    """Its learning rate at each of these steps."""
    schedule = schedule_of(optimizer)

    def rate_at(step: Any) -> Any:
        if decays(optimizer):
            with layers.patched([(optimizer, "_iterations", step)]):
                return optimizer._decayed_lr(tf.float32)
        if is_schedule(schedule):
            return tf.cast(schedule(step), tf.float32)
        return tf.cast(schedule() if schedule else optimizer.learning_rate, tf.float32)

    try:
        with users_code():
            return tf.vectorized_map(rate_at, tf.constant(steps), warn=False).numpy()
    except ModelError:  # a schedule that leaves TensorFlow runs only eagerly
        with users_code():
            return np.array([float(rate_at(tf.constant(step))) for step in steps])


def start(optimizer: Any, source: Source, compiled: Compiled | None) -> str:
    """Build it, in the saved state if that is given. Says why, where that is lost."""
    variables = source.model.trainable_weights
    build = optimizer._create_all_weights if _is_legacy(optimizer) else optimizer.build
    with users_code():
        build(variables)
    if not (compiled and compiled.state):
        return compiled.lost if compiled else ""
    if _is_legacy(optimizer):
        return _start_legacy(optimizer, source, compiled)
    own, state = list(optimizer.variables), compiled.state
    if len(state) <= 2 and not state[0]:  # it has taken no step
        return ""
    if [tuple(v.shape) for v in own] != [array.shape for array in state]:
        return "it does not fit the weights that are trainable now"
    for variable, array in zip(own, state, strict=True):
        variable.assign(array)
    if hasattr(optimizer, "_u_product_counter"):
        optimizer._u_product_counter = int(state[0]) + 1
    return ""


def _start_legacy(optimizer: Any, source: Source, compiled: Compiled) -> str:
    """The state is some counters, then one slot for all weights, then the next."""
    variables, names = source.model.trainable_weights, optimizer.get_slot_names()
    counters = 0
    while counters < min(2, len(compiled.state)) and not compiled.state[counters].shape:
        counters += 1
    arrays, orders = compiled.state[counters:], [variables]
    if compiled.version.startswith("2.0."):  # some of these sorted the weights by name
        saved_as = {
            id(variable): name
            for layer in source.model.layers
            for variable, name in zip(
                layer.weights, compiled.weight_names.get(layer.name, ()), strict=False
            )
        }
        orders.append(sorted(variables, key=lambda variable: saved_as.get(id(variable), "")))
    shapes = [array.shape for array in arrays[: len(variables) * len(names)]]
    fitting = {
        tuple(map(id, o)): o for o in orders if [tuple(v.shape) for v in o] * len(names) == shapes
    }
    if len(fitting) != 1 and names:
        return "it cannot be matched to the weights that are trainable now" if arrays else ""
    for order in fitting.values():
        slots = (optimizer.get_slot(variable, name) for name in names for variable in order)
        for slot, array in zip(slots, arrays, strict=False):
            slot.assign(array)
    optimizer.iterations.assign(step := int(compiled.state[0]) if counters else 0)
    if hasattr(optimizer, "_m_cache"):
        # Nadam's running product, which not every version saves.
        decays = 0.96 ** (np.arange(1, min(step, 10_000) + 1) * optimizer._initial_decay)
        optimizer._m_cache.assign(np.prod(optimizer.get_config()["beta_1"] * (1 - decays / 2)))
    return ""


def describe(optimizer: Any, variables: dict[Weight, Any]) -> Optimizer:
    name = type(optimizer).__name__
    kind, legacy = name.replace("AdamW", "Adam"), _is_legacy(optimizer)
    twin = name == "TorchAdam"  # of the reference runs
    if not twin and (kind not in SLOTS or not is_stock(type(optimizer))):
        raise UnportableError(f"the optimizer {name} has no port")
    if (schedule := schedule_of(optimizer)) and not is_stock(type(schedule)):
        title = getattr(schedule, "__name__", type(schedule).__name__)
        raise UnportableError(f"the schedule {title} has no port")
    config = optimizer.get_config()
    if unported := [key for key in UNPORTED if config.get(key)]:
        raise UnportableError(f"the optimizer's {unported[0]} has no port")
    settings = {
        key: rounded(config[key])
        for key in (*SETTINGS, "initial_accumulator_value")
        if key in config
    }
    record = Optimizer(
        "Adam" if twin else kind,
        "torch" if twin else "legacy" if legacy else "keras",
        0.0,
        settings,
    )
    record.step, rate = int(optimizer.iterations.numpy()), config["learning_rate"]
    if isinstance(rate, dict):
        record.schedule = _schedule(rate)
        rate = rate["config"].get("initial_learning_rate") or rate["config"].get("values", [0.0])[0]
    record.rate = rounded(float(rate))
    if kind == "Nadam":
        settings["momentum_decay"] = rounded(config["decay"]) if legacy else 1.0
        record.momentum_product = float(
            (optimizer._m_cache if legacy else optimizer._u_product).numpy()
        )
        if hasattr(optimizer, "_u_product_counter") and record.momentum_product > 1e-6:
            record.caveat = (
                "In a compiled step, Keras 2's Nadam advances its bias correction once for each "
                "weight. The port does so once a step, which shows in the first dozen steps."
            )
    elif config.get("decay"):
        if record.schedule:
            raise UnportableError("the optimizer has both a schedule and a decay")
        inverse = {"decay_steps": 1, "decay_rate": rounded(config["decay"]), "staircase": False}
        record.schedule = Schedule(
            "InverseTimeDecay", {"initial_learning_rate": record.rate, **inverse}
        )
    record.clipping = next(
        ((key, rounded(float(config[key]))) for key in CLIPS if config.get(key)), None
    )
    trained = [weight for weight in variables if weight.trainable]
    if config.get("weight_decay"):
        record.weight_decay = rounded(config["weight_decay"])
        record.undecayed = [w for w in trained if not optimizer._use_weight_decay(variables[w])]
    for place, (slot, (attribute, old)) in enumerate(
        SLOTS[record.kind].items() if record.step or _has_state(optimizer) else ()
    ):
        if settings.get(NEEDS.get(slot, ""), True):
            record.slots[slot] = {
                w: _slot(optimizer, variables[w], attribute, old, place) for w in trained
            }
    return record


def _has_state(optimizer: Any) -> bool:
    """Early versions saved some optimizers without a step count."""
    return _is_legacy(optimizer) and any(np.ptp(slot) for slot in optimizer.get_weights())


def _slot(optimizer: Any, variable: Any, attribute: str, old: str, place: int) -> np.ndarray:
    if _is_legacy(optimizer):
        return optimizer.get_slot(variable, old).numpy()
    if hasattr(optimizer, "_index_dict"):
        return getattr(optimizer, attribute)[
            optimizer._index_dict[optimizer._var_key(variable)]
        ].numpy()
    index = optimizer._get_variable_index(variable)
    slots = getattr(optimizer, attribute, None)
    return np.array((slots[index] if slots else optimizer.slots[index][place]).numpy())
