"""From what the user names as a model to a live one and its graph."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ports.conversion.inputs import Given
from ports.errors import PortsError
from ports.frameworks import user_code
from ports.frameworks.keras import load
from ports.frameworks.process import silenced
from ports.graph.core import Graph

if TYPE_CHECKING:
    from ports.frameworks.keras.run import Source


def read_keras(
    model: Any,
    given: Given,
    weights: Path | None,
    arguments: dict[str, Any],
    custom_objects: Any,
    trust: bool,
) -> tuple["Source", Graph, list[str]]:
    """The model, its graph, and what a comparison with it leaves out."""
    named = isinstance(model, str | os.PathLike)
    if named and (Path(model).exists() or not user_code.REFERENCE.fullmatch(str(model))):
        loaded = _open(Path(model), weights, custom_objects, trust)
    else:
        load.read_custom_objects(custom_objects)  # for its `ports.register` calls
        with silenced():
            live = user_code.build(str(model), arguments) if named else model
        loaded = load.Loaded(live, weights)
    if load.keras_version(loaded.model) is None:
        raise PortsError(f"Expected a Keras model, and got a {type(loaded.model).__name__}.")

    with silenced():
        from ports.frameworks.keras.read import read
        from ports.frameworks.keras.run import Source

        source = Source(loaded.model, given.specs, closes_axes=bool(given.hints))
        source.build()
        if loaded.pending_weights:
            load.load_weights(loaded.model, loaded.pending_weights)
        return source, read(source), loaded.not_compared


def _open(path: Path, weights: Path | None, custom_objects: Any, trust: bool) -> load.Loaded:
    if not (path / "config.yaml").is_file():
        return load.load_file(path, weights, custom_objects, trust)
    from ports.runs.folder import RunFolder

    folder = RunFolder(path)
    if folder.read_config()[0].framework != "keras":
        raise PortsError(f"{path} is a PyTorch run already.")
    return load.Loaded(folder.load_trainer(folder.saved_epoch(None)).model, weights)
