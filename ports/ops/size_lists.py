"""A list of sizes, some of them open, where the source computes with it as with a tensor."""

from dataclasses import dataclass

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.tree import Expression, Name, expression
from ports.graph.core import SIZE, Op, Size, Value


@dataclass(frozen=True)
class SizeList(Op):
    """It is made on the device of the node's input."""

    items: tuple[Size, ...]  # flattened

    is_pure = True

    def _nested(self, emitter: Emitter) -> Expression:
        places = np.arange(len(self.items)).reshape(emitter.outputs[0].shape)  # type: ignore[arg-type]

        def written(part: np.ndarray) -> Expression:
            if part.ndim == 0:
                return emitter.size(self.items[int(part)])
            return expression([*map(written, part)])

        return written(places)

    def to_torch(self, emitter: Emitter) -> None:
        device = emitter.as_held(emitter.x)[0].attribute("device")
        dtype = Name(f"torch.{emitter.outputs[0].dtype}")
        emitter.give(tree.call("torch.tensor", self._nested(emitter), dtype=dtype, device=device))

    def to_keras(self, emitter: KerasEmitter) -> None:
        emitter.give(tree.call("ops.array", self._nested(emitter), "int32"))


def is_size_list(value: Value) -> bool:
    return value.constant is not None and value.constant.dtype == object


def measured(size: Value) -> Value:
    """A tensor whose length goes into this size."""
    while size.dtype == SIZE and size.node and size.node.uses:
        size = size.node.uses[0]
    return size
