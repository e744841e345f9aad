"""From what the user names as a model to a live one."""

import inspect
import json
import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ports import tolerances
from ports.errors import PortsError, explained
from ports.framework import KERAS_AND_TORCH, Framework
from ports.frameworks import user_code
from ports.frameworks.adapter import ADAPTERS
from ports.frameworks.loaded import execute
from ports.frameworks.opened import CustomObjects, Opened, read_custom_objects
from ports.frameworks.source import Source
from ports.graph.training import Parts
from ports.report.result import Report
from ports.sources.given import Given

TORCH_SUFFIXES = (".pt", ".pth", ".th", ".ckpt", ".bin", ".safetensors", ".pkl")
UNTRAINED = "weights from a file: none was given, so the model has those that its code made"
FRAMEWORKS = {
    "torch": Framework.TORCH,
    "keras": Framework.KERAS,
    "tf_keras": Framework.KERAS,
    "tensorflow": Framework.KERAS,
}
STOCK_PACKAGES = ("torch.nn.", "keras.src.", "tf_keras.src.")

# For code that makes a model, by its framework.
Arguments = Mapping[Framework, dict[str, Any] | None]


@dataclass(frozen=True)
class Options:
    """What goes with a model that is named, and not live."""

    weights: str | os.PathLike[str] | None = None
    args: dict[str, Any] | None = None
    custom_objects: CustomObjects = None
    trust: bool = False


def is_run(model: Any) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model, "config.yaml").is_file()


def export_run(run: Path, out: Path, opset: int, force: bool) -> Report:
    """A run exports itself, since its file also holds its classes and its preprocessing."""
    from ports.runs import export

    error = export.export_run(run, out, opset, force)
    return Report(ok=True, error=error, tolerance=tolerances.OUTPUTS)


def file_of(model: Any) -> str | None:
    """The file that defines the class of a live model."""
    return getattr(sys.modules.get(type(model).__module__), "__file__", None)


def open_model(model: Any, options: Options) -> Opened:
    opened = _open(model, options, dict.fromkeys(KERAS_AND_TORCH, options.args), "--args")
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
    return _with_weights(opened, options.weights, "--weights")


def open_two(a: Any, b: Any, options: dict[str, Any]) -> list[Opened]:
    """For two models, `weights` and `args` have a `keras_` or `torch_` prefix."""
    weights = {side: options.pop(f"{side}_weights", None) for side in KERAS_AND_TORCH}
    arguments = {side: options.pop(f"{side}_args", None) for side in KERAS_AND_TORCH}
    for name in options.keys() & {"weights", "args"}:
        raise PortsError(f"Say whose they are: pass keras_{name} or torch_{name}.")
    if is_run(a) and is_run(b):
        a, b = Path(a, "model.onnx"), Path(b, "model.onnx")
    common, flags = Options(**options), "--keras-args or --torch-args"
    pair = [_open(model, common, arguments, flags) for model in (a, b)]
    for side in KERAS_AND_TORCH:
        title, flag = side.label, f"--{side}-weights"
        candidates = [opened for opened in pair if opened.framework == side]
        if arguments[side] and not any(opened.make_again for opened in candidates):
            raise PortsError(
                f"--{side}-args applies to neither model: it is for a {title} class or function "
                "that is named as file.py:name."
            )
        takers = _takers(candidates, title, flag) if weights[side] else []
        for opened in candidates:
            takes = any(opened is taker for taker in takers)
            _with_weights(opened, weights[side] if takes else None, flag)
        if len(takers) == 2:
            pair[0].not_compared.append(f"the weights: both models were given {weights[side]}")
    return pair


def _takers(candidates: list[Opened], title: str, flag: str) -> list[Opened]:
    """Which of a framework's models take its weights. Of two, neither loses any of its own."""
    if not candidates:
        raise PortsError(f"{flag} applies to neither model, since neither is a {title} model.")
    if len(candidates) == 1:
        return candidates
    for opened in candidates:
        opened.trained = opened.trained or _loads_its_own_weights(opened)
    if takers := [opened for opened in candidates if not opened.trained]:
        return takers
    raise PortsError(
        f"Both are {title} models with weights of their own, and {flag} could be for either.",
        "Save the model with the weights that are meant, and name that file.",
    )


def _loads_its_own_weights(opened: Opened) -> bool:
    """Code that loads its weights gives the same ones twice, and code that draws them does not."""
    if opened.make_again is None:
        return False

    arrays = ADAPTERS[opened.framework].made_weights
    first, second = arrays(opened.model), arrays(opened.make_again(**opened.args))
    return bool(first) and all(map(np.array_equal, first, second))


