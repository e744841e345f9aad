"""Checking a saved config before Keras sees it: for code, missing classes, and old meanings."""

import copy
import importlib.util
import json
import keyword
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from ports.codegen.names import identifier
from ports.errors import PortsError, listed
from ports.frameworks.keras.allowed import Catalogue, Entry
from ports.frameworks.keras.saved import SavedModel

IN_FLOAT32 = "the rounding of mixed precision: both sides ran in float32"
MAX_LAYERS = 20_000
MAX_DEPTH = 200  # of JSON, which is about 60 nested models

# Keras's spellings of plain values. What they hold is screened in its turn.
VALUES = re.compile(r"__(keras_tensor|tensor|numpy|bytes|ellipsis|slice|tuple)__")
# These versions' bilinear upsampling did not sample at pixel centres.
CORNER_SAMPLING = re.compile(r"2\.[23]\.\d+")


@dataclass
class Screened:
    config: Entry
    edited: bool = False
    # Layers to build from a function, by the class name that now stands for them in the config.
    functions: dict[str, Callable[..., Any] | tuple[int, ...]] = field(default_factory=dict)
    not_compared: list[str] = field(default_factory=list)
    mixed_dtype: str = ""


def entries(item: Any, depth: int = 0, in_layers: bool = False) -> Iterator[tuple[Entry, bool]]:
    """Every serialised object, and whether it is a layer."""
    if depth > MAX_DEPTH:
        raise PortsError(f"The architecture is nested more than {MAX_DEPTH} deep, the limit.")
    if isinstance(item, list):
        for child in item:
            yield from entries(child, depth + 1, in_layers)
    elif isinstance(item, dict):
        if isinstance(item.get("class_name"), str):
            is_layer = in_layers or depth == 0
            if is_layer or "config" in item:  # else it is data, or a shape
                yield item, is_layer
        for key, child in list(item.items()):
            holds_layers = key in ("layers", "layer", "backward_layer", "cell")
            old_sequential = (
                key == "config"
                and isinstance(child, list)
                and item.get("class_name") == "Sequential"
            )
            yield from entries(child, depth + 1, holds_layers or old_sequential)


def screen(saved: SavedModel, keras: ModuleType, custom: dict[str, Any], trust: bool) -> Screened:
    """A config that is safe for this Keras to load, with the user's custom objects."""
    result = Screened(copy.deepcopy(saved.config))
    catalogue = Catalogue(keras, custom)
    code: list[str] = []
    missing: dict[str, None] = {}
    lambdas: dict[str, str] = {}
    layers = 0
    for entry, is_layer in entries(result.config):
        kind, options = entry["class_name"], entry.get("config")
        options = options if isinstance(options, dict) else {}
        name = str(options.get("name", kind))
        layers += is_layer
        # No model is loaded compiled. Keras leaves only the outermost so when it is asked to.
        if entry.pop("compile_config", None) and entry is not result.config:
            result.edited = True
        if VALUES.fullmatch(kind):
            continue
        if kind == "Lambda":
            wanted = _function_name(options, lambdas)
            if function := _replacement(options, wanted, custom):
                _replace(entry, function, result)
            else:
                code.append(f"{name} (Lambda): define a function {wanted}(x)")
            continue
        if kind == "__lambda__":
            code.append("a Python lambda")
            continue
        result.edited |= catalogue.point_at_users_class(entry)
        title = f"the function {entry.get('config')}" if kind == "function" else kind
        meanings = catalogue.meanings(entry)
        left_to_keras = trust and (not is_layer or _can_be_imported(entry.get("module")))
        if not (meanings or left_to_keras):
            missing[f"{title}, for {name}" if is_layer else title] = None
        for why in {catalogue.objection(meaning, options) for meaning in meanings} - {None}:
            code.append(f"{name} ({kind}): {why}" if options else f"{title}: {why}")
        _keep_meaning(entry, options, saved, result)

    if layers > MAX_LAYERS:
        raise PortsError(f"The model has {layers:,} layers, and the limit is {MAX_LAYERS:,}.")
    problems = []
    if missing:
        problems += [f"{saved.path} needs custom objects that the file does not hold:"]
        problems += [
            *listed(list(missing), 50),
            "Define them in a file, and pass --custom-objects FILE.py.",
        ]
    if code and not trust:
        problems += [f"{saved.path} carries code, which is not run unasked:", *listed(code, 50)]
        problems += [
            "Put replacements in --custom-objects FILE.py or, if you trust the file, pass --trust."
        ]
    if problems:
        raise PortsError(*problems)
    return result


def _can_be_imported(module: Any) -> bool:
    package = str(module).partition(".")[0]
    return package not in ("", "__main__", "builtins") and bool(importlib.util.find_spec(package))


def _function_name(options: Entry, taken: dict[str, str]) -> str:
    """A name for a Lambda's replacement that Python can define, and no other Lambda has."""
    layer = json.dumps([options.get("name"), options.get("function")])
    name = identifier(str(options.get("name")), "layer")
    while keyword.iskeyword(name) or taken.setdefault(name, layer) != layer:
        name += "_"
    return name


def _replacement(options: Entry, wanted: str, custom: dict[str, Any]) -> Any:
    """The user's function for a Lambda: named as the layer is, or as its function was."""
    function = options.get("function")
    function = function.get("config") if isinstance(function, dict) else function
    names = [wanted, function]
    name = str(options.get("name"))
    if keyword.iskeyword(name) or name != identifier(name, "layer"):  # as the key of a dict
        names.insert(0, name)
    return next((custom[key] for key in names if isinstance(key, str) and key in custom), None)


def _replace(entry: Entry, function: Any, result: Screened) -> None:
    key = f"Replaced{len(result.functions)}"
    kept = ("name", "trainable", "arguments", "batch_input_shape")
    entry["config"] = {name: entry["config"][name] for name in kept if name in entry["config"]}
    entry["class_name"] = key
    if "module" in entry:
        entry.update(module=None, registered_name=key)
    result.functions[key], result.edited = function, True


def _keep_meaning(entry: Entry, options: Entry, saved: SavedModel, result: Screened) -> None:
    """Spell out what the saving version meant, where today's Keras would read something else."""
    kind = entry["class_name"]
    if kind in ("GRU", "GRUCell") and "reset_after" not in options:
        options["reset_after"], result.edited = False, True
    elif kind == "UpSampling2D" and options.get("interpolation") == "bilinear":
        if CORNER_SAMPLING.fullmatch(saved.version) and options["data_format"] == "channels_last":
            _replace(entry, tuple(options["size"]), result)
        elif CORNER_SAMPLING.fullmatch(saved.version):
            raise PortsError(
                f"{options['name']}: this version's bilinear upsampling needs channels last."
            )
    elif "Conv" in kind and saved.backend == "theano":
        raise PortsError(
            f"{saved.path} was saved on Theano, whose convolutions flip their kernels."
        )
    elif str(options.get("name")).startswith("mixed_") and "Policy" in kind:
        result.mixed_dtype = "bfloat16" if options["name"] == "mixed_bfloat16" else "float16"
        options["name"], result.edited = "float32", True
        result.not_compared = [IN_FLOAT32]
