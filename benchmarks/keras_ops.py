"""The functions of `keras.ops`, and samples that call them.

The list is every public function of `keras.ops` and `keras.ops.image` in the installed Keras. A
sample's parameters name the inputs that it takes.
"""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from benchmarks.coverage import Outcome
from benchmarks.keras_lists import NO_SAMPLE, Calling, outcome_for

Sample = Callable[..., Any]

SHAPES = {"x": (5, 6), "y": (5, 6), "image": (7, 6, 3), "volume": (4, 5, 4, 2)}
NOT_IN_A_GRAPH = "on the TensorFlow backend it raises in `fit` and `predict`"
EXCLUDED = {
    "bartlett": NOT_IN_A_GRAPH,
    "isin": NOT_IN_A_GRAPH,
    "vectorize": "on the TensorFlow backend it raises for any tensor but a scalar",
    "convert_to_numpy": NOT_IN_A_GRAPH,
    "dtype": "it gives a string, and computes nothing",
    "is_tensor": "it gives a Python boolean, and computes nothing",
}


def names() -> list[str]:
    found = [
        prefix + name
        for prefix, module in (("", ops), ("image.", ops.image))
        for name, item in vars(module).items()
        if inspect.isfunction(item) and not name.startswith("_")
    ]
    return sorted(name for name in found if name not in EXCLUDED)


# Operands, made from an input so that they suit a function whatever its values are.


def unit(x: Any) -> Any:
    """Between -1 and 1."""
    return 0.9 * ops.tanh(x)


def positive(x: Any) -> Any:
    return 1.5 + ops.tanh(x)


def shares(x: Any) -> Any:
    return ops.softmax(unit(x))


def whole(x: Any, count: int = 4) -> Any:
    """Integers from 0 up to `count`."""
    return ops.cast(ops.minimum(ops.abs(x), 100) * 8, "int32") % count


def holed(x: Any, filler: float = np.nan) -> Any:
    """With the filler in place of its large values, in all but the first column."""
    return ops.where((x > 0.5) & (np.arange(6) > 0), filler, x)


def square(x: Any) -> Any:
    """Matrices that are far from singular, with eigenvalues that are far apart."""
    return 0.3 * unit(x[:, :4, :4]) + np.diag(np.array([2, 4, 6, 8], "float32"))


def symmetric(x: Any) -> Any:
    return square(x) + ops.swapaxes(square(x), 1, 2)


