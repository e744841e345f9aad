"""A run's ONNX file, with what its metadata says about classes and preprocessing."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ports.errors import PortsError
from ports.frameworks.onnx import open_session
from ports.frameworks.trainer import Preprocessing

MODEL_FILE = "model.onnx"
VALUES_PER_BATCH = 1 << 20


def metadata(
    class_names: list[str], preprocessing: Preprocessing, channels_first: bool
) -> dict[str, str]:
    layout = "NCHW" if channels_first else "NHWC"
    return {
        "class_names": json.dumps(class_names),
        "preprocessing": json.dumps({**dataclasses.asdict(preprocessing), "layout": layout}),
    }


class Classifier:
    def __init__(self, path: Path) -> None:
        self._session = open_session(path)
        stored = self._session.get_modelmeta().custom_metadata_map
        try:
            self.class_names: list[str] = json.loads(stored["class_names"])
            steps = json.loads(stored["preprocessing"])
            self._channels_first = steps.pop("layout") == "NCHW"
            self.preprocessing = Preprocessing(**steps)
        except (KeyError, TypeError, ValueError) as error:
            raise PortsError(f"{path} was not exported from a run: it lacks metadata.") from error

    def logits(self, inputs: np.ndarray) -> np.ndarray:
        """The model's answer for scaled, channels-last images."""
        if self._channels_first:
            inputs = inputs.transpose(0, 3, 1, 2)
        return self._session.run(None, {"images": inputs})[0]


def log_probabilities(
    logits: Callable[[np.ndarray], np.ndarray], pixels: np.ndarray, preprocessing: Preprocessing
) -> np.ndarray:
    """Run a model over uint8 images, a batch at a time."""
    size = max(1, VALUES_PER_BATCH // pixels[0].size)
    batches = (pixels[start : start + size] for start in range(0, len(pixels), size))
    scores = np.concatenate([logits(preprocessing.scale(batch)) for batch in batches])
    return scores - np.logaddexp.reduce(scores.astype(np.float64), axis=1, keepdims=True)
