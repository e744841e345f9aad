"""Opening one model, whatever its form."""

import json
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ports.errors import PortsError, explained
from ports.framework import KERAS_AND_TORCH, Framework
from ports.frameworks import user_code
from ports.frameworks.adapter import ADAPTERS, TORCH, as_model
from ports.frameworks.loaded import execute
from ports.frameworks.opened import CustomObjects, Opened, read_custom_objects
from ports.frameworks.source import Source
from ports.sources.code import Arguments, open_code
from ports.sources.given import Given
from ports.sources.open_lengths import open_lengths
from ports.sources.own_rows import find_own_rows
from ports.sources.runs import is_run, open_run

TORCH_SUFFIXES = (".pt", ".pth", ".th", ".ckpt", ".bin", ".safetensors", ".pkl")
HUB = "hf:"
UNTRAINED = "weights from a file: none was given, so the model has those that its code made"
STOCK_PACKAGES = ("torch.nn.", "keras.src.", "tf_keras.src.")

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Options:
    """What goes with a model that is named, and not live."""

    weights: File | None = None
    args: dict[str, Any] | None = None
    custom_objects: CustomObjects = None
    trust: bool = False


def open_model(model: Any, options: Options) -> Opened:
    opened = open_without_weights(
        model, options, dict.fromkeys(KERAS_AND_TORCH, options.args or {}), "--args"
    )
    if opened.framework is Framework.ONNX:
        raise PortsError(
            f"{model} is an ONNX file. Give the Keras or PyTorch model that it came from."
        )
    if options.args and not opened.make_again:
        if type(opened.model).__module__.startswith(STOCK_PACKAGES):
            raise PortsError(
                "--args is for a class or function that is named as file.py:name, "
                "or for a model of a class of your own."
            )
        opened.args = options.args
    return with_weights(opened, options.weights, "--weights")


def open_without_weights(model: Any, options: Options, arguments: Arguments, flag: str) -> Opened:
    """`flag` is where the user gives `arguments`, for messages."""
    named = isinstance(model, str | os.PathLike)
    if checkpoint := named and _checkpoint_of(model):
        read_custom_objects(options.custom_objects)
        opened = TORCH.open_checkpoint(checkpoint, options.trust)
    elif named and (Path(model).exists() or not user_code.REFERENCE.fullmatch(str(model))):
        opened = _open_path(Path(model), options)
    else:
        read_custom_objects(options.custom_objects)  # for its `ports.register` calls
        if named:
            opened = open_code(str(model), arguments, flag)
        else:
            opened = Opened(as_model(model), live=True, shared=True)
    opened.trust = options.trust
    return opened


def _checkpoint_of(model: File) -> str:
    """The name or the folder of a `transformers` checkpoint. Only `hf:` may reach the network."""
    if isinstance(model, str) and model.startswith(HUB) and not Path(model).exists():
        return model.removeprefix(HUB)
    config = Path(model) / "config.json"
    is_checkpoint = config.is_file() and b'"model_type"' in config.read_bytes()
    return str(model) if is_checkpoint else ""


def with_weights(opened: Opened, file: File | None, flag: str) -> Opened:
    weights = Path(file) if file else None
    if opened.architecture and not weights:
        raise PortsError(
            f"{opened.architecture} holds only the architecture. Pass its weights with {flag}."
        )
    if weights:
        opened.trained = True
    if not opened.trained:
        opened.not_compared.append(UNTRAINED)
    ADAPTERS[opened.framework].prepare(opened, weights)
    return opened


def _open_path(path: Path, options: Options) -> Opened:
    if is_run(path):
        return open_run(path)
    if (path / "model.py").is_file() and (path / "report.json").is_file():
        return _open_port(path)
    if path.suffix.lower() == ".onnx":
        return Opened(path)
    framework = Framework.TORCH if path.suffix.lower() in TORCH_SUFFIXES else Framework.KERAS
    return ADAPTERS[framework].open_file(path, options.custom_objects, options.trust)


def _open_port(folder: Path) -> Opened:
    with explained(f"The port in {folder} does not load"):
        shapes, report = [], json.loads((folder / "report.json").read_bytes())
        for taken in report["inputs"]:
            sizes = ",".join(str(size or "?") for size in taken["torch_shape"][1:])
            shapes.append(f"{sizes}:{taken['dtype']}")
        opened = Opened(execute(folder / "model.py").load(), input_shapes=shapes)
    if report.get("generates"):
        opened.not_compared.append("the port's `generate`, since only its model is called")
    return opened


def source_of(opened: Opened, given: Given) -> Source:
    """The model, ready to be called on arrays."""
    if opened.framework is Framework.ONNX:
        from ports.frameworks.onnx import Source as OnnxSource

        return OnnxSource(opened.model)
    if opened.framework is Framework.TORCH and not given.specs:
        given.default_to(TORCH.own_example(opened.model))
    elif opened.framework is Framework.TORCH and TORCH.takes_keywords(opened.model):
        _name_shapes(opened, given)
    inputs = given.specs
    if not inputs and opened.framework is Framework.TORCH:  # a Keras model says what it takes
        inputs = Given(opened.input_shapes, None).specs
    source = ADAPTERS[opened.framework].source(opened, inputs, closes_axes=bool(given.hints))
    find_own_rows(source, given)
    if getattr(source, "takes_a_dict", False):
        open_lengths(source, given)
    return source


def _name_shapes(opened: Opened, given: Given) -> None:
    """A tokenizer's outputs are seldom the first arguments of a model, in their order."""
    if given.hints and not isinstance(given.specs, dict):
        with suppress(PortsError):  # it has no example of its own
            example = given.arrays or TORCH.own_example(opened.model)
            if isinstance(example, dict):
                given.name_shapes(example)


def file_of(model: object) -> str | None:
    """The file that defines the class of a live model."""
    return getattr(sys.modules.get(type(model).__module__), "__file__", None)
