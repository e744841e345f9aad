"""Keras's callbacks as records, and run on made-up logs. Only copies are run, and none writes."""

import copy
import io
import math
import operator
import re
import string
import sys
import types
import warnings
from contextlib import redirect_stdout, suppress
from typing import Any

import tensorflow as tf

from ports.codegen.transcription import transcribed
from ports.errors import ModelError, PortsError, users_code
from ports.frameworks import user_code
from ports.frameworks.evaluator import BATCHES_PER_EPOCH, Epoch
from ports.frameworks.keras.layers import is_stock
from ports.frameworks.keras.run import Source
from ports.graph.fit import Callback, Stock
from ports.graph.training import Setup, UnportableError

# The options that each helper shares with Keras's class, at their defaults.
OPTIONS: dict[str, dict[str, Any]] = {
    "EarlyStopping": {
        "patience": 0, "baseline": None, "restore_best_weights": False, "start_from_epoch": 0,
    },
    "ReduceLROnPlateau": {"factor": 0.1, "patience": 10, "cooldown": 0, "min_lr": 0},
    "ModelCheckpoint": {"save_best_only": False, "save_weights_only": False, "save_freq": "epoch"},
    "LearningRateScheduler": {},
    "CSVLogger": {"append": False},
    "TensorBoard": {"histogram_freq": 0},
    "TerminateOnNaN": {"raise_error": False},
}  # fmt: skip
# Those that the helper lacks, likewise. They change only what is written.
LACKING: dict[str, dict[str, Any]] = {
    "TensorBoard": {
        "update_freq": "epoch", "write_images": False, "write_steps_per_second": False,
        "embeddings_freq": 0, "_should_trace": False,
    },
}  # fmt: skip
SETTING_THE_RATE = ("ReduceLROnPlateau", "LearningRateScheduler")
BUILT_INTO_FIT = ("History", "ProgbarLogger", "BaseLogger")


def live_callbacks(given: Any) -> list[Any]:
    """From a callback, a list, or FILE.py:name of either or of a function that gives either."""
    if isinstance(given, str):
        if not user_code.REFERENCE.fullmatch(given):
            raise PortsError(f"--callbacks takes FILE.py:name, and got {given}.")
        given = user_code.look_up(given)[1]
    if callable(given) and not isinstance(given, type):
        try:
            with users_code():
                given = given()
        except ModelError as error:
            raise PortsError(f"The function that gives the callbacks failed: {error}") from error
    given = getattr(given, "callbacks", given)  # of a `CallbackList`
    found = list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
    for each in found:
        if isinstance(each, type) or not hasattr(each, "on_epoch_end"):
            raise PortsError(f"Expected Keras callbacks, and got {each!r}.")
    return found


def read_callbacks(source: Source, setup: Setup, given: Any) -> dict[str, Any]:
    """Enters them in the setup, and gives a copy of each that was read, by its title."""
    copies, callbacks = {}, live_callbacks(given)
    kinds = [type(each).__name__ for each in callbacks]
    for place, (kind, callback) in enumerate(zip(kinds, callbacks, strict=True)):
        title = f"the callback {kind}" + (f" at index {place}" if kinds.count(kind) > 1 else "")
        if kind in BUILT_INTO_FIT and is_stock(type(callback)):
            continue
        try:
            if kind not in OPTIONS or not is_stock(type(callback)):
                raise UnportableError("it has no port")
            copies[title] = copy.copy(callback)
            setup.fit.callbacks.append(_read(source, setup, title, copies[title]))
        except UnportableError as error:
            setup.fit.left_out[title] = str(error)
    return copies


def _read(source: Source, setup: Setup, title: str, callback: Any) -> Callback:
    kind = type(callback).__name__
    version = 2 if type(callback).__module__.startswith("tf_keras") else 3
    if hooks := [name for name in vars(callback) if name.startswith("on_")]:
        raise UnportableError(f"its {hooks[0]} was replaced")
    options, needs = _changed(callback, OPTIONS[kind]), []
    schedule = getattr(callback, "schedule", None)
    if kind in ("EarlyStopping", "ReduceLROnPlateau") or getattr(callback, "save_best_only", False):
        options = _monitoring(source, callback) | options
        needs.append(callback.monitor)
    if version == 2 and (needs or schedule):
        options["version"] = version
    if kind == "ModelCheckpoint":
        options = _checkpointing(callback) | options
        needs += (name for _, name, *_ in string.Formatter().parse(callback.filepath) if name)
    elif kind == "CSVLogger":
        separator = {} if callback.sep == "," else {"separator": callback.sep}
        options = {"filename": _local(callback.filename), **separator, **options}
    elif kind == "TensorBoard":
        options = {"log_dir": _local(callback.log_dir), **options}
    if schedule:
        transcribed(schedule, "schedule", 2, ())
    if kind in SETTING_THE_RATE:
        _let_the_rate_change(setup)
    for name in _changed(callback, LACKING.get(kind, {})):
        option = "profile_batch" if name == "_should_trace" else name
        setup.fit.left_out[f"{option} of {title}"] = "the port writes only each epoch's logs"
    return Callback(title, Stock(kind, options), needs, schedule)


