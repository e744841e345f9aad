"""A Keras optimizer of our own, and the learning rates that it will use."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from ports.errors import ModelError, users_code
from ports.frameworks.keras import layers, state
from ports.frameworks.keras.layers import is_stock
from ports.frameworks.keras.run import Source
from ports.frameworks.keras.training import loss_scaling
from ports.frameworks.opened import Compiled
from ports.graph.optimizers import BY_KERAS_CLASS, Schedule, ScheduleKind
from ports.graph.training import UnportableError, rounded

SCHEDULES = (
    ScheduleKind.EXPONENTIAL_DECAY,
    ScheduleKind.PIECEWISE_CONSTANT_DECAY,
    ScheduleKind.POLYNOMIAL_DECAY,
    ScheduleKind.INVERSE_TIME_DECAY,
    ScheduleKind.COSINE_DECAY,
    ScheduleKind.COSINE_DECAY_RESTARTS,
)


STAND_IN_RATE = 0.01


def copy_of(source: Source, compiled: Compiled, stand_in: bool = False) -> Any:
    """It has no state yet.

    With `stand_in`, an optimizer or a schedule that cannot be made is replaced by one that has
    the reason as `unported`, so that the rest of the setup can still be run. The copy then
    scales no loss, and has the scale as `ported_loss_scale`.
    """
    try:
        return _without_loss_scale(source, compiled) if stand_in else _copy(source, compiled, False)
    except (UnportableError, ModelError) as error:
        if not stand_in:
            raise
        other = source.keras.optimizers.SGD(STAND_IN_RATE)
        is_failure = isinstance(error, ModelError)
        other.unported = f"it cannot be made from its config: {error}" if is_failure else str(error)
        return other


def _without_loss_scale(source: Source, compiled: Compiled) -> Any:
    inner, scale = loss_scaling.unwrapped(source, compiled)
    copied = _copy(source, inner, True)
    scale = scale or loss_scaling.take_fixed_scale(copied)
    if scale and "train_step" in state.own_methods(source.model):
        raise UnportableError("it scales the loss, which a model's own train_step must do itself")
    vars(copied)["ported_loss_scale"] = scale
    return copied


def _copy(source: Source, compiled: Compiled, stand_in: bool) -> Any:
    if isinstance(compiled.optimizer, dict):
        return _from_file(source, compiled, stand_in)
    return _from_live(source, compiled.optimizer)


def _from_live(source: Source, given: Any) -> Any:
    with users_code():
        given = source.keras.optimizers.get(given)
        config = config_of(given)
        if callable(rate := config["learning_rate"]) and not is_schedule(rate):
            config["learning_rate"] = _of_the_step(source, rate, given)
        copied = _eager(type(given), config)
    for name, value in vars(given).items():
        if _is_setting(name, value):
            vars(copied)[name] = value
    if getattr(given, "built", False) and source.version == 3:
        spared = [v for v in given._trainable_variables if not given._use_weight_decay(v)]
        copied.exclude_from_weight_decay(spared)
    return copied


def _of_the_step(source: Source, rate: Callable[[], Any], optimizer: Any) -> Any:
    """A function without arguments can follow the steps only by reading its optimizer's count."""

    def at(step: Any) -> Any:
        with layers.patched([(optimizer, "_iterations", step)]):
            return tf.convert_to_tensor(rate())

    schedule = _as_schedule(source, at)
    schedule.__name__, schedule.written = getattr(rate, "__name__", "function"), rate
    return schedule


def _is_setting(name: str, value: object) -> bool:
    """Whether a copy needs this attribute, which the config may lack."""
    if name.startswith("_exclude_from_weight") or name == "gradient_transformers":
        return True
    if name.startswith("_") or name in ("built", "jit_compile"):
        return False
    return isinstance(value, int | float)


def _from_file(source: Source, compiled: Compiled, stand_in: bool) -> Any:
    """Only by known names, so that nothing in a file is imported or run."""
    saved = compiled.optimizer
    name, config = saved["class_name"].rpartition(">")[2], dict(saved["config"])
    optimizers = source.keras.optimizers
    legacy = source.version == 2 and "jit_compile" not in config
    kind = getattr(optimizers.legacy if legacy else optimizers, name, None)
    if name not in BY_KERAS_CLASS or kind is None or not is_stock(saved):
        raise UnportableError(f"the optimizer {name} has no port")
    if isinstance(rate := config.get("learning_rate"), dict):
        try:
            config["learning_rate"] = _saved_schedule(source, rate, compiled.custom_objects)
        except (UnportableError, ModelError) as error:
            if not stand_in:
                raise
            config["learning_rate"] = _as_schedule(source, lambda _: tf.constant(STAND_IN_RATE))
            config["learning_rate"].unported = str(error)
    if name == "Adagrad":
        config.setdefault("initial_accumulator_value", 0.0)  # as before Keras 2.3
    with users_code():
        return _eager(kind, config)


