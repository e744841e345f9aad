"""Running ONNX files."""

from pathlib import Path

import onnxruntime

from ports.errors import PortsError


def open_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise PortsError(f"onnxruntime cannot load {path.name}: {error}") from error
