"""Writing and running ONNX files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime

from ports.errors import PortsError, explained
from ports.files import leading_bytes
from ports.graph.core import Value

if TYPE_CHECKING:
    import onnx

OPSET = 18  # the lowest that torch.onnx writes natively, and the highest that tf2onnx does
MAX_FILE_BYTES = 2_100_000_000  # just under protobuf's 2 GiB

Exporter = Callable[[], "onnx.ModelProto"]


@dataclass(frozen=True)
class Names:
    inputs: list[str]
    outputs: list[str]


def exported(exporter: Exporter, opset: int) -> "onnx.ModelProto":
    advice = [f"Opset {OPSET} suits both frameworks."] * (opset != OPSET)
    with explained(f"The exporter failed at opset {opset}", *advice):
        proto = exporter()
    # torch.onnx keeps another opset, without failing, where it cannot convert to the one asked for.
    written = next(entry.version for entry in proto.opset_import if not entry.domain)
    if written != opset:
        raise PortsError(f"The exporter cannot write this model in opset {opset}.", *advice)
    # It also notes each node's stack trace, with the paths of this machine.
    for node in proto.graph.node:
        del node.metadata_props[:]
    return proto


def open_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    with explained(f"onnxruntime cannot load {path.name}"):
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


class Source:
    """An ONNX file, called as the live models are."""

    framework, name = "onnxruntime", ""

    def __init__(self, path: Path) -> None:
        leading_bytes(path)
        self.session = open_session(path)
        self.inputs = [
            Value(
                (None, *(size if isinstance(size, int) else None for size in entry.shape[1:])),
                entry.type.removeprefix("tensor(")[:-1].replace("float", "float32"),
                entry.name,
            )
            for entry in self.session.get_inputs()
        ]

    def run(self, arrays: list[np.ndarray], on_layer: object) -> list[np.ndarray]:
        return self.session.run(None, {v.name: x for v, x in zip(self.inputs, arrays, strict=True)})
