"""Dense layers, embeddings, matrix products, and the flatten that a dense layer absorbs."""

import math
import re
from dataclasses import dataclass

from ports.graph import mapping
from ports.graph.core import Op, Value, Weight
from ports.graph.layout import Site, channels_first, source_order
from ports.graph.program import Member, Tensor, Unless, invoke, literal
from ports.ops.activation import Activation
from ports.ops.noise import Noise
from ports.ops.registry import Call, RefusedError, is_last, reads
from ports.ops.shape import Transpose


@dataclass(frozen=True)
class Dense(Op):
    kernel: Weight
    bias: Weight | None

    def to_torch(self, site: Site) -> None:
        inputs, units = self.kernel.array.shape
        order = site.order(site.x)
        order = order if order[-1] == site.x.rank - 1 else source_order(site.x.rank)
        held = site.plan.held.get(site.x)
        way = mapping.kernel(2)
        if held and held.features:
            way = mapping.kernel_after_flatten(held.features[0], units, held.features[1])
        module = Member.module(
            "nn.Linear",
            {"in_features": inputs, "out_features": units},
            {"weight": Tensor.of(self.kernel, way), "bias": Tensor.optional(self.bias)},
            bias=Unless(self.bias is not None, True),
        )
        site.give(site.apply(module, site.get(site.x, order)), order)
        site.hold_features(None)


@dataclass(frozen=True)
class Flatten(Op):
    def to_torch(self, site: Site) -> None:
        x, order = site.x, site.order(site.x)
        moved = [axis for axis in order if x.shape[axis] != 1]
        if order[0] == 0 and moved == sorted(moved):
            site.give(f"{site.get(x, order)}.flatten(1)", role="prelude")
        elif order[0] == 0 and None not in x.shape[1:] and _feeds_only_dense(site):
            site.give(f"{site.get(x, order)}.flatten(1)", role="prelude")
            features = tuple(size for size in x.shape[1:] if size)
            site.hold_features((features, tuple(axis - 1 for axis in order[1:])))
        else:
            site.give(f"{site.get(x)}.flatten(1)", role="prelude")


def _feeds_only_dense(site: Site) -> bool:
    """Whether the order of the flattened features matters to nothing but dense kernels."""
    pending = [site.outputs[0]]
    while pending:
        value = pending.pop()
        if value in site.plan.graph.outputs or not site.plan.absorb_flatten:
            return False
        for node in site.plan.consumers.get(value, ()):
            if isinstance(node.op, Noise) or (
                isinstance(node.op, Activation) and node.op.axis is None
            ):
                pending.append(node.outputs[0])
            elif not isinstance(node.op, Dense):
                return False
    return True


@dataclass(frozen=True)
class Embedding(Op):
    table: Weight

    def to_torch(self, site: Site) -> None:
        rows, size = self.table.array.shape
        sizes = {"num_embeddings": rows, "embedding_dim": size}
        module = Member.module("nn.Embedding", sizes, {"weight": Tensor.of(self.table)})
        cast = "" if site.x.dtype in ("int32", "int64") else ".long()"
        site.give(site.apply(module, site.get(site.x) + cast))


@dataclass(frozen=True)
class MatMul(Op):
    def to_torch(self, site: Site) -> None:
        site.give(" @ ".join(site.get(value) for value in site.inputs))


@dataclass(frozen=True)
class Einsum(Op):
    equation: str

    def to_torch(self, site: Site) -> None:
        site.give(invoke("torch.einsum", literal(self.equation), *map(site.get, site.inputs)))


@reads("Dense", ignored=("units", "use_bias"))
def dense(call: Call) -> Value:
    return call.add(Dense(call.weights[0], call.weight("bias")), call.x)


@reads("Flatten", when=lambda call: call.x.rank > 1)
def flatten(call: Call, *, data_format: str = "channels_last") -> Value:
    x = call.x
    if x.rank == 2:
        return x
    if not is_last(data_format):  # Keras moves the channels last first
        back = tuple(channels_first(x.rank).index(axis) for axis in range(x.rank))
        x = call.add(Transpose(back), x, shape=tuple(x.shape[axis] for axis in back))
    size = None if None in x.shape[1:] else math.prod(x.shape[1:])
    return call.add(Flatten(), x, shape=(x.shape[0], size))


# The mask that `mask_zero` makes is traced like any other arithmetic.
@reads("Embedding", ignored=("input_dim", "output_dim", "mask_zero", "input_length", "sparse"))
def embedding(call: Call) -> Value:
    return call.add(Embedding(call.weights[0]), call.x)


@reads(
    *("tf.MatMul", "tf.BatchMatMul", "tf.BatchMatMulV2", "tf.BatchMatMulV3"),
    ignored=("grad_a", "grad_b", "grad_x", "grad_y"),
)
def matmul(
    call: Call,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adj_x: bool = False,
    adj_y: bool = False,
) -> Value:
    operands = []
    for x, swap in zip(call.inputs, (transpose_a or adj_x, transpose_b or adj_y), strict=True):
        if swap:
            order = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
            x = call.add(Transpose(order), x, shape=tuple(x.shape[axis] for axis in order))
        operands.append(x)
    return call.add(MatMul(), *operands)


@reads("tf.Einsum", ignored=("N",))
def einsum(call: Call, *, equation: str) -> Value:
    if not re.fullmatch(r"[A-Za-z.,>-]+", equation):
        raise RefusedError("its einsum equation has axes that are not letters")
    return call.add(Einsum(equation), *call.inputs)
