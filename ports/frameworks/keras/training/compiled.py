"""How a model was compiled, and its optimizer's state, as plain data from a file or a live model.

Files are loaded uncompiled and read here, since Keras drops the state of some without an error.
"""

import json
import zipfile
from typing import Any

import h5py
import numpy as np

from ports.frameworks.keras.saved import SavedModel, archived_weights
from ports.frameworks.opened import Compiled


def of_model(model: Any) -> Compiled | None:
    if getattr(model, "optimizer", None) is None:
        return None
    loss = getattr(model, "_compile_loss", None) or getattr(model, "compiled_loss", None)
    variables = model.optimizer.variables
    state = [np.array(v.numpy()) for v in (variables() if callable(variables) else variables)]
    loss_weights = getattr(loss, "_user_loss_weights", None)
    found = Compiled(model.optimizer, getattr(model, "loss", None) or None, loss_weights, state)
    if metrics := getattr(model, "_compile_metrics", None):
        found.metrics, found.weighted_metrics = (
            metrics._user_metrics,
            metrics._user_weighted_metrics,
        )
    elif metrics := vars(model).get("compiled_metrics"):  # Keras 2
        found.metrics, found.weighted_metrics = metrics._metrics, metrics._weighted_metrics
        found.names_metrics = metrics._built or metrics._from_serialized
    return found


def of_file(saved: SavedModel) -> Compiled | None:
    found = None
    if saved.form == "h5":
        with h5py.File(saved.path) as file:
            if config := file.attrs.get("training_config"):
                found = _compiled(json.loads(config), saved)
                group = file.get("optimizer_weights")
                found.state = [group[name][()] for name in _names(group)] if group else []
                found.weight_names = {name: _names(x) for name, x in file["model_weights"].items()}
    elif config := saved.config.get("compile_config") or saved.training:
        found = _compiled(config, saved)
        if saved.form == "keras":
            with zipfile.ZipFile(saved.path) as archive, archived_weights(archive) as file:
                group = file.get("optimizer/vars", {})
                found.state = [group[str(place)][()] for place in range(len(group))]
        else:
            found.lost = "it is not read from a SavedModel or beside a .json; save as .keras or .h5"
    return found if found and found.optimizer else None


def _compiled(config: dict[str, Any], saved: SavedModel) -> Compiled:
    optimizer = config.get("optimizer_config") or config.get("optimizer")
    found = Compiled(
        optimizer, config.get("loss"), config.get("loss_weights"), version=saved.version
    )
    found.metrics, found.weighted_metrics = config.get("metrics"), config.get("weighted_metrics")
    lists = (each for each in (found.metrics, found.weighted_metrics) if isinstance(each, list))
    entries = [
        entry for listed in lists for each in listed if isinstance(each, list) for entry in each
    ]
    # These forms hold them as they were after a step, if there was one: objects, for each output.
    was_built = bool(entries) and not any(isinstance(entry, str) for entry in entries)
    found.names_metrics = saved.form != "keras" and was_built
    return found


def _names(group: Any) -> list[str]:
    return np.asarray(group.attrs.get("weight_names", ())).astype(str).tolist()
