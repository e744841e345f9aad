"""Dense layers, embeddings, matrix products, and the flatten that a dense layer absorbs."""

import math
import re
import string
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import MEMBER, Member, Role, Tensor
from ports.codegen.tree import Expression, omit_if_default
from ports.graph import mapping
from ports.graph.core import Op, Value, Weight
from ports.graph.orders import channels_last, source_order
from ports.ops.activation import Activation
from ports.ops.elementwise import compute, converted
from ports.ops.indexing import Gather
from ports.ops.noise import Noise
from ports.ops.parameters import OneOrMany
from ports.ops.registry import Call, RefusedError, is_last, reads, reads_torch
from ports.ops.shape import swapped, transposed
from ports.ops.sizes import spread
from ports.ops.torch_call import TorchCall, parameter
from ports.report.causes import Cause


@dataclass(frozen=True)
class Dense(Op):
    kernel: Weight
    bias: Weight | None
    layout: mapping.Mapping = mapping.UNCHANGED  # from a bare parameter to (inputs, units)
    is_pointwise = True

    keeps_open_axes = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.to_torch(self.kernel.array).shape

    def kernel_tensor(self, way: mapping.Mapping) -> Tensor:
        """`way` goes on from (inputs, units)."""
        return Tensor.of(self.kernel, mapping.Mapping((*self.layout.steps, *way.steps)))

    def bias_tensor(self) -> Tensor | None:
        return Tensor.reshaped(self.bias, self.shape[1:]) if self.bias else None

    def weights_by_role(self) -> dict[str, Weight | None]:
        return {"kernel": self.kernel, "bias": self.bias}

    def to_torch(self, emitter: Emitter) -> None:
        inputs, units = self.shape
        order = emitter.order(emitter.x)
        order = order if order[-1] == emitter.x.rank - 1 else source_order(emitter.x.rank)
        held = emitter.plan.placements.get(emitter.x)
        way = mapping.kernel(2)
        if held and held.features:
            way = mapping.kernel_after_flatten(held.features[0], units, held.features[1])
        module = Member.module(
            "nn.Linear",
            {"in_features": inputs, "out_features": units},
            {"weight": self.kernel_tensor(way), "bias": self.bias_tensor()},
            bias=omit_if_default(self.bias is not None, True),
        )
        emitter.give(emitter.apply(module, emitter.get(emitter.x, order)), order)
        emitter.hold_features(None)

    def to_keras(self, emitter: KerasEmitter) -> None:
        order, units = emitter.order(emitter.x), self.shape[1]
        order = order if order[-1] == emitter.x.rank - 1 else source_order(emitter.x.rank)
        x, way = emitter.get(emitter.x, order), mapping.UNCHANGED
        if (
            features := emitter.plan.placements[emitter.x].features
            if emitter.x in emitter.plan.placements
            else None
        ):
            way = mapping.reordered_rows(features[0], units, features[1])
        layer = emitter.module(
            "layers.Dense",
            {"units": units},
            {"kernel": self.kernel_tensor(way), "bias": self.bias_tensor()},
            activation=emitter.fuse_activation(order),
            use_bias=omit_if_default(self.bias is not None, True),
        )
        emitter.give(emitter.apply(layer, x), order)
        emitter.hold_features(None)


@dataclass(frozen=True)
class Flatten(Op):
    def to_torch(self, emitter: Emitter) -> None:
        self._write(emitter, lambda x: emitter.step(x.method("flatten", 1), role=Role.PRELUDE))

    def to_keras(self, emitter: KerasEmitter) -> None:
        self._write(emitter, lambda x: emitter.layer("layers.Flatten", x))

    def _write(self, emitter: Emitter, flatten: Callable[[Expression], Expression]) -> None:
        x, order = emitter.x, emitter.order(emitter.x)
        moved = [axis for axis in order if x.shape[axis] != 1]
        if order[0] == 0 and moved == sorted(moved):
            emitter.give(flatten(emitter.get(x, order)))
        elif order[0] == 0 and None not in x.shape[1:] and _feeds_only_dense(emitter):
            emitter.give(flatten(emitter.get(x, order)))
            features = tuple(size for size in x.shape[1:] if size)
            emitter.hold_features((features, tuple(axis - 1 for axis in order[1:])))
        else:
            emitter.give(flatten(emitter.get(x)))


