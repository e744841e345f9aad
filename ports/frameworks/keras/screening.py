"""Checking a saved config before Keras sees it: for code, missing classes, and old meanings."""

import builtins
import copy
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ports.errors import PortsError, listed
from ports.frameworks.keras.saved import SavedModel
from ports.graph.names import identifier
from ports.ops.registry import READERS

MAX_LAYERS = 20_000
MAX_DEPTH = 200  # of JSON, which is about 60 nested models

MODELS = ("Functional", "Sequential", "Model")
CARRY_CODE = ("TorchModuleWrapper", "TFSMLayer", "JaxLayer", "FlaxLayer", "__lambda__")
OP_LAYERS = (
    "TFOpLambda",
    "SlicingOpLambda",
    "TensorFlowOpLayer",
    "InstanceProperty",
    "InstanceMethod",
)
INTERNAL_LAYERS = ("AddLoss", "AddMetric", *OP_LAYERS, *MODELS)
KERAS_MODULES = re.compile(
    r"(tf_)?keras((\.src)?\.(layers|models|engine|ops|applications|initializers|regularizers"
    r"|constraints|activations|dtype_policies|mixed_precision|legacy\.layers)(\..*)?)?"
)
# A TFOpLambda may name any TensorFlow function, and some of those write files.
PURE_FUNCTIONS = re.compile(
    r"(compat\.v1\.)?((__operators__|math|nn|linalg|image)\.\w+|cast|clip_by_value|concat|einsum"
    r"|broadcast_to|convert_to_tensor|ensure_shape|expand_dims|fill|gather|identity|one_hot|ones"
    r"|ones_like|pad|range|repeat|reshape|reverse|roll|shape|size|slice|split|squeeze|stack"
    r"|stop_gradient|strided_slice|tensordot|tile|transpose|unstack|where|zeros|zeros_like)"
)
# These versions' bilinear upsampling did not sample at pixel centres.
CORNER_SAMPLING = re.compile(r"2\.[23]\.\d+")

Entry = dict[str, Any]


@dataclass
class Screened:
    config: Entry
    edited: bool = False
    # Layers to build from a function, by the class name that now stands for them in the config.
    functions: dict[str, Callable[..., Any] | tuple[int, ...]] = field(default_factory=dict)
    not_compared: list[str] = field(default_factory=list)


def entries(item: Any, depth: int = 0, in_layers: bool = False) -> Iterator[tuple[Entry, bool]]:
    """Every serialised object, and whether it is a layer."""
    if depth > MAX_DEPTH:
        raise PortsError(f"The architecture is nested more than {MAX_DEPTH} deep, the limit.")
    if isinstance(item, list):
        for child in item:
            yield from entries(child, depth + 1, in_layers)
    elif isinstance(item, dict):
        if isinstance(item.get("class_name"), str):
            yield item, in_layers or depth == 0
        for key, child in list(item.items()):
            holds_layers = key in ("layers", "layer", "backward_layer", "cell")
            old_sequential = (
                key == "config"
                and isinstance(child, list)
                and item.get("class_name") == "Sequential"
            )
            yield from entries(child, depth + 1, holds_layers or old_sequential)


def screen(
    saved: SavedModel,
    custom: dict[str, Any],
    is_known: Callable[[str], bool],
    trust: bool,
) -> Screened:
    """A config that is safe to load. `is_known` says whether Keras has a class of that name."""
    result = Screened(copy.deepcopy(saved.config))
    result.config.pop("compile_config", None)  # never loaded
    code: list[str] = []
    missing: dict[str, None] = {}
    layers = 0
    for entry, is_layer in entries(result.config):
        kind, options = entry["class_name"], entry.get("config")
        options = options if isinstance(options, dict) else {}
        name, module = str(options.get("name", kind)), entry.get("module")
        layers += is_layer
        if kind == "Lambda":
            if function := _replacement(options, custom):
                _replace(entry, function, result)
            else:
                code.append(f"{name} (Lambda): define a function {identifier(name, 'layer')}(x)")
        elif kind in CARRY_CODE or (kind in OP_LAYERS and not _is_pure(kind, options)):
            code.append(f"{name} ({kind} {options.get('function') or ''})".replace(" )", ")"))
        elif kind == "function":
            function = str(entry.get("config"))
            stock = module == "builtins" and not hasattr(builtins, function)
            if function not in custom and not stock and not KERAS_MODULES.fullmatch(str(module)):
                missing[f"the function {function}"] = None
        elif (
            kind in custom
            or kind.rpartition(">")[2] in custom
            or (is_known(entry.get("registered_name") or "") and ">" in entry["registered_name"])
        ):
            continue
        elif module and not KERAS_MODULES.fullmatch(str(module)):
            missing[f"{kind}, for {name}" if is_layer else kind] = None
        elif is_layer and not (module or kind in INTERNAL_LAYERS or is_known(kind)):
            missing[f"{kind}, for {name}"] = None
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


def _is_pure(kind: str, options: Entry) -> bool:
    if kind == "TensorFlowOpLayer":
        return f"tf.{options.get('node_def', {}).get('op')}" in READERS
    return kind != "TFOpLambda" or bool(PURE_FUNCTIONS.fullmatch(str(options.get("function"))))


def _replacement(options: Entry, custom: dict[str, Any]) -> Any:
    """The user's function for a Lambda: named as the layer is, or as its function was."""
    function = options.get("function")
    function = function.get("config") if isinstance(function, dict) else function
    name = str(options.get("name"))
    names = name, identifier(name, "layer"), function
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
        options["name"], result.edited = "float32", True
        result.not_compared = ["the rounding of mixed precision: both sides ran in float32"]
