"""What the user asks of a comparison."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ports.comparison.models.labelled import Labelled
from ports.errors import PortsError, explained
from ports.graph.training import Parts

LayerMap = dict[str, str] | str | os.PathLike[str] | None  # or a JSON file that holds the dict


@dataclass(frozen=True)
class SetupOptions:
    parts: Parts
    step: Any = None  # PyTorch's whole step, in place of a loss
    batches: Any = None
    data: Any = None  # to cut them from


@dataclass(frozen=True)
class Options:
    layer_map: dict[str, str] = field(default_factory=dict)  # PyTorch's layer for a Keras layer
    accept_logits: bool = False  # one model may lack the other's last softmax or sigmoid
    training: bool = False
    carry: bool | None = None  # by default, only to a `file.py:name` that has no weights
    data: Labelled | None = None
    setup: SetupOptions | None = None  # to compare the training setups too


def read_layer_map(given: LayerMap) -> dict[str, str]:
    if isinstance(given, str | os.PathLike):
        with explained(f"{given} is not JSON"):
            given = json.loads(Path(given).read_bytes())
    if given is None:
        return {}
    if not (isinstance(given, dict) and all(isinstance(name, str) for name in given.values())):
        raise PortsError('The map must be like {"keras_layer": "torch.module"}.')
    return given
