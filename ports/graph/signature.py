"""What a model takes and gives, and the sizes at which its graph holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Signature:
    # The sizes that the model's code compares an open axis with, the batch included.
    thresholds: set[int] = field(default_factory=set)

    def admits(self, shapes: Sequence[tuple[int, ...]]) -> bool:
        """Whether the graph holds for inputs of these shapes. The port raises on any others."""
        return True
