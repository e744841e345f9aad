"""Loading a saved model with the Keras that gave it its meaning: `tf_keras` for version 2 files."""

import importlib
import json
import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import h5py
import numpy as np

from ports.errors import PortsError, explained
from ports.frameworks.host import borrowed
from ports.frameworks.keras.saved import SavedModel, inspect_saved, weights_suffix
from ports.frameworks.keras.screening import Screened, screen
from ports.frameworks.keras.training.compiled import of_file
from ports.frameworks.opened import CustomObjects, Opened, keras_version, read_custom_objects
from ports.frameworks.process import prefer_keras_2, without_extras


def import_keras(major: int) -> ModuleType:
    if major == 2:
        prefer_keras_2()
    with without_extras():
        return importlib.import_module("tf_keras" if major == 2 else "keras")


def load_file(path: Path, custom_objects: CustomObjects, trust: bool) -> Opened:
    if (path / "saved_model.pb").exists():
        import_keras(2)
        from ports.frameworks.keras import saved_graph

        if saved_graph.holds_only_a_graph(path):
            read_custom_objects(custom_objects)  # for its `ports.register` calls
            return saved_graph.load(path, trust)
    saved = inspect_saved(path)
    keras = import_keras(saved.major)
    if saved.major == 2 and isinstance(custom_objects, str | os.PathLike):
        with borrowed() as call:
            call.enter_context(_as_tf_keras(keras))
    custom = read_custom_objects(custom_objects)
    for name, item in custom.items():
        if keras_version(item) not in (None, saved.major) and f'"{name}"' in json.dumps(
            saved.config
        ):
            raise PortsError(
                f"{path} is from Keras {saved.major}, and the custom {name} is not.",
                f"Derive it from {keras.__name__}.layers.Layer.",
            )
    # What the file imports from Keras itself would only shadow the stock classes.
    custom = {name: item for name, item in custom.items() if not _is_stock(name, item)}
    screened = screen(saved, keras, custom, trust)
    custom |= {key: _layer_from(keras, function) for key, function in screened.functions.items()}
    advice = ["A Lambda layer's code loads only in the Python that saved it."] if trust else []
    with explained(f"Keras {saved.major} cannot load {path}", *advice):
        model = _build(keras, saved, screened, custom, trust)
    own = path / "variables/variables" if saved.form == "folder" else None
    with explained(f"{path} is truncated or damaged"):
        compiled = of_file(saved)
    if compiled:
        compiled.custom_objects = custom
        compiled.is_float16 = screened.mixed_dtype == "float16"
    opened = Opened(model, own, screened.not_compared, compiled=compiled)
    opened.mixed_dtype = screened.mixed_dtype
    if saved.form == "json":
        opened.trained, opened.architecture = False, path
    return opened


def load_weights(model: Any, path: Path) -> None:
    checkpoint = Path(f"{path}.index").is_file()
    suffix = "" if checkpoint else weights_suffix(path)
    with explained(f"The weights in {path} do not fit the model"):
        if checkpoint:
            model.load_weights(str(path)).expect_partial().assert_existing_objects_matched()
        else:
            with _staged(path, suffix) as staged:
                model.load_weights(str(staged))


def restore_weights_on_return(model: Any) -> None:
    """For the caller's own model, which Keras cannot copy, before a weights file is put into it."""
    variables = [*model.variables, *(v for metric in model.metrics for v in metric.variables)]
    for layer in model._flatten_layers():  # such a file fills the optimizers too
        state = getattr(getattr(layer, "optimizer", None), "variables", [])
        variables += state() if callable(state) else state
    with borrowed() as call:
        for variable in variables:
            if hasattr(variable, "assign"):  # Keras 2 lists a lookup table among them
                call.callback(variable.assign, np.array(variable.numpy()))


def _is_stock(name: str, item: Any) -> bool:
    from_keras = str(getattr(item, "__module__", "")).startswith(("keras.src.", "tf_keras.src."))
    return from_keras and name == getattr(item, "__name__", name)


@contextmanager
def _as_tf_keras(keras: ModuleType) -> Iterator[None]:
    """The custom layers of a Keras 2 file were written when `tf.keras` was Keras 2."""
    import tensorflow as tf

    alias = "tensorflow.keras"

    def withdraw() -> dict[str, ModuleType]:
        names = [name for name in list(sys.modules) if f"{name}.".startswith(f"{alias}.")]
        return {name: sys.modules.pop(name) for name in names}

    attribute, modules = tf.keras, withdraw()
    tf.keras = sys.modules[alias] = keras
    for name, item in vars(keras).items():
        if isinstance(item, ModuleType):
            sys.modules[f"{alias}.{name}"] = item
    try:
        yield
    finally:
        withdraw()
        sys.modules.update(modules)
        tf.keras = attribute


def _layer_from(keras: ModuleType, function: Any) -> type:
    """A stand-in class that Keras can deserialise into a Lambda around the user's function."""
    import tensorflow as tf

    def upsample_from_corners(x: Any) -> Any:
        size = [
            n * factor for n, factor in zip(tf.unstack(tf.shape(x)[1:3]), function, strict=True)
        ]
        return tf.compat.v1.image.resize_bilinear(x, size)

    class Replaced:
        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            if isinstance(function, type):
                return function(name=config["name"])
            return keras.layers.Lambda(
                function if callable(function) else upsample_from_corners, **config
            )

    return Replaced


def _build(
    keras: ModuleType, saved: SavedModel, screened: Screened, custom: dict[str, Any], trust: bool
) -> Any:
    text = json.dumps(screened.config)
    if saved.form in ("json", "folder"):
        if saved.major == 2 and "module" not in screened.config:
            return keras.models.model_from_json(text, custom)
        return keras.saving.deserialize_keras_object(screened.config, custom, safe_mode=not trust)
    with _staged(saved.path, f".{saved.form}", text if screened.edited else None) as staged:
        return keras.models.load_model(str(staged), custom, compile=False, safe_mode=not trust)


@contextmanager
def _staged(path: Path, suffix: str, config: str | None = None) -> Iterator[Path]:
    """The file under the suffix that Keras knows its form by, with `config` if one is given."""
    with tempfile.TemporaryDirectory(prefix="ports-") as folder:
        staged = Path(folder, f"model{suffix}")
        if config is None:
            staged.symlink_to(path.absolute())
        elif suffix == ".h5":
            with h5py.File(shutil.copyfile(path, staged), "r+") as file:
                file.attrs["model_config"] = config
        else:
            with zipfile.ZipFile(path) as source, zipfile.ZipFile(staged, "w") as target:
                for name in source.namelist():
                    target.writestr(name, config if name == "config.json" else source.read(name))
        yield staged
