"""Move models between Keras and PyTorch. Importing this package loads neither."""

import os

from ports.errors import PortsError

# onnxruntime sends telemetry unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.1.0"
__all__ = ["PortsError"]
