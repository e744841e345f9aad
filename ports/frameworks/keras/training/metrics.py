"""The metrics that a model was compiled with, as Keras's own objects under their names."""

import functools
import inspect
import operator
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from ports.errors import ModelError, users_code
from ports.frameworks.keras import layers, state
from ports.frameworks.keras.run import Source
from ports.frameworks.opened import Compiled
from ports.frameworks.structures import flatten, mapped
from ports.graph.training import UnportableError

# Where Keras's functions of targets and outputs are. Those beside them load what they are given.
COMPUTING_MODULES = re.compile(r"(tf_)?keras\.src\.(metrics\.\w+|losses(\.losses)?)")
LOADERS = ("get", "serialize", "deserialize")
UNREAD = "_unread"  # the attribute in which a stand-in for a metric says why it is one


@dataclass
class Logged:
    name: str
    metric: Any
    output: int
    weighted: bool

    @property
    def unread(self) -> str:
        return vars(self.metric).get(UNREAD, "")


def is_sparse(compiled: Compiled) -> bool:
    """Whether any metric says by its name that it takes class numbers."""
    return "sparse" in str([compiled.metrics, compiled.weighted_metrics]).lower()


@contextmanager
def container(
    source: Source, compiled: Compiled, targets: Any, outputs: Any
) -> Iterator[tuple[layers.Patch, list[Logged]]]:
    """Keras's container of them, as a patch for the model, and what it holds.

    `targets` and `outputs` are of a batch, nested as the model's are. The user's own metrics end
    as they began.
    """
    given = [_objects(source, compiled, x) for x in (compiled.metrics, compiled.weighted_metrics)]
    own = [each for each in flatten(given) if isinstance(each, source.keras.metrics.Metric)]
    with ExitStack() as stack:
        for metric in own:
            stack.enter_context(_restoring(metric))
        with users_code():
            if source.version == 3:
                found = _of_keras_3(source.model, given, targets, outputs)
            else:
                found = _of_keras_2(source.model, given, targets, outputs, compiled.names_metrics)
        yield found


def output_losses(model: Any, targets: Any, outputs: Any) -> dict[int, str]:
    """The name that Keras logs each output's loss under, by the output's place."""
    with users_code():
        if (loss := vars(model).get("_compile_loss")) is None:  # Keras 2
            model.compiled_loss(targets, outputs)
            pairs = zip(
                tf.nest.flatten(outputs), model.compiled_loss._per_output_metrics, strict=True
            )
        else:
            loss(targets, outputs)
            ends = [functools.reduce(operator.getitem, x.path, outputs) for x in loss._flat_losses]
            pairs = zip(ends, loss.metrics, strict=True)
        return {_place(y, outputs): tracker.name for y, tracker in pairs if tracker is not None}


def variables_of(metric: Any) -> list[tf.Variable]:
    """Its own and its inner metrics', which Keras 3 wraps."""
    listed = [each if isinstance(each, tf.Variable) else each.value for each in metric.variables]
    unlisted = [each for each in vars(metric).values() if isinstance(each, tf.Variable)]
    return list({id(each): each for each in [*listed, *unlisted]}.values())


def silenced(metric: Any) -> list[layers.Patch]:
    """So that it cannot fail the others."""
    return [(metric, "update_state", lambda *_, **__: None), (metric, "result", lambda: 0.0)]


@contextmanager
def _restoring(metric: Any) -> Iterator[None]:
    """Keras 2 renames it, and it may make variables at its first update."""
    held = (each for each in state.reachable(metric) if isinstance(each, tf.Variable))
    values = [(variable, variable.read_value()) for variable in held]
    try:
        with layers.patched([(metric, "_name", vars(metric).get("_name"))]):
            yield
    finally:
        with suppress(ModelError), users_code():
            metric.reset_state()
        for variable, value in values:
            variable.assign(value)


def _place(output: Any, outputs: Any) -> int:
    return [id(y) for y in flatten(outputs) if y is not None].index(id(output))


def _of_keras_3(
    model: Any, given: list[Any], targets: Any, outputs: Any
) -> tuple[layers.Patch, list[Logged]]:
    from keras.src.trainers.compile_utils import CompileMetrics

    held = CompileMetrics(*given, output_names=getattr(model, "output_names", None))
    held.build(targets, outputs)
    found = [
        (metric, _place(y, outputs), weighted)
        for weighted, lists in enumerate([held._flat_metrics, held._flat_weighted_metrics])
        for y, listed in zip(held._flatten_y(outputs), lists, strict=True)
        for metric in (listed.metrics if listed else ())
    ]
    with layers.patched([(metric, "result", lambda: None) for metric, *_ in found]):
        names = zip(held.result(), found, strict=True)
    logged = [Logged(name, metric, place, bool(w)) for name, (metric, place, w) in names]
    return (model, "_compile_metrics", held), logged


