"""What a saved Keras model is, found from its content, without Keras and without running it."""

import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import h5py

from ports.errors import PortsError, explained
from ports.files import leading_bytes

MAX_CONFIG_BYTES = 64 << 20
MAX_UNPACKED_BYTES = 16 << 30
WEIGHTS_MEMBER = "model.weights.h5"
WEIGHTS_ONLY = (
    "holds weights but no architecture. Give the model as model.json or file.py:name, "
    "and this file as --weights."
)


@dataclass(frozen=True)
class SavedModel:
    path: Path
    form: str  # h5, keras, json or folder
    config: dict[str, Any]
    version: str
    backend: str = "tensorflow"
    training: dict[str, Any] | None = None  # how a SavedModel was compiled

    @property
    def major(self) -> int:
        return 3 if self.version.startswith("3") else 2


def form_of(path: Path) -> str:
    """By content: TensorFlow up to 2.12 wrote HDF5 into files named `.keras`."""
    if path.is_dir():
        return "folder"
    start = leading_bytes(path)
    if start.startswith(b"PK"):
        return "keras"
    if start.startswith(b"\x89HDF"):
        return "h5"
    if path.suffix.lower() == ".json":
        return "json"
    raise PortsError(f"{path} is not a Keras file: .keras, .h5, .json, or a SavedModel folder.")


def inspect_saved(path: Path) -> SavedModel:
    form = form_of(path)
    read = {"h5": _read_h5, "keras": _read_archive, "json": _read_json, "folder": _read_folder}[
        form
    ]
    with explained(f"{path} is truncated or damaged"):
        saved = read(path)
    if not isinstance(saved.config, dict) or "class_name" not in saved.config:
        raise PortsError(f"{path} does not describe a Keras model.")
    if saved.version.startswith(("0.", "1.")):
        raise PortsError(f"{path} is from Keras {saved.version}; save it again with Keras 2 or 3.")
    return saved


def weights_suffix(path: Path) -> str:
    """The suffix by which Keras knows this form of weights file, if the file is safe to read."""
    form = form_of(path)
    with explained(f"{path} is truncated or damaged"):
        if form == "h5":
            with h5py.File(path) as file:
                _refuse_outside_links(file, path)
                return ".h5" if {"layer_names", "model_config"} & {*file.attrs} else ".weights.h5"
        if form == "keras":
            with zipfile.ZipFile(path) as archive:
                _check_archive(archive, path)
            return ".keras"
    raise PortsError(f"{path} is not a weights file: .h5, .keras, or a TensorFlow checkpoint.")


def archived_weights(archive: zipfile.ZipFile) -> h5py.File:
    """From memory, since each step back in a member would read it again from its start."""
    return h5py.File(io.BytesIO(archive.read(WEIGHTS_MEMBER)))


def _check_archive(archive: zipfile.ZipFile, path: Path) -> None:
    if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise PortsError(f"{path} unpacks to over {MAX_UNPACKED_BYTES >> 30} GB, the limit.")
    for name in archive.namelist():  # Keras unpacks the archive if it has assets
        member = PurePosixPath(name.replace("\\", "/"))
        if member.is_absolute() or ".." in member.parts:
            raise PortsError(
                f"{path} would unpack {name} outside its folder, which is not allowed."
            )
    with archived_weights(archive) as weights:
        _refuse_outside_links(weights, path)


def _refuse_outside_links(file: h5py.File, path: Path) -> None:
    """HDF5 can take data from any other file on the machine, which would end up in the port."""

    def outside(name: str, link: Any) -> str | None:
        item = None if isinstance(link, h5py.ExternalLink | h5py.SoftLink) else file[name]
        stored_outside = isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)
        return name if item is None or stored_outside else None

    if name := file.visititems_links(outside):
        raise PortsError(f"{path} takes {name} from another file, which is not allowed.")


def _parse(text: str | bytes) -> Any:
    if len(text) > MAX_CONFIG_BYTES:
        raise PortsError(f"The architecture takes over {MAX_CONFIG_BYTES >> 20} MB, the limit.")
    return json.loads(text)


def _text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _read_h5(path: Path) -> SavedModel:
    with h5py.File(path) as file:
        if "model_config" not in file.attrs:
            raise PortsError(f"{path} {WEIGHTS_ONLY}")
        _refuse_outside_links(file, path)
        version, backend = (_text(file.attrs.get(key, "")) for key in ("keras_version", "backend"))
        return SavedModel(path, "h5", _parse(file.attrs["model_config"]), version, backend)


def _read_archive(path: Path) -> SavedModel:
    with zipfile.ZipFile(path) as archive:
        if "config.json" not in archive.namelist():
            raise PortsError(f"{path} is a zip archive, but not a Keras model.")
        _check_archive(archive, path)
        config, metadata = (
            _parse(archive.open(name).read(MAX_CONFIG_BYTES + 1))
            for name in ("config.json", "metadata.json")
        )
        return SavedModel(path, "keras", config, metadata["keras_version"])


def _read_json(path: Path) -> SavedModel:
    with path.open("rb") as file:
        config = _parse(file.read(MAX_CONFIG_BYTES + 1))
    if isinstance(config, str):  # from `json.dump(model.to_json(), file)`
        config = _parse(config)
    if not isinstance(config, dict):
        raise PortsError(f"{path} does not describe a Keras model.")
    version = config.get("keras_version", "3" if "module" in config else "2")
    return SavedModel(path, "json", config, version, config.get("backend", "tensorflow"))


def _read_folder(path: Path) -> SavedModel:
    """Of a SavedModel with a Keras config, only that is read. Its graph could do anything."""
    if not (path / "saved_model.pb").is_file():
        raise PortsError(f"{path} is neither a SavedModel nor a run folder.")
    if (path / "keras_metadata.pb").is_file():
        from tf_keras.protobuf.saved_metadata_pb2 import SavedMetadata

        nodes = SavedMetadata.FromString((path / "keras_metadata.pb").read_bytes()).nodes
        text = next(node.metadata for node in nodes if node.node_path == "root")
    else:  # before TensorFlow 2.5
        from tensorflow.core.protobuf.saved_model_pb2 import SavedModel as Proto

        graph = Proto.FromString((path / "saved_model.pb").read_bytes()).meta_graphs[0]
        text = next((node.user_object.metadata for node in graph.object_graph_def.nodes), "")
    root = _parse(text)
    config = {"class_name": root["class_name"], "config": root.get("config", {})}
    return SavedModel(
        path, "folder", config, root.get("keras_version", "2"), training=root.get("training_config")
    )