def _changed(callback: Any, defaults: dict[str, Any]) -> dict[str, Any]:
    own = {name: getattr(callback, name, default) for name, default in defaults.items()}
    return {name: value for name, value in own.items() if value != defaults[name]}


def _monitoring(source: Source, callback: Any) -> dict[str, Any]:
    """Each class of each Keras has its own rule for which way is better, so it is asked."""
    try:
        with users_code():
            if callback.monitor_op is None:
                callback.set_model(source.model)
                callback._set_monitor_op()
            mode = "min" if callback.monitor_op(0.0, 1e30) else "max"
    except ModelError as error:
        why = f"Keras cannot tell whether {callback.monitor} should rise or fall; give it a `mode`"
        raise UnportableError(why) from error
    options = {"monitor": str(callback.monitor), "mode": mode}
    usual = 1e-4 if type(callback).__name__ == "ReduceLROnPlateau" else 0
    min_delta = getattr(callback, "min_delta", 0)
    if hasattr(callback, "_is_improvement"):  # these negate it for a value that should fall
        min_delta = abs(min_delta)
    return options if min_delta == usual else {**options, "min_delta": min_delta}


def _checkpointing(callback: Any) -> dict[str, Any]:
    """Under another suffix, so that the port never writes over Keras's checkpoints."""
    if changed := _changed(callback, {"period": 1, "load_weights_on_restart": False}):
        raise UnportableError(f"its {next(iter(changed))} has no port")
    stem = re.sub(r"(\.weights)?\.(keras|h5|hdf5|ckpt|tf)$|/$", "", _local(callback.filepath))
    options: dict[str, Any] = {"filepath": f"{stem}.pt"}
    if callback.save_best_only and callback.best is not None and not math.isinf(callback.best):
        options["initial_value_threshold"] = float(callback.best)
    return options


def _local(path: Any) -> str:
    if "://" in str(path):
        raise UnportableError(f"it writes to {path}, and the port only to local files")
    return str(path)


def _let_the_rate_change(setup: Setup) -> None:
    if len(setup.optimizers) > 1:
        raise UnportableError("it sets a rate, and the model has several optimizers")
    for record in setup.optimizers.values():
        if record.schedule:
            raise UnportableError("it sets the rate of an optimizer that has a schedule")
        record.rate_may_change = True


def rehearse(original: Any, rate: float, history: list[dict[str, float]]) -> list[Epoch]:
    keras = sys.modules[type(original).__module__.partition(".")[0]]
    callback, saved, found = copy.copy(original), list[Any](), list[Epoch]()
    model: Any = types.SimpleNamespace(
        stop_training=False,
        optimizer=keras.optimizers.SGD(rate),
        distribute_strategy=tf.distribute.get_strategy(),
        get_weights=lambda: model.epoch,
        set_weights=lambda epoch: setattr(model, "epoch", epoch),
        save=lambda path, **_: saved.append(path),
        save_weights=lambda path, **_: saved.append(path),
    )
    # A path without a folder, or Keras would make that.
    vars(callback).update(verbose=0, filepath="{epoch}.h5", _batches_seen_since_last_saving=0)
    if getattr(callback, "monitor_op", True) is None:  # so it goes unused, but Keras 3 wants one
        callback.monitor_op = operator.lt
    if schedule := getattr(original, "schedule", None):  # Keras 3 would refuse a tensor
        callback.schedule = lambda *arguments: float(schedule(*arguments))

    def state() -> Epoch:
        rate = float(model.optimizer.learning_rate.numpy())
        return Epoch(rate, model.stop_training, len(saved), model.epoch)

    quiet = warnings.catch_warnings(action="ignore")
    with (
        suppress(ModelError),
        users_code(),
        tf.device("CPU"),
        redirect_stdout(io.StringIO()),
        quiet,
    ):
        callback.set_model(model)
        callback.on_train_begin()
        for model.epoch, logs in enumerate(history):
            callback.on_epoch_begin(model.epoch)
            for batch in range(BATCHES_PER_EPOCH):
                callback.on_train_batch_end(batch, dict(logs))
            callback.on_epoch_end(model.epoch, dict(logs))
            found.append(state())
            if model.stop_training:
                break
        callback.on_train_end()
        found.append(state())
    return found
