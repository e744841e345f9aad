"""Move models between Keras and PyTorch. Importing this package loads neither."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from ports.errors import MismatchError, PortsError

if TYPE_CHECKING:
    from ports.comparison import assert_parity, compare, compare_training
    from ports.comparison.preprocessing import compare_preprocessing
    from ports.comparison.transfer import transfer_weights
    from ports.conversion import convert
    from ports.conversion.export import export_onnx
    from ports.ops.custom import register
    from ports.report.result import Report

# onnxruntime sends telemetry unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.1.0"
__all__ = [
    "MismatchError",
    "PortsError",
    "Report",
    "assert_parity",
    "compare",
    "compare_preprocessing",
    "compare_training",
    "convert",
    "export_onnx",
    "register",
    "transfer_weights",
]

# Imported on first use, so that a command pays only for what it needs.
_HOMES = {
    "Report": "report.result",
    "assert_parity": "comparison",
    "compare": "comparison",
    "compare_preprocessing": "comparison.preprocessing",
    "compare_training": "comparison",
    "convert": "conversion",
    "export_onnx": "conversion.export",
    "register": "ops.custom",
    "transfer_weights": "comparison.transfer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ports' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ports.{_HOMES[name]}"), name)
