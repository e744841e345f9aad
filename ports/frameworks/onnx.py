"""Running ONNX files."""

from pathlib import Path

import onnxruntime

from ports.errors import explained


def open_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    with explained(f"onnxruntime cannot load {path.name}"):
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