def kernel(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def first_values(x: Any) -> Any:
    """One for each row."""
    return x[(slice(None), *[0] * (len(x.shape) - 1))]


def rows(function: Sample, *tensors: Any) -> Any:
    """For a function that takes no batch: its result for the first row, once for each row."""
    result = function(*(tensor[0] for tensor in tensors))
    each = ops.ones_like(first_values(tensors[0]), "float32")
    return keras.tree.map_structure(
        lambda y: ops.tensordot(each, ops.cast(y, "float32"), 0), result
    )


def doubled_gradient(x: Any) -> Any:
    @ops.custom_gradient
    def function(x: Any) -> Any:
        return ops.tanh(x), lambda *args, upstream=None: 2 * (args[0] if args else upstream)

    return function(x)


def steps_first(x: Any) -> Any:
    return ops.swapaxes(x, 0, 1)


def lengths(x: Any, length: int) -> Any:
    return ops.full_like(first_values(x), length, "int32")


def for_each_row(x: Any, values: list[Any]) -> Any:
    constant = np.array(values, "float32")
    return ops.broadcast_to(constant, (ops.shape(x)[0], *constant.shape))


# Functions that are called alike. `f` is the function.
ALIKE: dict[str, Callable[[Sample], Sample]] = {
    """abs absolute angle arcsinh arctan array cbrt ceil celu conj conjugate convert_to_tensor copy
    cos deg2rad elu erf erfc fabs fliplr floor gelu glu hard_shrink hard_sigmoid hard_silu
    hard_swish hard_tanh imag isreal leaky_relu log_sigmoid log_softmax negative normalize
    ones_like rad2deg real relu relu6 round selu sigmoid sign signbit silu sin sinc soft_shrink
    softmax softplus softsign sparse_plus sparse_sigmoid sparsemax square squareplus stop_gradient
    swish tanh tanh_shrink tril triu trunc zeros_like diff trapezoid layer_normalization
    rms_normalization""": lambda f: lambda x: f(x),
    "arccos arcsin arctanh cosh erfinv exp exp2 expm1 i0 sinh tan": lambda f: lambda x: f(unit(x)),
    "lgamma log log10 log1p log2 reciprocal rsqrt sqrt": lambda f: lambda x: f(positive(x)),
    "isfinite isinf isnan isneginf isposinf nan_to_num": lambda f: (
        lambda x: [f(holed(x, filler)) for filler in (np.nan, np.inf, -np.inf)]
    ),
    """add arctan2 copysign cdist equal greater greater_equal heaviside hypot isclose less
    less_equal logaddexp logaddexp2 maximum minimum multiply not_equal subtract
    nextafter""": lambda f: lambda x, y: f(x, y),
    "divide true_divide floor_divide fmod mod": lambda f: lambda x, y: f(x, ops.abs(y) + 0.5),
    "float_power gammainc power": lambda f: lambda x, y: f(positive(x), positive(y)),
    "fmax fmin": lambda f: lambda x, y: f(holed(x), y),
    "logical_and logical_or logical_xor": lambda f: lambda x, y: f(x > 0, y > 0),
    """bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift left_shift
    right_shift""": lambda f: lambda x, y: f(whole(x, 13) - 3, whole(y, 7)),
    "gcd lcm": lambda f: lambda x, y: rows(f, whole(x, 13) - 3, whole(y, 7)),
    "bitwise_invert bitwise_not": lambda f: lambda x: f(whole(x)),
    """amax amin average cumsum flip logsumexp max mean median min ptp std sum var argmax argmin
    argsort sort count_nonzero expand_dims""": lambda f: lambda x: [f(x, axis=1), f(x, axis=-1)],
    "cumprod prod": lambda f: lambda x: [f(unit(x), axis=1), f(ops.relu(unit(x)), axis=-1)],
    "all any": lambda f: lambda x: f(x > 0, axis=1),
    "nanargmax nanargmin": lambda f: lambda x: f(holed(x), axis=-1),
    """nancumprod nancumsum nanmax nanmean nanmedian nanmin nanprod nanstd
    nansum nanvar""": lambda f: lambda x: f(holed(unit(x)), axis=-1),
    "blackman hamming hanning": lambda f: lambda x: x * f(6),
    "column_stack dstack hstack": lambda f: lambda x, y: f([x, y]),
    "concatenate stack": lambda f: lambda x, y: f([x, y], axis=2),
    "det inv matrix_rank pinv slogdet": lambda f: lambda x: f(square(x)),
    "cholesky logdet": lambda f: lambda x: f(symmetric(x)),
    "corrcoef cov ravel flipud": lambda f: lambda x: rows(f, x),
    "inner kron vdot": lambda f: lambda x, y: rows(f, x, y),
    "fft fft2 ifft2": lambda f: lambda x, y: f((x, y)),
    "zeros ones": lambda f: lambda x: x + f(ops.shape(x)),
    "segment_max segment_min segment_prod segment_sum": lambda f: (
        lambda x: steps_first(f(steps_first(x), np.array([0, 2, 1, 0, 2], "int32"), 3))
    ),
    "adaptive_average_pool adaptive_max_pool": lambda f: lambda image: f(image, (3, 2)),
    "average_pool max_pool": lambda f: lambda image: [f(image, 2), f(image, 3, 2, "same")],
    "binary_crossentropy categorical_crossentropy": lambda f: (
        lambda x, y: [
            f(shares(y), shares(x) * 0.9),
            f(shares(y), x, from_logits=True),
        ]
    ),
    "image.hsv_to_rgb image.rgb_to_hsv image.rgb_to_grayscale image.gaussian_blur "
    "image.sobel_edges": lambda f: lambda image: f(ops.abs(image) % 1),
}
OWN: dict[str, Sample] = {
    "allclose": lambda x, y: x * ops.cast(ops.allclose(x, y, atol=100.0), "float32"),
    "append": lambda x, y: ops.append(x, y, axis=1),
    "arange": lambda x: x + ops.arange(ops.shape(x)[0], dtype="float32")[:, None, None],
    "arccosh": lambda x: ops.arccosh(1 + positive(x)),
    "argpartition": lambda x: ops.argpartition(x, 2),
    "array_split": lambda x: ops.array_split(x, 2, axis=1),
    "associative_scan": lambda x: ops.associative_scan(ops.add, x, axis=1),
    "batch_normalization": lambda x, y: ops.batch_normalization(
        x, y[0, 0], positive(y[0, 1]), -1, y[0, 2], y[0, 3]
    ),
    "bincount": lambda x: ops.bincount(whole(x[:, 0]), minlength=4),
    "broadcast_to": lambda x: ops.broadcast_to(x[:, :1], ops.shape(x)),
    "cast": lambda x: [ops.cast(x, "int32"), ops.cast(x, "bool"), ops.cast(x, "float64")],
    "cholesky_inverse": lambda x: ops.cholesky_inverse(ops.tril(square(x))),
    "clip": lambda x: ops.clip(x, -0.5, 0.25),
    "cond": lambda x: ops.cond(ops.mean(x) > 0, lambda: x * 2, lambda: ops.tanh(x)),
    "conv": lambda x, image: [
        ops.conv(x, kernel(2, 6, 3)),
        ops.conv(image, kernel(3, 2, 3, 4), 2, "same"),
    ],
    "conv_transpose": lambda image: ops.conv_transpose(image, kernel(3, 2, 4, 3), 2, "same"),
    "correlate": lambda x, y: rows(ops.correlate, x[:, 0], y[:, 0, :3]),
    "cross": lambda x, y: ops.cross(x[..., :3], y[..., :3]),
    "ctc_decode": lambda x: ops.ctc_decode(x, lengths(x, 5)),
    "ctc_loss": lambda x, y: ops.ctc_loss(
        1 + whole(y[:, 0, :2]), unit(x), lengths(x, 2), lengths(x, 5)
    ),
    "custom_gradient": doubled_gradient,
    "depth_to_space": lambda image: ops.depth_to_space(ops.tile(image, (1, 1, 1, 4)), 2),
    "depthwise_conv": lambda image: ops.depthwise_conv(image, kernel(3, 2, 3, 2), 1, "same"),
    "diag": lambda x: [rows(ops.diag, x), rows(lambda m: ops.diag(m[0], 1), x)],
    "diagflat": lambda x: rows(lambda m: ops.diagflat(m[:2, :2], -1), x),
    "diagonal": lambda x: [ops.diagonal(x, offset, 1, 2) for offset in (0, 2, -1)],
    "digitize": lambda x: ops.digitize(x, np.array([-1, 0, 0.5], "float32")),
    "divide_no_nan": lambda x, y: ops.divide_no_nan(x, ops.round(y)),
    "dot": lambda x: ops.dot(x, kernel(6, 2)),
    "dot_product_attention": lambda image: [
        ops.dot_product_attention(unit(image), unit(image[:, ::-1]), image, is_causal=causal)
        for causal in (False, True)
    ],
    "dsplit": lambda x: ops.dsplit(x, 2),
    # The order of the eigenvalues, and the signs of vectors, are each library's own choice.
    "eig": lambda x: ops.sum(ops.real(ops.eig(symmetric(x))[0]) ** 2, -1),
    "eigh": lambda x: [part**2 for part in ops.eigh(symmetric(x))],
    "qr": lambda x: [part**2 for part in ops.qr(square(x))],
    "svd": lambda x: [part**2 for part in ops.svd(square(x))],
    "einsum": lambda x, y: ops.einsum("bij,bkj->bik", x, y),
    "empty": lambda x: x + ops.zeros_like(ops.empty(ops.shape(x))),
    "empty_like": lambda x: x + ops.zeros_like(ops.empty_like(x)),
    "extract_sequences": lambda x: ops.extract_sequences(x, 3, 2),
    "eye": lambda x: x * ops.eye(5, 6, 1),
    "fold": lambda image: ops.fold(ops.reshape(image[:, :4], (-1, 8, 9)), (4, 4), 2),
    "fori_loop": lambda x: ops.fori_loop(0, 3, lambda i, h: ops.tanh(h) + x, x),
    "full": lambda x: x * ops.full(ops.shape(x), 2.5),
    "full_like": lambda x: x * ops.full_like(x, 2.5),
    "geomspace": lambda x: x * ops.geomspace(positive(x[0, 0, 0]), 4.0, 6),
    "get_item": lambda x: ops.get_item(x, (slice(None), 2)),
    "grad": lambda x: ops.grad(lambda x: ops.sum(ops.tanh(x) ** 2))(x),
    "histogram": lambda x: rows(lambda m: ops.histogram(m[0], 4, (-1, 1)), x),
    "hsplit": lambda x: ops.hsplit(x, [2]),
    "identity": lambda x: ops.matmul(x, ops.identity(6)),
    "in_top_k": lambda x, y: ops.in_top_k(whole(y[:, 0, 0]), x[:, 0], 2),
    "irfft": lambda x, y: ops.irfft((x, y)),
    "istft": lambda x, y: ops.istft((x[..., :5], y[..., :5]), 8, 2, 8),
    "jvp": lambda x, y: ops.jvp(ops.sin, (x,), (y,)),
    "kaiser": lambda x: x * ops.kaiser(6, 2.0),
    "ldexp": lambda x, y: ops.ldexp(x, whole(y)),
    "linspace": lambda x, y: ops.linspace(x[:, 0], y[:, 0], 4, axis=1),
    "logical_not": lambda x: ops.logical_not(x > 0),
    "logspace": lambda x: ops.logspace(unit(x[:, 0]), 1.0, 3, axis=1),
    "lstsq": lambda x, y: rows(ops.lstsq, square(x), y[:, :4]),
    "lu_factor": lambda x: rows(ops.lu_factor, square(x)),
    "map": lambda x: ops.map(lambda row: ops.tanh(row) - row[0], x),
    "matmul": lambda x, y: ops.matmul(x, ops.swapaxes(y, 1, 2)),
    "matrix_power": lambda x: [ops.matrix_power(square(x), n) for n in (3, -2)],
    "meshgrid": lambda x: rows(lambda m: ops.meshgrid(m[0], m[:, 1]), x),
    "moments": lambda x: ops.moments(x, [1]),
    "moveaxis": lambda image: ops.moveaxis(image, 1, -1),
    "multi_hot": lambda x: ops.multi_hot(whole(x[:, 0]), 5),
    "nanpercentile": lambda x: ops.nanpercentile(holed(x), 30, axis=-1),
    "nanquantile": lambda x: ops.nanquantile(holed(x), 0.3, axis=-1),
    "ndim": lambda x: x * ops.cast(ops.ndim(x), "float32"),
    "nonzero": lambda x: x + ops.cast(ops.sum(ops.nonzero(x > 0)[2]), "float32"),
    "norm": lambda x: [ops.norm(x, axis=-1), ops.norm(x, 1, 1), ops.norm(x, "fro", (1, 2))],
    "one_hot": lambda x: [ops.one_hot(whole(x), 3), ops.one_hot(whole(x), 4, 1, "int32")],
    "outer": lambda x, y: ops.outer(x[:, 0, 0], y[0, 0]),
    "pad": lambda x: [
        ops.pad(x, [(0, 0), (1, 2), (2, 0)], mode) for mode in ("constant", "reflect", "symmetric")
    ],
    "percentile": lambda x: ops.percentile(x, 30, axis=1),
    "polar": lambda x, y: ops.imag(ops.polar(positive(x), unit(y))),
    "psnr": lambda x, y: x * ops.psnr(unit(x), positive(y), 2.0),
    "quantile": lambda x: ops.quantile(x, 0.3, axis=1),
    "rearrange": lambda x: ops.rearrange(x, "b h (a w) -> b a (w h)", a=2),
    "repeat": lambda x: ops.repeat(x, 2, axis=1),
    "reshape": lambda x: ops.reshape(x, (-1, 3, 10)),
    "rfft": lambda x: ops.rfft(x),
    "roll": lambda x: ops.roll(x, 2, 1),
    "rot90": lambda x: ops.rot90(x, 1, (1, 2)),
    "saturate_cast": lambda x: ops.saturate_cast(x * 100, "uint8"),
    "scan": lambda x: ops.scan(lambda h, step: (ops.tanh(h + step),) * 2, x[:, 0], steps_first(x))[
        0
    ],
    "scatter": lambda x: rows(lambda m: ops.scatter([[3], [0]], m[:2], (4, 6)), x),
    "scatter_update": lambda x, y: rows(
        lambda m, n: ops.scatter_update(m, [[3], [0]], n[:2]), x, y
    ),
    "searchsorted": lambda x: ops.searchsorted(np.array([-1, 0, 0.5], "float32"), x[:, 0, 0]),
    "select": lambda x, y: ops.select([x > 1, y > 0], [x, y], 0.5),
    "separable_conv": lambda image: ops.separable_conv(
        image, kernel(3, 2, 3, 2), kernel(1, 1, 6, 4)
    ),
    "shape": lambda x: x * ops.cast(ops.shape(x)[0], "float32"),
    "size": lambda x: x / ops.cast(ops.size(x), "float32"),
    "slice": lambda x: ops.slice(x, (0, 1, 2), (ops.shape(x)[0], 3, 2)),
    "slice_update": lambda x, y: ops.slice_update(x, (0, 1, 2), y[:, :2, :3]),
    "solve": lambda x, y: ops.solve(square(x), y[:, :4]),
    "solve_triangular": lambda x, y: ops.solve_triangular(square(x), y[:, :4], lower=True),
    "space_to_depth": lambda image: ops.space_to_depth(image[:, 1:], 2),
    "sparse_categorical_crossentropy": lambda x, y: [
        ops.sparse_categorical_crossentropy(whole(y[..., 0]), shares(x) * 0.9),
        ops.sparse_categorical_crossentropy(whole(y[..., 0]), x, from_logits=True),
    ],
    "split": lambda x: [*ops.split(x, 2, -1), *ops.split(x, [2, 3], 1)],
    "squeeze": lambda x: ops.squeeze(x[:, :1], 1),
    "stft": lambda x: ops.stft(ops.reshape(x, (-1, 30)), 8, 4, 8),
    "swapaxes": lambda x: ops.swapaxes(x, 1, 2),
    "switch": lambda x: ops.switch(whole(x[0, 0, 0], 3), [ops.tanh, ops.sin, ops.abs], x),
    "take": lambda x, y: [ops.take(x, [3, 0, -1], axis=2), ops.take(x[0, 0], whole(y))],
    "take_along_axis": lambda x, y: ops.take_along_axis(x, whole(y), axis=1),
    "tensordot": lambda x: ops.tensordot(x, kernel(5, 6, 2)),
    "threshold": lambda x: ops.threshold(x, 0.25, -1.0),
    "tile": lambda x: ops.tile(x, (1, 2, 3)),
    "top_k": lambda x: ops.top_k(x, 2),
    "trace": lambda x: [ops.trace(x, offset, 1, 2) for offset in (0, 1)],
    "transpose": lambda image: ops.transpose(image, (0, 2, 3, 1)),
    "tri": lambda x: x * ops.tri(5, 6, 1),
    "unfold": lambda image: ops.unfold(image, 2),
    "unique": lambda x: x * ops.cast(ops.sum(ops.unique(whole(x, 50))), "float32"),
    "unravel_index": lambda x: ops.unravel_index(whole(x[:, 0, 0], 12), (3, 4)),
    "unstack": lambda x: ops.unstack(x, axis=1),
    "vander": lambda x: ops.vander(positive(x[:, 0, 0]), 3),
    "vectorized_map": lambda x: ops.vectorized_map(lambda row: ops.tanh(row) - row[0], x),
    "view": lambda x: ops.view(x, "int32"),
    "view_as_complex": lambda x: ops.abs(ops.view_as_complex(positive(x[..., :2]))),
    "view_as_real": lambda x: ops.view_as_real(ops.view_as_complex(x[..., :2])),
    "vsplit": lambda x: rows(lambda m: ops.vsplit(m, [2]), x),
    "vstack": lambda x, y: rows(lambda m, n: ops.vstack([m, n]), x, y),
    "where": lambda x, y: ops.where(x > 0, x, y),
    "while_loop": lambda x: ops.while_loop(
        lambda i, h: i < 3, lambda i, h: (i + 1, ops.tanh(h) + x), (0, x)
    )[1],
    "image.affine_transform": lambda image: ops.image.affine_transform(
        image, for_each_row(image, [0.9, 0.2, 0.3, -0.1, 1.1, -0.4, 0, 0])
    ),
    "image.crop_images": lambda image: ops.image.crop_images(image, 1, 2, 2, 0),
    "image.elastic_transform": lambda image: ops.image.elastic_transform(image, 2.0, 1.0),
    "image.extract_patches": lambda image: ops.image.extract_patches(image, 3, 2, padding="same"),
    "image.extract_patches_3d": lambda volume: ops.image.extract_patches_3d(volume, 2),
    "image.map_coordinates": lambda x: rows(
        lambda m: ops.image.map_coordinates(m, 2 + kernel(2, 4, 3), 1), x
    ),
    "image.pad_images": lambda image: ops.image.pad_images(image, 1, 2, 2, 0),
    "image.perspective_transform": lambda image: ops.image.perspective_transform(
        image,
        for_each_row(image, [[0, 0], [0, 6], [5, 0], [5, 6]]),
        for_each_row(image, [[0.3, 0.4], [0.2, 5.3], [4.4, 0.3], [4.7, 5.9]]),
    ),
    "image.reconstruct_patches": lambda image: ops.image.reconstruct_patches(
        ops.tile(image, (1, 1, 1, 4)), 2
    ),
    "image.resize": lambda image: [
        ops.image.resize(image, (4, 9), method) for method in ("bilinear", "nearest", "bicubic")
    ],
    "image.scale_and_translate": lambda image: rows(
        lambda m: ops.image.scale_and_translate(
            m,
            (9, 4, 3),
            np.array([1.5, 0.7], "float32"),
            np.array([0.5, -0.25], "float32"),
            (0, 1),
            "linear",
        ),
        image,
    ),
    "image.ssim": lambda image: ops.image.ssim(unit(image), unit(image[:, ::-1]), 2.0, 3),
}


def sample_of(name: str) -> Sample | None:
    for alike, make in ALIKE.items():
        if name in alike.split():
            module = ops.image if name.startswith("image.") else ops
            return make(getattr(module, name.removeprefix("image.")))
    return OWN.get(name)


def model_of(sample: Sample) -> keras.Model:
    inputs = [keras.Input(SHAPES[name], name=name) for name in inspect.signature(sample).parameters]
    return keras.Model(inputs if len(inputs) > 1 else inputs[0], Calling(sample)(*inputs))


def run(name: str, read_only: bool) -> list[Outcome]:
    sample = sample_of(name)
    return [outcome_for(lambda: model_of(sample), read_only) if sample else NO_SAMPLE]