def _saved_schedule(source: Source, saved: dict[str, Any], custom: dict[str, Any]) -> Any:
    """One of Keras's, or of a class that the user has given or registered."""
    schedules, name = source.keras.optimizers.schedules, str(saved.get("class_name"))
    known = source.keras.utils.get_custom_objects() | custom
    names = saved.get("registered_name"), name, name.rpartition(">")[2]
    kind: Any = next((known[each] for each in names if each in known), None)
    if schedules.LearningRateSchedule not in getattr(kind, "__mro__", ()):
        if name not in SCHEDULES or not is_stock(saved):
            raise UnportableError(
                f"the file does not hold the code of {name}, which --custom-objects can give"
            )
        return getattr(schedules, name)(**read_schedule(saved).settings)

    def built(item: Any) -> Any:
        """Here, so that `from_config` is given no name that it could load."""
        if isinstance(item, list):
            return [*map(built, item)]
        if not isinstance(item, dict):
            return item
        if item.get("class_name") in ("__tensor__", "__numpy__"):
            return np.array(item["config"]["value"], item["config"]["dtype"])[()]
        if "class_name" in item:
            return _saved_schedule(source, item, custom)
        return {key: built(value) for key, value in item.items()}

    config = built(saved["config"])
    with users_code():
        return kind.from_config(config)


def _as_schedule(source: Source, function: Callable[[Any], Any]) -> Any:
    class Function(source.keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[name-defined]
        def __call__(self, step: Any) -> Any:
            return function(step)

    return Function()


def config_of(optimizer: Any) -> dict[str, Any]:
    """With its schedule as it is, which need not have a config."""
    if not (schedule := schedule_of(optimizer)):
        return optimizer.get_config()
    with _with_rate(optimizer, 0.0):
        return optimizer.get_config() | {"learning_rate": schedule}


def _eager(kind: Any, config: dict[str, Any]) -> Any:
    if "jit_compile" in config:
        config = config | {"jit_compile": False}
    return kind.from_config(config)


def read_schedule(given: dict[str, Any]) -> Schedule:
    if (name := given["class_name"]) not in SCHEDULES or not is_stock(given):
        raise UnportableError(f"the schedule {name} has no port")
    settings = {k: rounded(v) for k, v in given["config"].items() if k != "name"}
    return Schedule(ScheduleKind(name), settings)


def is_legacy(optimizer: Any) -> bool:
    """Whether it is of the family that Keras had before 2.11."""
    return hasattr(optimizer, "get_slot")


def schedule_of(optimizer: Any) -> Any:
    """The schedule or function that gives its rate, or None."""
    rate = optimizer._hyper["learning_rate"] if is_legacy(optimizer) else optimizer._learning_rate
    return rate if callable(rate) else None


def _with_rate(optimizer: Any, rate: Any) -> AbstractContextManager[None]:
    if is_legacy(optimizer):
        return layers.patched([(optimizer, "_hyper", {**optimizer._hyper, "learning_rate": rate})])
    return layers.patched([(optimizer, "_learning_rate", rate)])


def moved_on(source: Source, optimizer: Any, steps: int) -> AbstractContextManager[None]:
    """Meanwhile its schedule is this many steps ahead of its own count."""
    schedule = schedule_of(optimizer)
    if not steps or not is_schedule(schedule):
        return nullcontext()
    return _with_rate(optimizer, _as_schedule(source, lambda step: schedule(step + steps)))


def is_schedule(rate: object) -> bool:
    """Whether it is a function of the step. Any other callable takes no argument."""
    return hasattr(rate, "get_config")


def decays(optimizer: Any) -> bool:
    """Whether its rate falls by the `decay` of old Keras. Nadam's is something else."""
    return bool(getattr(optimizer, "_initial_decay", 0)) and not hasattr(optimizer, "_m_cache")


def counter_of(optimizer: Any) -> Any:
    """The variable that counts its calls. `iterations` counts only those that update."""
    return optimizer.iterations if is_legacy(optimizer) else optimizer._iterations


def rate_at(optimizer: Any, step: Any) -> Any:
    schedule = schedule_of(optimizer)
    if decays(optimizer):
        with layers.patched([(optimizer, "_iterations", step)]):
            return optimizer._decayed_lr(tf.float32)
    if is_schedule(schedule):
        return tf.cast(schedule(step), tf.float32)
    return tf.cast(schedule() if schedule else optimizer.learning_rate, tf.float32)


def rates(optimizer: Any, steps: np.ndarray) -> np.ndarray:
    """Its learning rate at each of these steps."""
    rate = functools.partial(rate_at, optimizer)
    try:
        with users_code():
            return tf.vectorized_map(rate, tf.constant(steps), warn=False).numpy()
    except ModelError:  # a schedule that leaves TensorFlow runs only eagerly
        with users_code():
            return np.array([float(rate(tf.constant(step))) for step in steps])


@dataclass
class Running:
    optimizer: Any
    variables: list[Any]

    def rates(self, steps: np.ndarray) -> np.ndarray:
        return rates(self.optimizer, steps).reshape(steps.shape)

    def skip_ahead(self, calls: int) -> None:
        counter_of(self.optimizer).assign_add(calls)

    def use_averages(self) -> None:
        # Keras 3 pairs them with its averages by their order.
        variables = getattr(self.optimizer, "_trainable_variables", None) or self.variables
        with users_code():
            self.optimizer.finalize_variable_values(variables)