def _open(model: Any, options: Options, arguments: Arguments, flag: str) -> Opened:
    named = isinstance(model, str | os.PathLike)
    if named and (Path(model).exists() or not user_code.REFERENCE.fullmatch(str(model))):
        opened = _open_path(Path(model), options)
    else:
        read_custom_objects(options.custom_objects)  # for its `ports.register` calls
        if named:
            opened = _open_code(str(model), arguments, flag)
        else:
            opened = Opened(model, live=True, shared=True)
    opened.trust = options.trust
    return opened


def _open_code(reference: str, arguments: Arguments, flag: str) -> Opened:
    module, item = user_code.look_up(reference)
    if not (inspect.isclass(item) or inspect.isroutine(item)):
        return Opened(item, trained=False, shared=module.__name__ == reference.rpartition(":")[0])

    # Which framework's arguments are meant for a function shows only in the model that it makes.
    likely = _likely_framework(module, item)
    choices = [arguments[likely] or {}]
    choices += [
        arguments[side] or {} for side in KERAS_AND_TORCH if (arguments[side] or {}) not in choices
    ]
    failures = []

    def make(**keywords: Any) -> Any:
        return user_code.call(reference, item, keywords, flag)

    for chosen in choices:
        try:
            with _watching():
                model = make(**_with_new_lists(chosen))
            opened = Opened(model, trained=False, maker=item, make_again=make, args=chosen)
        except PortsError as failure:
            failures.append(failure)
            continue
        if (arguments.get(opened.framework) or {}) == chosen:
            return opened
    raise failures[0] if failures else PortsError(f"{reference} makes models of both frameworks.")


def _watching() -> AbstractContextManager[None]:
    """A PyTorch model forgets how it was made, and making a big one again is dear."""
    if "torch" not in sys.modules:
        return nullcontext()
    return ADAPTERS[Framework.TORCH].construction().watching()


def _with_new_lists(item: Any) -> Any:
    """A constructor may change a list that it is given, which is needed again."""
    if type(item) is dict:
        return {key: _with_new_lists(value) for key, value in item.items()}
    return [_with_new_lists(value) for value in item] if type(item) is list else item


def _likely_framework(module: ModuleType, maker: Any) -> Framework:
    names = [base.__module__ for base in getattr(maker, "__mro__", ())]
    names += (used.__name__ for used in vars(module).values() if inspect.ismodule(used))
    packages = (name.partition(".")[0] for name in names)
    return next(
        (FRAMEWORKS[package] for package in packages if package in FRAMEWORKS), Framework.TORCH
    )


def _with_weights(opened: Opened, file: str | os.PathLike[str] | None, flag: str) -> Opened:
    weights = Path(file) if file else None
    if opened.architecture and not weights:
        raise PortsError(
            f"{opened.architecture} holds only the architecture. Pass its weights with {flag}."
        )
    opened.trained |= bool(weights)
    if not opened.trained:
        opened.not_compared.append(UNTRAINED)
    ADAPTERS[opened.framework].prepare(opened, weights)
    return opened


def _open_path(path: Path, options: Options) -> Opened:
    if is_run(path):
        from ports.runs.folder import RunFolder

        folder = RunFolder(path)
        height, width, channels = folder.read_config()[0].preprocessing.shape
        trainer = folder.load_trainer(folder.saved_epoch(None))
        opened = Opened(trainer.model, input_shapes=[f"{channels},{height},{width}"])
        if optimizer := getattr(trainer, "optimizer", None):
            opened.parts = Parts(optimizer, "torch.nn.functional:cross_entropy")
        return opened
    if (path / "model.py").is_file() and (path / "report.json").is_file():
        with explained(f"The port in {path} does not load"):
            takes = json.loads((path / "report.json").read_bytes())["inputs"]
            sizes = (",".join(str(n or "?") for n in end["torch_shape"][1:]) for end in takes)
            shapes = [f"{size}:{end['dtype']}" for size, end in zip(sizes, takes, strict=True)]
            return Opened(execute(path / "model.py").load(), input_shapes=shapes)
    if path.suffix.lower() == ".onnx":
        return Opened(path)
    framework = Framework.TORCH if path.suffix.lower() in TORCH_SUFFIXES else Framework.KERAS
    return ADAPTERS[framework].open_file(path, options.custom_objects, options.trust)


def source_of(opened: Opened, given: Given) -> Source:
    """The model, ready to be called on arrays."""
    if opened.framework is Framework.ONNX:
        from ports.frameworks.onnx import Source as OnnxSource

        return OnnxSource(opened.model)
    inputs = given.specs
    if not inputs and opened.framework is Framework.TORCH:  # a Keras model says what it takes
        inputs = Given(opened.input_shapes, None).specs
    return ADAPTERS[opened.framework].source(opened, inputs, closes_axes=bool(given.hints))
