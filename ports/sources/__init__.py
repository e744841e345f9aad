"""From what the user names as a model to a live one."""

import copy
import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ports.errors import PortsError, explained
from ports.frameworks import user_code
from ports.frameworks.keras import compiled, load
from ports.frameworks.keras.compiled import Compiled
from ports.frameworks.loaded import execute
from ports.graph.training import Parts
from ports.sources.given import Given

TORCH_SUFFIXES = (".pt", ".pth", ".th", ".ckpt", ".bin", ".safetensors", ".pkl")
UNTRAINED = "weights from a file: none was given, so the model has those that its code made"
TITLES = {"keras": "Keras", "torch": "PyTorch"}


@dataclass(frozen=True)
class Options:
    """What goes with a model that is named, and not live."""

    weights: str | os.PathLike[str] | None = None
    args: dict[str, Any] | None = None
    custom_objects: Any = None
    trust: bool = False


@dataclass
class Opened:
    model: Any
    pending_weights: Path | None = None
    not_compared: list[str] = field(default_factory=list)
    input_shapes: list[str] | None = None  # what a run or a converted folder takes
    trained: bool = True  # false where code built it, and no weights were given
    live: bool = False
    compiled: Compiled | None = None
    trust: bool = False
    parts: Parts | None = None  # the setup of a PyTorch run

    @property
    def framework(self) -> str:
        if isinstance(self.model, Path):
            return "onnx"
        if load.keras_version(self.model):
            return "keras"
        if any(base.__module__ == "torch.nn.modules.module" for base in type(self.model).__mro__):
            return "torch"
        raise PortsError(
            f"Expected a Keras or PyTorch model, and got a {type(self.model).__name__}."
        )


def is_run(model: Any) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model, "config.yaml").is_file()


def open_model(model: Any, options: Options) -> Opened:
    opened = _with_weights(_open(model, options), options)
    if opened.framework == "onnx":
        raise PortsError(
            f"{model} is an ONNX file. Give the Keras or PyTorch model that it came from."
        )
    return opened


def open_two(a: Any, b: Any, options: dict[str, Any]) -> list[Opened]:
    """For two models, `weights` and `args` have a `keras_` or `torch_` prefix."""
    own = {
        side: Options(options.pop(f"{side}_weights", None), options.pop(f"{side}_args", None))
        for side in TITLES
    }
    sides = {side: dataclasses.replace(own[side], **options) for side in own}
    if is_run(a) and is_run(b):
        a, b = Path(a, "model.onnx"), Path(b, "model.onnx")
    found = []
    for model in (a, b):
        opened = _open(model, sides["keras"], lambda side: sides[side].args)
        found.append(_with_weights(opened, sides.get(opened.framework, Options())))
    return found


def _open(model: Any, options: Options, arguments: Any = None) -> Opened:
    named = isinstance(model, str | os.PathLike)
    if named and (Path(model).exists() or not user_code.REFERENCE.fullmatch(str(model))):
        return _open_path(Path(model), Path(options.weights) if options.weights else None, options)
    load.read_custom_objects(options.custom_objects)  # for its `ports.register` calls
    if not named:
        return Opened(model, live=True)
    built = user_code.build(str(model), arguments or (lambda side: options.args))
    return Opened(built, trained=False)


def _with_weights(opened: Opened, options: Options) -> Opened:
    weights = Path(options.weights) if options.weights else None
    opened.trained |= bool(weights)
    if not opened.trained:
        opened.not_compared.append(UNTRAINED)
    if opened.framework == "torch":
        from ports.frameworks.torch import load as torch_load

        opened.model = torch_load.unwrapped(opened.model)
        if weights:
            opened.model = copy.deepcopy(opened.model) if opened.live else opened.model
            torch_load.load_weights(opened.model, weights, options.trust)
    elif opened.framework == "keras":
        opened.pending_weights = weights or opened.pending_weights
        opened.compiled = opened.compiled or compiled.of_model(opened.model)
    opened.trust = options.trust
    return opened


def _open_path(path: Path, weights: Path | None, options: Options) -> Opened:
    if is_run(path):
        from ports.runs.folder import RunFolder

        folder = RunFolder(path)
        height, width, channels = folder.read_config()[0].preprocessing.shape
        trainer = folder.load_trainer(folder.saved_epoch(None))
        opened = Opened(trainer.model, weights, input_shapes=[f"{channels},{height},{width}"])
        if optimizer := getattr(trainer, "optimizer", None):
            opened.parts = Parts(optimizer, "torch.nn.functional:cross_entropy")
        return opened
    if (path / "model.py").is_file() and (path / "report.json").is_file():
        with explained(f"The port in {path} does not load"):
            takes = json.loads((path / "report.json").read_bytes())["inputs"]
            sizes = (",".join(str(n or "?") for n in end["torch_shape"][1:]) for end in takes)
            shapes = [f"{size}:{end['dtype']}" for size, end in zip(sizes, takes, strict=True)]
            return Opened(execute(path / "model.py").load(), weights, input_shapes=shapes)
    if path.suffix.lower() == ".onnx":
        return Opened(path)
    if path.suffix.lower() in TORCH_SUFFIXES:
        from ports.frameworks.torch.load import load_module

        return Opened(load_module(path, options.trust), weights)
    loaded = load.load_file(path, weights, options.custom_objects, options.trust)
    return Opened(
        loaded.model, loaded.pending_weights, loaded.not_compared, compiled=loaded.compiled
    )


def source_of(opened: Opened, given: Given) -> Any:
    """The model, ready to be called on arrays."""
    if opened.framework == "onnx":
        from ports.frameworks.onnx import Source as OnnxSource

        return OnnxSource(opened.model)
    if opened.framework == "torch":
        from ports.frameworks.torch.run import Source as TorchSource

        return TorchSource(opened.model, given.specs or Given(opened.input_shapes, None).specs)
    from ports.frameworks.keras.run import Source

    source = Source(opened.model, given.specs, closes_axes=bool(given.hints))
    source.build()
    if opened.pending_weights:
        load.load_weights(opened.model, opened.pending_weights)
    return source