def _feeds_only_dense(emitter: Emitter) -> bool:
    """Whether the order of the flattened features matters to nothing but dense kernels."""
    pending = [emitter.outputs[0]]
    while pending:
        value = pending.pop()
        if value in emitter.plan.graph.outputs or not emitter.plan.absorb_flatten:
            return False
        for node in emitter.plan.consumers.get(value, ()):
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
    keras_class = "layers.Embedding"
    is_pointwise = True

    def weights_by_role(self) -> dict[str, Weight | None]:
        return {"table": self.table}

    keeps_open_axes = True

    def torch_module(self) -> Member:
        rows, size = self.table.array.shape
        sizes = {"num_embeddings": rows, "embedding_dim": size}
        return Member.module("nn.Embedding", sizes, {"weight": Tensor.of(self.table)})

    def keras_layer(self, emitter: KerasEmitter) -> Member:
        sizes = dict(zip(("input_dim", "output_dim"), self.table.array.shape, strict=True))
        return emitter.module(self.keras_class, sizes, {"embeddings": Tensor.of(self.table)})

    def to_torch(self, emitter: Emitter) -> None:
        module = emitter.adopt(self.torch_module())
        if count := _count_of_positions(emitter.x):
            device = MEMBER.attribute("weight.device")
            positions = emitter.step(tree.call("torch.arange", count, device=device), module)
            ids = _with_rank(positions, emitter.x.rank)
        elif emitter.x.dtype in ("int32", "int64"):
            ids = emitter.get(emitter.x)
        else:
            ids = emitter.get(emitter.x).method("long")
        emitter.give(emitter.apply(module, ids))

    def to_keras(self, emitter: KerasEmitter) -> None:
        if count := _count_of_positions(emitter.x):
            ids: Expression = emitter.step(
                _with_rank(tree.call("ops.arange", count), emitter.x.rank)
            )
            emitter.plan.describe(ids, emitter.x, source_order(emitter.x.rank))
        else:
            ids = emitter.get(emitter.x)
        emitter.give(emitter.apply(self.keras_layer(emitter), ids))


def _count_of_positions(ids: Value) -> int | None:
    """`n`, if the ids are the constant `arange(n)`, perhaps after axes of length 1."""
    array = ids.constant
    if array is None or array.ndim == 0 or array.size != array.shape[-1]:
        return None
    return array.size if np.array_equal(array.ravel(), np.arange(array.size)) else None


def _with_rank(vector: Expression, rank: int) -> Expression:
    new_axes = [tree.NONE] * (rank - 1)
    return vector[tree.one_or_tuple(new_axes)] if new_axes else vector


@dataclass(frozen=True)
class MatMul(Op):
    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        a, b = map(emitter.get, emitter.inputs)
        emitter.give(a @ b)

    def to_keras(self, emitter: KerasEmitter) -> None:
        emitter.give(tree.call("ops.matmul", *map(emitter.get, emitter.inputs)))


@dataclass(frozen=True)
class Einsum(Op):
    equation: str

    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        emitter.give(tree.call("torch.einsum", self.equation, *map(emitter.get, emitter.inputs)))

    def to_keras(self, emitter: KerasEmitter) -> None:
        emitter.give(tree.call("ops.einsum", self.equation, *map(emitter.get, emitter.inputs)))


@reads("Dense", ignored=("units", "use_bias"))
def dense(call: Call) -> Value:
    x = converted(call, call.x, call.result.dtype)  # Keras promotes integers
    return call.add(Dense(call.weights[0], call.weight("bias")), x)


@reads("Flatten", when=lambda call: call.x.rank > 1)
def flatten(call: Call, *, data_format: str = "channels_last") -> Value:
    x = call.x
    if x.rank == 2:
        return x
    if not is_last(data_format):  # Keras moves the channels last first
        x = transposed(call, x, channels_last(x.rank))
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
    pairs = zip(call.inputs, (transpose_a or adj_x, transpose_b or adj_y), strict=True)
    return call.add(MatMul(), *(swapped(call, x, -1, -2) if swap else x for x, swap in pairs))


