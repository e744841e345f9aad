"""PyTorch's cross-entropy on class numbers. Its decomposition takes up to a dozen lines."""

from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.tree import omit_if_default
from ports.graph.core import Op, Value
from ports.graph.orders import without
from ports.ops.registry import RefusedError, reads_torch
from ports.ops.torch_call import TorchCall


@dataclass(frozen=True)
class CrossEntropy(Op):
    """Its inputs are logits with the classes second, labels, and perhaps the classes' weights."""

    ignore_index: int
    reduction: str
    label_smoothing: float

    is_pure = True

    @property
    def title(self) -> str:
        return "cross_entropy_layer"

    @property
    def _options(self) -> dict[str, object]:
        return {
            "ignore_index": omit_if_default(self.ignore_index, -100),
            "reduction": omit_if_default(self.reduction, "mean"),
            "label_smoothing": omit_if_default(self.label_smoothing, 0.0),
        }

    def to_torch(self, emitter: Emitter) -> None:
        inputs = map(emitter.get, emitter.inputs)
        emitter.give(tree.call("F.cross_entropy", *inputs, **self._options))

    def to_keras(self, emitter: KerasEmitter) -> None:
        logits, order = emitter.as_held(emitter.x)
        places = without(order, [1])
        others = emitter.get(emitter.inputs[1], places), *map(emitter.get, emitter.inputs[2:])
        axis = omit_if_default(-1 if order[-1] == 1 else order.index(1), -1)
        code = tree.call("cross_entropy", logits, *others, **self._options, axis=axis)
        emitter.give(code, places if self.reduction == "none" else None)


@reads_torch("cross_entropy")
def cross_entropy(
    call: TorchCall,
    x: Value,
    target: Value,
    weight: Value | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Value:
    is_deprecated = size_average is not None or reduce is not None
    if is_deprecated or x.rank < 2 or target.dtype != "int64" or x.dtype != "float32":
        raise RefusedError("it is not given a batch of logits and class numbers")
    op = CrossEntropy(ignore_index, reduction, float(label_smoothing))
    return call.add(op, x, target, *filter(None, [weight]))
