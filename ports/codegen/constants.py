"""Code for a constant that is a known pattern, such as a range, a causal mask or sinusoids.

The port then needs no file for it, and each of its sizes is a literal that may become a
hyper-parameter. PyTorch's ports spell it with `torch`, and Keras's with `np`.
"""

from dataclasses import dataclass

import numpy as np

from ports.codegen.frequencies import Frequencies, frequencies_of
from ports.codegen.tree import Expression, Name, call, omit_if_default, operation
from ports.framework import Framework

RANGE_DTYPES = ("int32", "int64", "float32", "float64")
DTYPES = (*RANGE_DTYPES, "bool", "uint8", "int8", "int16", "float16")
USUAL_BASE = 10000
# Below these, a falling series is more likely to be something else than frequencies.
MIN_FREQUENCIES, MIN_BASE = 3, 100


@dataclass(frozen=True)
class Pattern:
    expression: Expression  # with the constant's shape and dtype
    is_exact: bool = True  # and else equal only to float32's rounding


class NumpySpelling:
    def create(self, function: str, dtype: str, *arguments: object) -> Expression:
        return call(f"np.{function}", *arguments, dtype=dtype)

    def apply(self, function: str, x: Expression, *arguments: object) -> Expression:
        return call(f"np.{function}", x, *arguments)

    def tile(self, x: Expression, repeats: tuple[int, ...]) -> Expression:
        return call("np.tile", x, repeats)

    def double_columns(self, x: Expression) -> Expression:
        return x.method("repeat", 2, axis=1)


class TorchSpelling:
    def create(self, function: str, dtype: str, *arguments: object) -> Expression:
        usual = "int64" if function == "arange" else "float32"
        option = omit_if_default(Name(f"torch.{dtype}"), Name(f"torch.{usual}"))
        return call(f"torch.{function}", *arguments, dtype=option)

    def apply(self, function: str, x: Expression, *arguments: object) -> Expression:
        return x.method(function, *arguments)

    def tile(self, x: Expression, repeats: tuple[int, ...]) -> Expression:
        return x.method("repeat", *repeats)

    def double_columns(self, x: Expression) -> Expression:
        return x.method("repeat_interleave", 2, dim=1)


Spelling = NumpySpelling | TorchSpelling


def recognised(array: np.ndarray, framework: Framework) -> Pattern | None:
    """Code that gives the array, or None if it is no known pattern."""
    if array.size < 2 or array.dtype.name not in DTYPES:
        return None
    spelling = TorchSpelling() if framework == Framework.TORCH else NumpySpelling()
    varies = [_varies_along(array, axis) for axis in range(array.ndim)]
    if not any(varies):
        return Pattern(_filled(array.shape, array.flat[0], spelling))

    core = array[tuple(slice(None) if is_kept else 0 for is_kept in varies)]
    finders = {1: (_range, _inverse_frequencies), 2: (_eye, _triangle, _sinusoids, _rotary)}
    for finder in finders.get(core.ndim, ()):
        if found := finder(core, spelling):
            return Pattern(_spread(found.expression, array.shape, varies, spelling), found.is_exact)
    return None


def _varies_along(array: np.ndarray, axis: int) -> bool:
    slices = np.moveaxis(array, axis, 0)
    # The last slice alone settles it for most arrays.
    return bool(np.any(slices[-1] != slices[0]) or np.any(slices != slices[0]))


def _spread(
    core: Expression, shape: tuple[int, ...], varies: list[bool], spelling: Spelling
) -> Expression:
    """With the axes along which the array repeats."""
    if all(varies):
        return core
    index = [slice(None) if is_kept else None for is_kept in varies]
    while index[-1] is not None:
        index.pop()
    repeats = tuple(1 if is_kept else size for size, is_kept in zip(shape, varies, strict=True))
    expanded = core[tuple(index) if len(index) > 1 else None]
    return spelling.tile(expanded, repeats) if max(repeats) > 1 else expanded


def _filled(shape: tuple[int, ...], value: np.generic, spelling: Spelling) -> Expression:
    dtype = value.dtype.name
    if value in (0, 1):
        return spelling.create("ones" if value else "zeros", dtype, shape)
    return spelling.create("full", dtype, shape, value)