def _require_letters(equation: str) -> None:
    if not re.fullmatch(r"[A-Za-z.,>-]+", equation):
        raise RefusedError("its einsum equation has axes that are not letters")


@reads("tf.Einsum", ignored=("N",))
def einsum(call: Call, *, equation: str) -> Value:
    _require_letters(equation)
    return call.add(Einsum(equation), *call.inputs)


@reads_torch("linear")
def linear(call: TorchCall, x: Value, weight: Value, bias: Value | None = None) -> Value:
    bias = call.unless_idle(bias, 0, weight)
    own_bias = bias if call.owns(weight, bias) else None
    if call.owns(weight) and weight.rank == 2 and x.rank > 1:
        y = call.add(Dense(call.take(weight, mapping.kernel(2)), call.take_any(own_bias)), x)
    else:
        y, own_bias = (
            call.add(MatMul(), x, transposed(call, weight, range(weight.rank)[::-1])),
            None,
        )
    return compute(call, "AddV2", y, bias) if bias and not own_bias else y


@reads_torch("embedding")
def torch_embedding(
    call: TorchCall,
    x: Value,
    weight: Value,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    if max_norm is not None or scale_grad_by_freq:
        raise RefusedError("its embedding has max_norm or scale_grad_by_freq")
    if padding_idx is not None and getattr(parameter(weight), "trainable", False):
        message = f"PyTorch never updates row {padding_idx}, its padding_idx, and Keras does."
        call.note(Cause.PADDING_ROW, message, "None is needed where padded steps are masked.")
    return (
        call.add(Embedding(call.take(weight)), x)
        if call.owns(weight)
        else call.add(Gather(0), weight, x)
    )


@reads_torch("matmul", "mm", "bmm")
def torch_matmul(call: TorchCall, x: Value, other: Value) -> Value:
    return call.add(MatMul(), x, other)


@reads_torch("addmm", "baddbmm")
def add_product(
    call: TorchCall, x: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1
) -> Value:
    if 0 in a.shape:  # for which `ops.matmul` gives a wrong shape
        raise RefusedError("it multiplies empty matrices")
    product = compute(call, "Mul", call.add(MatMul(), a, b), alpha)
    return compute(call, "AddV2", product, compute(call, "Mul", x, beta)) if beta else product


@reads_torch("bilinear")
def bilinear(
    call: TorchCall, x1: Value, x2: Value, weight: Value, bias: Value | None = None
) -> Value:
    y = call.add(Einsum("...i,oij,...j->...o"), x1, weight, x2)
    return compute(call, "AddV2", y, bias) if bias else y


@reads_torch("einsum")
def torch_einsum(call: TorchCall, equation: str, *operands: OneOrMany[Value]) -> Value:
    equation = re.sub(r"\s", "", str(equation))
    _require_letters(equation)
    if "->" not in equation:
        once = sorted(
            letter for letter in equation if letter.isalpha() and equation.count(letter) == 1
        )
        ellipsis = "..." if "..." in equation else ""
        equation += "->" + ellipsis + "".join(once)
    if "..." in equation and "..." not in equation.partition("->")[2]:
        raise RefusedError("its einsum sums over the axes of an ellipsis")
    spare = (letter for letter in string.ascii_lowercase if letter not in equation)
    capitals = dict.fromkeys(filter(str.isupper, equation))  # which Keras misreads
    equation = equation.translate(str.maketrans(dict(zip(capitals, spare, strict=False))))
    return call.add(Einsum(equation), *spread(operands))


PRODUCTS = {"outer": "i,j->ij", "mv": "ij,j->i", "dot": "i,i->", "vdot": "i,i->"}


@reads_torch(*PRODUCTS)
def vector_product(call: TorchCall, x: Value, other: Value) -> Value:
    operands = (converted(call, value, call.result.dtype) for value in (x, other))
    return call.add(Einsum(PRODUCTS[call.kind[6:]]), *operands)