def _of_keras_2(
    model: Any, given: list[Any], targets: Any, outputs: Any, are_named: bool
) -> tuple[layers.Patch, list[Logged]]:
    from tf_keras.src.engine.compile_utils import MetricsContainer

    if are_named and isinstance(outputs, dict):  # it has flattened them, and wants them nested
        given = [
            dict(zip(sorted(outputs), x, strict=True)) if isinstance(x, list) else x for x in given
        ]
    held = MetricsContainer(*given, model.output_names, from_serialized=are_named)
    held.build(outputs, targets)
    logged = [
        Logged(metric.name, metric, _place(y, outputs), bool(weighted))
        for weighted, lists in enumerate([held._metrics, held._weighted_metrics])
        for y, listed in zip(tf.nest.flatten(outputs), lists, strict=True)
        for metric in listed
        if metric is not None
    ]
    return (model, "compiled_metrics", held), logged


def _objects(source: Source, compiled: Compiled, given: Any) -> Any:
    """An argument of `compile`, from that of a live model or of a file."""
    if not isinstance(compiled.optimizer, dict | str):
        return mapped(lambda each: each, given)  # without Keras's tracking
    if isinstance(given, dict) and given.get("class_name") == "__tuple__":
        given = given["config"]["value"]
    if isinstance(given, list | tuple):
        return [_objects(source, compiled, each) for each in given]
    if isinstance(given, dict) and "class_name" not in given:
        return {key: _objects(source, compiled, each) for key, each in given.items()}
    try:
        return given and _saved(source.keras, compiled.custom_objects, given)
    except (UnportableError, ModelError) as error:
        return _stand_in(source.keras, given, str(error))


def _saved(keras: Any, custom: dict[str, Any], entry: Any) -> Any:
    """Only Keras's metrics and losses and the user's objects, so that the file imports nothing."""
    users = {**keras.utils.get_custom_objects(), **custom}
    is_class = isinstance(entry, dict) and entry["class_name"] != "function"
    name = str(entry if isinstance(entry, str) else entry["class_name" if is_class else "config"])
    alias = entry.get("registered_name") if isinstance(entry, dict) else None
    known = (users.get(str(each)) for each in (alias, name, name.rpartition(">")[2]))
    found = next(filter(None, known), None)
    if isinstance(entry, str) and not found and name.isidentifier() and name not in LOADERS:
        with suppress(ValueError):
            is_word = name.lower() in ("accuracy", "acc", "crossentropy", "ce")
            return name if is_word or keras.metrics.get(name) else None
    if isinstance(entry, dict) and not found and _may_be_stock(entry):
        found = _stock(keras, name)
    if not found or (isinstance(entry, dict) and is_class != inspect.isclass(found)):
        raise UnportableError(f"the file only names {name}, so pass it in --custom-objects")
    if not is_class:
        return found
    options = {k: v for k, v in entry["config"].items() if k != "dtype" or isinstance(v, str)}
    function = options.pop("fn", None)
    if "class_name" in str(options):  # which Keras would import
        raise UnportableError("its config holds objects")
    with users_code():
        if found is keras.metrics.MeanMetricWrapper:
            inner = _saved(keras, custom, function)
            return found(keras.metrics.get(inner) if isinstance(inner, str) else inner, **options)
        return found.from_config(options)


def _may_be_stock(entry: dict[str, Any]) -> bool:
    return layers.is_stock(entry) or entry.get("module") == "builtins"


def _stock(keras: Any, name: str) -> Any:
    found = vars(keras.metrics).get(name) or vars(keras.losses).get(name)
    computes = COMPUTING_MODULES.fullmatch(str(getattr(found, "__module__", "")))
    return found if computes and name not in LOADERS else None


def _stand_in(keras: Any, entry: Any, why: str) -> Any:
    """It keeps its place and its name, on which the others' names depend."""
    config = entry if isinstance(entry, str) else entry.get("config")
    name = config.get("name", entry["class_name"]) if isinstance(config, dict) else config
    metric = keras.metrics.Mean(name=re.sub(r"[^\w.-]", "_", str(name).rpartition(">")[2]))
    vars(metric)[UNREAD] = why
    return metric
