"""What the user asks of a comparison."""

from dataclasses import dataclass, field
from typing import Any

from ports.comparison.models.labelled import Labelled
from ports.graph.training import Parts


@dataclass(frozen=True)
class Options:
    names: dict[str, str] = field(default_factory=dict)  # PyTorch's layer for a Keras layer
    logits: bool = False
    training: bool = False
    carry: bool | None = None  # by default, only to a `file.py:name` that has no weights
    data: Labelled | None = None
    parts: Parts = field(default_factory=Parts)
    batches: Any = None
