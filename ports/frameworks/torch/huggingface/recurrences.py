"""Linear attention, which the library computes in chunks, is traced one step at a time.

A chunk takes hundreds of steps that only make it faster in PyTorch. The library has each rule as a
recurrence too, for decoding, and that becomes one short loop in a port.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def step_by_step(model: nn.Module) -> Iterator[None]:
    """The names are swapped, since with `kernels` installed these are modules and no functions."""
    chunked = [*_chunked_functions(model)]
    try:
        for namespace, name, _ in chunked:
            namespace[name] = namespace[_recurrent(name)]
        yield
    finally:
        for namespace, name, function in chunked:
            namespace[name] = function


def _chunked_functions(model: nn.Module) -> Iterator[tuple[dict[str, Any], str, object]]:
    for file in {type(module).__module__ for module in model.modules()}:
        namespace = vars(sys.modules[file]) if file.startswith("transformers.models.") else {}
        for name, function in namespace.items():
            if "chunk_" in name and _recurrent(name) in namespace:
                yield namespace, name, function


def _recurrent(name: str) -> str:
    return name.replace("chunk_", "recurrent_")