def _range(vector: np.ndarray, spelling: Spelling) -> Pattern | None:
    if vector.dtype.name not in RANGE_DTYPES or not np.all(np.abs(vector[:2]) < 2**24):
        return None
    start, step = int(vector[0]), int(vector[1]) - int(vector[0])
    if len(vector) == 2 and (start, step) != (0, 1):  # any two integers would be a range
        return None
    if not np.array_equal(vector, np.arange(len(vector), dtype=vector.dtype) * step + start):
        return None
    code = spelling.create("arange", vector.dtype.name, len(vector))
    if abs(step) != 1:
        code = code * abs(step)
    if step < 0:
        return Pattern(start - code)
    if start < 0:
        return Pattern(code - abs(start))
    return Pattern(code + start if start else code)


def _eye(matrix: np.ndarray, spelling: Spelling) -> Pattern | None:
    if np.any(matrix.diagonal() != 1) or np.count_nonzero(matrix) != min(matrix.shape):
        return None
    rows, columns = matrix.shape
    sizes = (rows,) if rows == columns else (rows, columns)
    return Pattern(spelling.create("eye", matrix.dtype.name, *sizes))


def _triangle(matrix: np.ndarray, spelling: Spelling) -> Pattern | None:
    """One number on one side of a diagonal, and zeros on the other."""
    below, above = matrix[-1, 0], matrix[0, -1]
    if (below == 0) == (above == 0):
        return None
    # The diagonals up to the last of the lower part begin on the left edge, or on the top.
    edge = np.concatenate([matrix[::-1, 0], matrix[0, 1:]])
    diagonal = int(np.count_nonzero(edge == below)) - len(matrix)
    is_below = np.tri(len(matrix), matrix.shape[1], k=diagonal, dtype=bool)
    if not np.array_equal(matrix, np.where(is_below, below, above)):
        return None
    function, value, offset = ("tril", below, diagonal) if below else ("triu", above, diagonal + 1)
    filled = _filled(matrix.shape, value, spelling)
    return Pattern(spelling.apply(function, filled, omit_if_default(offset, 0)))


def _table(function: str, frequencies: Frequencies, *length: int, **options: object) -> Expression:
    """A call of a helper of `compat/positions.py`."""
    width, number = frequencies.width, frequencies.base
    base: object = int(number) if number.is_integer() and number < 1e9 else number
    if frequencies.endpoint:  # this base makes the last frequency one over the source's base
        base = operation("**", base, operation("/", width, operation("-", width, 2)))
    return call(function, *length, width, base=omit_if_default(base, USUAL_BASE), **options)


def _inverse_frequencies(vector: np.ndarray, spelling: Spelling) -> Pattern | None:
    if vector.dtype != np.float32 or len(vector) < MIN_FREQUENCIES or vector[0] != 1:
        return None
    first_angles = np.stack([np.zeros_like(vector), vector])
    found = frequencies_of(first_angles, "angles", 2 * len(vector))
    if found is None or found.base < MIN_BASE:
        return None
    return Pattern(_table("inverse_frequencies", found), is_exact=False)


def _sinusoids(table: np.ndarray, spelling: Spelling) -> Pattern | None:
    if table.dtype != np.float32:
        return None
    length, width = table.shape
    half = (width + 1) // 2
    for interleaved, sines, cosines in (
        (True, table[:, 0::2], table[:, 1::2]),
        (False, table[:, :half], table[:, half:]),
    ):
        found = frequencies_of(sines, "sin", width)
        if found and found.give(cosines, "cos"):
            option = omit_if_default(interleaved, True)
            return Pattern(_table("sinusoids", found, length, interleaved=option), is_exact=False)
    return None


def _rotary(table: np.ndarray, spelling: Spelling) -> Pattern | None:
    """Angles, their sines or their cosines. A column may stand twice, for a pair of channels."""
    if table.dtype != np.float32 or np.any(table[0] != table[0, 0]):
        return None
    length, columns = table.shape
    in_halves = np.array_equal(table[:, : columns // 2], table[:, columns // 2 :])
    in_pairs = np.array_equal(table[:, 0::2], table[:, 1::2])
    if in_halves:
        table = table[:, : columns // 2]
    elif in_pairs:
        table = table[:, 0::2]
    for wave in ("sin", "cos", "angles"):
        if found := frequencies_of(table, wave, 2 * table.shape[1]):
            code = _table("position_angles", found, length)
            if wave != "angles":
                code = spelling.apply(wave, code)
            if in_halves:
                code = spelling.tile(code, (1, 2))
            elif in_pairs:
                code = spelling.double_columns(code)
            return Pattern(code, is_exact=False)
    return None
