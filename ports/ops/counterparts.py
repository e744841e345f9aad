"""PyTorch's functions that `keras.ops` has under the same or a like name."""

from dataclasses import dataclass
from typing import Any

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import Role
from ports.codegen.tree import Expression, Variable, omit_if_default
from ports.graph.core import SIZE, Op, Value
from ports.ops.elementwise import compute, converted, is_number
from ports.ops.indexing import Gather
from ports.ops.parameters import TensorOrNumber
from ports.ops.registry import RefusedError, reads_torch
from ports.ops.shape import swapped
from ports.ops.torch_call import TorchCall

UNARY = ("deg2rad", "erfinv", "exp2", "i0", "lgamma", "log10", "log2", "rad2deg", "trunc")
BINARY = ("copysign", "fmod", "hypot", "logaddexp", "logaddexp2", "logical_xor", "nextafter")
Settings = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Pointwise(Op):
    """It has one name, and the same keywords, in `torch` and in `keras.ops`."""

    name: str
    keywords: Settings = ()

    is_pure = True

    def describe(self) -> str:
        return f"{self.name}{dict(self.keywords) or ''}"

    def to_torch(self, emitter: Emitter) -> None:
        order = emitter.leading_order(emitter.inputs)
        operands = [
            tree.call("torch.as_tensor", emitter.operand(value, order))
            if is_number(value)
            else emitter.operand(value, order)
            for value in emitter.inputs
        ]
        emitter.give(tree.call(f"torch.{self.name}", *operands, **dict(self.keywords)), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        order = emitter.leading_order(emitter.inputs)
        operands = [
            tree.call("ops.convert_to_tensor", emitter.operand(value, order))
            if is_number(value)
            else emitter.operand(value, order)
            for value in emitter.inputs
        ]
        if self.name == "nan_to_num":
            operands = [*map(emitter.as_tensor, operands)]
        emitter.give(tree.call(f"ops.{self.name}", *operands, **dict(self.keywords)), order)


@dataclass(frozen=True)
class Polygamma(Op):
    """The digamma function, or this derivative of it."""

    n: int

    keeps_open_axes = True
    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        x, order = emitter.as_held(emitter.x)
        emitter.give(tree.call("torch.polygamma", self.n, x), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, order = emitter.as_held(emitter.x)
        emitter.give(tree.call("polygamma", self.n, x), order)


@dataclass(frozen=True)
class RunningArgmax(Op):
    axis: int

    keeps_open_axes = True
    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        x, order = emitter.as_held(emitter.x)
        emitter.give(x.method("cummax", order.index(self.axis)).attribute("indices"), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, order = emitter.as_held(emitter.x)
        code = tree.call("running_argmax", x, axis=order.index(self.axis))
        emitter.give(code, order, role=Role.HELPER)


@dataclass(frozen=True)
class Counterpart(Op):
    """A function of whole tensors, which are held in the source's order."""

    torch: str
    keras: str
    torch_keywords: Settings = ()
    keras_keywords: Settings = ()

    def describe(self) -> str:
        return f"{self.torch}{dict(self.torch_keywords) or ''}"

    def to_torch(self, emitter: Emitter) -> None:
        given = map(emitter.get, emitter.inputs)
        _give(emitter, tree.call(self.torch, *given, **dict(self.torch_keywords)), Role.ARITHMETIC)

    def to_keras(self, emitter: KerasEmitter) -> None:
        given = map(emitter.get, emitter.inputs)
        # Keras cannot work out the shapes of these from open sizes, so they run inside a layer.
        is_open = any(None in (*value.shape[1:], *value.shape[-2:]) for value in emitter.inputs)
        role = Role.HELPER if is_open or not self.keras.startswith("ops.") else Role.ARITHMETIC
        _give(emitter, tree.call(self.keras, *given, **dict(self.keras_keywords)), role)


def _give(emitter: Emitter, code: Expression, role: Role) -> None:
    results = [Variable() for _ in emitter.outputs]
    emitter.assign(tree.one_or_tuple(results), code, None, role)
    emitter.give_all(results)


def pointwise(call: TorchCall, name: str, *given: TensorOrNumber) -> Value:
    if any(isinstance(item, Value) and item.dtype == SIZE for item in given):
        raise RefusedError(f"it takes {name} of an open size")
    return call.add(Pointwise(name), *(converted(call, x, call.result.dtype) for x in given))


@reads_torch(*UNARY)
def unary(call: TorchCall, x: Value) -> Value:
    return pointwise(call, call.kind[6:], x)


@reads_torch(*BINARY)
def binary(call: TorchCall, x: Value, other: TensorOrNumber) -> Value:
    return pointwise(call, call.kind[6:], x, other)


@reads_torch("signbit")
def sign_bit(call: TorchCall, x: Value) -> Value:
    return call.add(Pointwise("signbit"), x)


@reads_torch("nan_to_num")
def nan_to_num(
    call: TorchCall,
    x: Value,
    nan: float | None = None,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Value:
    given = {"nan": nan or None, "posinf": posinf, "neginf": neginf}
    keywords = tuple((name, number) for name, number in given.items() if number is not None)
    return call.add(Pointwise("nan_to_num", keywords), x)


@reads_torch("digamma")
def digamma(call: TorchCall, x: Value) -> Value:
    return polygamma(call, 0, x)


@reads_torch("polygamma")
def polygamma(call: TorchCall, n: int, x: Value) -> Value:
    return call.add(Polygamma(n), converted(call, x, call.result.dtype))


@reads_torch("cummax", "cummin")
def running_extreme(call: TorchCall, x: Value, dim: int) -> list[Value]:
    axis, keys = dim % x.rank, x if x.dtype.startswith("float") else converted(call, x, "int64")
    if call.kind == "torch.cummin":
        keys = compute(call, "Neg", keys, dtype=keys.dtype)
    places = call.add(RunningArgmax(axis), keys, dtype="int32")
    return [call.add(Gather(axis, pointwise=True), x, places), converted(call, places, "int64")]


@reads_torch("diagonal")
def diagonal(call: TorchCall, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    dim1, dim2 = dim1 % x.rank, dim2 % x.rank
    in_torch = ("offset", offset), ("dim1", dim1), ("dim2", dim2)
    in_keras = (
        ("offset", omit_if_default(offset, 0)),
        ("axis1", omit_if_default(dim1, 0)),
        ("axis2", omit_if_default(dim2, 1)),
    )
    return call.add(Counterpart("torch.diagonal", "ops.diagonal", in_torch, in_keras), x)


@reads_torch("linalg_cross")
def cross(call: TorchCall, x: Value, other: Value, *, dim: int = -1) -> Value:
    op = Counterpart(
        "torch.linalg.cross", "ops.cross", (("dim", dim),), (("axis", omit_if_default(dim, -1)),)
    )
    return call.add(op, x, other)


OF_ONE_MATRIX = {"linalg_det": "det", "linalg_inv": "inv", "linalg_slogdet": "slogdet"}


def _require_real(*values: Value) -> None:
    if any("complex" in value.dtype for value in values):
        raise RefusedError("it does linear algebra on complex numbers")


@reads_torch(*OF_ONE_MATRIX)
def of_one_matrix(call: TorchCall, x: Value) -> list[Value]:
    _require_real(x)
    name = OF_ONE_MATRIX[call.kind[6:]]
    return call.add_many(Counterpart(f"torch.linalg.{name}", f"ops.{name}"), [x], call.results)


@reads_torch("linalg_matrix_exp")
def matrix_exp(call: TorchCall, x: Value) -> Value:
    _require_real(x)
    return call.add(Counterpart("torch.linalg.matrix_exp", "matrix_exp"), x)


@reads_torch("linalg_cholesky")
def cholesky(call: TorchCall, x: Value, *, upper: bool = False) -> Value:
    _require_real(x)
    if upper:  # PyTorch then reads the upper triangle, and Keras still the lower
        return swapped(call, cholesky(call, swapped(call, x, -1, -2)), -1, -2)
    return call.add(Counterpart("torch.linalg.cholesky", "ops.cholesky"), x)


@reads_torch("linalg_svdvals")
def singular_values(call: TorchCall, x: Value, *, driver: None = None) -> Value:
    _require_real(x)
    return call.add(Counterpart("torch.linalg.svdvals", "ops.svd", (), (("compute_uv", False),)), x)


@reads_torch("pinverse")
def pseudo_inverse(call: TorchCall, x: Value, rcond: float = 1e-15) -> Value:
    _require_real(x)
    keywords = (("rcond", rcond),)
    return call.add(Counterpart("torch.pinverse", "ops.pinv", keywords, keywords), x)


def _require_one_batch(a: Value, b: Value) -> None:
    """Other systems are decomposed into these."""
    _require_real(a, b)
    if a.shape[:-2] != b.shape[:-2] or a.rank != b.rank:
        raise RefusedError("its matrices and its right-hand sides have different batch axes")


@reads_torch("linalg_solve")
def solve(call: TorchCall, a: Value, b: Value) -> Value:
    _require_one_batch(a, b)
    return call.add(Counterpart("torch.linalg.solve", "ops.solve"), a, b)


@reads_torch("linalg_solve_triangular")
def solve_triangular(call: TorchCall, a: Value, b: Value, *, upper: bool) -> Value:
    _require_one_batch(a, b)
    lower = omit_if_default(not upper, False)
    names = "torch.linalg.solve_triangular", "ops.solve_triangular"
    return call.add(Counterpart(*names, (("upper", upper),), (("lower", lower),)), a, b)
