"""Writing and running ONNX files."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime

from ports.errors import PortsError, explained, users_code
from ports.files import leading_bytes
from ports.framework import Framework
from ports.frameworks.rounding import Rounding
from ports.frameworks.source import OnLayer
from ports.frameworks.structures import Naming
from ports.frameworks.thresholds import Thresholds
from ports.graph.core import Value

if TYPE_CHECKING:
    import onnx

OPSET = 18  # the lowest that torch.onnx writes natively, and the highest that tf2onnx does
MAX_FILE_BYTES = 2_100_000_000  # just under protobuf's 2 GiB
EXPORT_THE_REST = "Write that step in other ops, or export the parts before and after it."
# Its codes, and the path of a draft.
RUNTIME_PREAMBLE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .* failed:)?")

Exporter = Callable[[], "onnx.ModelProto"]


@dataclass(frozen=True)
class Names:
    inputs: list[str]
    outputs: list[str]


def exported(exporter: Exporter, opset: int) -> "onnx.ModelProto":
    advice = [f"Opset {OPSET} suits both frameworks." if opset != OPSET else EXPORT_THE_REST]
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

    framework = Framework.ONNX
    name = ""

    def __init__(self, path: Path) -> None:
        leading_bytes(path)
        self.path, self.session = path, open_session(path)
        self.state: list[str] = []
        self.inputs = [
            Value(
                (None, *(size if isinstance(size, int) else None for size in entry.shape[1:])),
                entry.type.removeprefix("tensor(")[:-1].replace("float", "float32"),
                entry.name,
            )
            for entry in self.session.get_inputs()
        ]
        self.input_naming = Naming([value.name for value in self.inputs], keyed=True)
        self.output_naming = Naming([y.name for y in self.session.get_outputs()], keyed=True)

    def run(
        self,
        arrays: list[np.ndarray],
        on_layer: OnLayer | None = None,
        rounding: Rounding | None = None,
    ) -> list[np.ndarray]:
        """The file has no layers to listen to, so it rounds otherwise only at its two ends."""
        if rounding:
            arrays = [rounding.before("", x, False) if x.dtype == np.float32 else x for x in arrays]
        feed = {value.name: array for value, array in zip(self.inputs, arrays, strict=True)}
        with users_code():
            outputs = self.session.run(None, feed)
        for place, y in enumerate(outputs):
            if rounding and y.dtype == np.float32:
                outputs[place] = rounding.after(y, min(1.0, float(np.abs(y).max(initial=0))))
        return outputs

    @contextmanager
    def watching(self, found: Thresholds) -> Iterator[None]:
        from ports.frameworks.onnx_thresholds import read_thresholds

        read_thresholds(self.path, found)
        yield

    def caveats(self, arrays: list[np.ndarray]) -> list[str]:
        return []
