"""TensorFlow's linear algebra and diagonals, on the last two axes."""

from ports.graph.core import Size, Value
from ports.ops.elementwise import Triangle, compute
from ports.ops.function import Function, called, called_for_all
from ports.ops.registry import Call, RefusedError, numbers, reads
from ports.ops.shape import swapped
from ports.ops.sizes import Arithmetic, Length

FUNCTIONS = {
    "tf.Cholesky": "cholesky",
    "tf.Cross": "torch.linalg.cross",
    "tf.InvertPermutation": "torch.argsort",
    "tf.LogMatrixDeterminant": "torch.linalg.slogdet",
    "tf.Lu": "lu_and_permutation",
    "tf.MatrixDeterminant": "torch.linalg.det",
}
UNLESS_SET = -1  # for the number of rows or columns


@reads(*FUNCTIONS)
def matrix_function(call: Call) -> list[Value]:
    return called_for_all(call, FUNCTIONS[call.kind], *call.inputs)


def _matrix(call: Call, adjoint: bool) -> Value:
    if adjoint and "complex" in call.x.dtype:
        raise RefusedError("it takes the adjoint of a complex matrix")
    return swapped(call, call.x, -1, -2) if adjoint else call.x


@reads("tf.MatrixInverse")
def inverse(call: Call, *, adjoint: bool) -> Value:
    return called(call, "torch.linalg.inv", _matrix(call, adjoint))


@reads("tf.MatrixSolve")
def solve(call: Call, *, adjoint: bool) -> Value:
    return called(call, "torch.linalg.solve", _matrix(call, adjoint), call.inputs[1])


@reads("tf.MatrixTriangularSolve")
def solve_triangular(call: Call, *, lower: bool, adjoint: bool) -> Value:
    matrix, upper = _matrix(call, adjoint), lower == adjoint
    return called(call, "torch.linalg.solve_triangular", matrix, call.inputs[1], upper=upper)


@reads("tf.Qr")
def qr(call: Call, *, full_matrices: bool) -> list[Value]:
    options = {"mode": "complete"} if full_matrices else {}
    return called_for_all(call, "torch.linalg.qr", call.x, **options)


# The signs of singular vectors and of eigenvectors are each library's own choice. A model that
# depends on them fails its verification.


@reads("tf.Svd")
def svd(call: Call, *, compute_uv: bool, full_matrices: bool) -> list[Value]:
    if not compute_uv:
        return [called(call, "torch.linalg.svdvals", call.x), *_empty(call.results[1:])]
    values, left, right = call.results
    right_transposed = Value((*right.shape[:-2], right.shape[-1], right.shape[-2]), right.dtype)
    op = Function("torch.linalg.svd", (("full_matrices", full_matrices),))
    left, values, right_transposed = call.add_many(op, [call.x], [left, values, right_transposed])
    return [values, left, swapped(call, right_transposed, -1, -2)]


@reads("tf.SelfAdjointEigV2")
def symmetric_eigenvalues(call: Call, *, compute_v: bool) -> list[Value]:
    x = call.add(Function("mirror_lower_triangle"), call.x, shape=call.x.shape, dtype=call.x.dtype)
    if compute_v:
        return called_for_all(call, "torch.linalg.eigh", x)
    return [called(call, "torch.linalg.eigvalsh", x), *_empty(call.results[1:])]


def _empty(results: list[Value]) -> list[Value]:
    """TensorFlow gives these in place of the vectors that were not asked for."""
    return [Value.of([]) for _ in results]


def _offset(diagonals: Value) -> dict[str, int]:
    """As an option, which is left out for the main diagonal."""
    offset, *others = set(numbers(diagonals))
    if others:
        raise RefusedError("it works on a band of several diagonals at once")
    return {"offset": offset} if offset else {}


@reads("tf.MatrixDiagPartV3", ignored=("align",))
def diagonal(call: Call) -> Value:
    return called(call, "torch.linalg.diagonal", call.x, **_offset(call.inputs[1]))


@reads("tf.MatrixDiagV3", ignored=("align",))
def diagonal_matrix(call: Call) -> Value:
    x, diagonals, rows, columns, padding = call.inputs
    is_square = {*numbers(rows), *numbers(columns)} == {UNLESS_SET}
    if not is_square and (None in call.result.shape[-2:] or len({*call.result.shape[-2:]}) > 1):
        raise RefusedError("it puts a diagonal in a matrix that is not square")
    if numbers(padding) != [0]:
        raise RefusedError("it puts a diagonal in a matrix that is not of zeros")
    return called(call, "torch.diag_embed", x, **_offset(diagonals))


@reads("tf.MatrixSetDiagV3", ignored=("align",))
def set_diagonal(call: Call) -> Value:
    x, values, diagonals = call.inputs
    return called(call, "torch.diagonal_scatter", x, values, **_offset(diagonals), dim1=-2, dim2=-1)


@reads("tf.Diag", "tf.DiagPart")
def plain_diagonal(call: Call) -> Value:
    if max(call.x.rank, call.result.rank) > 2:
        raise RefusedError("its diagonal has more than one axis")
    return called(call, "torch.diag", call.x)


@reads("tf.L2Loss")
def half_the_sum_of_squares(call: Call) -> Value:
    return compute(call, "RealDiv", called(call, "torch.sum", compute(call, "Square", call.x)), 2)


@reads("tf.MatrixBandPart")
def band(call: Call) -> Value:
    x, lower, upper = call.inputs
    return call.add(Triangle(_band_width(lower), _band_width(upper)), x)


def _band_width(width: Value) -> Size | None:
    """A negative one keeps all diagonals, so the sign of an open one must be known."""
    if width.constant is not None:
        return int(width.constant) if width.constant >= 0 else None
    if not _is_never_negative(width):
        raise RefusedError("the width of its band depends on a tensor, and may be negative")
    return width


def _is_never_negative(size: Size) -> bool:
    if not isinstance(size, Value):
        return size >= 0
    match size.node and size.node.op:
        case Length():
            return True
        case Arithmetic("min" | "max" | "+" | "*" | "//" | "%", operands):
            return all(map(_is_never_negative, operands))
    return False
