"""Resizing, upsampling, centre crops, and moving blocks between space and depth."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import Role
from ports.codegen.tree import compact, omit_if_default
from ports.graph.core import Size, Value
from ports.ops.indexing import Index
from ports.ops.parameters import Ints
from ports.ops.pool import AdaptivePool
from ports.ops.registry import (
    Call,
    RefusedError,
    is_last,
    ranks,
    reads,
    reads_torch,
    sizes,
)
from ports.ops.sizes import arithmetic, lengths_of
from ports.ops.torch_call import TorchCall
from ports.ops.windows import ChannelOp, per_axis

PLAIN_MODES = ("nearest", "nearest-exact", "linear", "bilinear", "trilinear")
FILTERS = ("triangle", "keyscubic", "lanczos3", "lanczos5")  # that `scale_and_translate` has
MAX_DENOMINATOR = 1024  # of a scale factor that a float holds exactly


@dataclass(frozen=True)
class Resize(ChannelOp):
    mode: str
    size: tuple[Size, ...] | None = None
    factors: tuple[int, ...] = ()
    align_corners: bool = False
    antialias: bool = False
    scales: tuple[float, ...] = ()  # where it samples by these, and not by the ratio of the sizes

    def describe(self) -> str:
        # By whole factors, all the ways to take the nearest pixel agree.
        mode = "nearest" if self.factors and "nearest" in self.mode else self.mode
        mode = f"antialiased {mode}" if self.antialias else mode
        return f"{mode} with aligned corners" if self.align_corners else mode

    def to_torch(self, emitter: Emitter) -> None:
        order = self.order(emitter.x.rank)
        size = None if self.scales else self.size
        code = tree.call(
            "F.interpolate",
            emitter.get(emitter.x, order),
            size=omit_if_default(size and tuple(map(emitter.size, size)), None),
            scale_factor=omit_if_default(
                None if size else compact(self.scales or self.factors), None
            ),
            mode=omit_if_default(self.mode, "nearest"),
            align_corners=omit_if_default(self.align_corners, False),
            antialias=omit_if_default(self.antialias, False),
        )
        emitter.give(code, order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        order, linear = self.keras_order(emitter.x.rank), "linear" in self.mode
        x, rank = emitter.get(emitter.x, order), emitter.x.rank - 2
        is_filtered = self.antialias or self.mode == "bicubic"
        is_plain = not (self.align_corners or self.scales or is_filtered)
        stock = is_plain and (self.mode == "bilinear" or not linear)
        size = tuple(map(emitter.size, self.size or ()))
        if stock and self.factors:
            interpolation = omit_if_default(self.mode if linear else "nearest", "nearest")
            factors = {"size": compact(self.factors)}
            emitter.give(
                emitter.layer(f"layers.UpSampling{rank}D", x, factors, interpolation=interpolation),
                order,
            )
        elif stock and linear:
            emitter.give(tree.call("ops.image.resize", x, size), order)
        else:
            code = tree.call(
                "filtered_resize" if is_filtered else "interpolate",
                x,
                size,
                "linear" if linear else self.mode,
                align_corners=omit_if_default(self.align_corners, False),
                antialias=omit_if_default(self.antialias, False),
                scale_factor=omit_if_default(self.scales, ()),
            )
            emitter.give(code, order, role=Role.HELPER)


@dataclass(frozen=True)
class Resample(ChannelOp):
    """A resize that the target lacks, as one matrix for the rows and one for the columns."""

    def describe(self) -> str:
        return "bicubic, antialiased or by area"

    def to_torch(self, emitter: Emitter) -> None:
        (x, rows, columns), order = emitter.inputs, self.order(4)
        emitter.give(emitter.get(rows) @ emitter.get(x, order) @ emitter.get(columns), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, rows, columns = emitter.inputs
        y = tree.call(
            "ops.einsum", "bhwc,ih->biwc", emitter.get(x, self.keras_order(4)), emitter.get(rows)
        )
        y = tree.call("ops.einsum", "bhwc,wj->bhjc", emitter.step(y), emitter.get(columns))
        emitter.give(y, self.keras_order(4))


@dataclass(frozen=True)
class ResizeByHelper(ChannelOp):
    """One of TensorFlow's resizes that PyTorch lacks, at any size."""

    helper: str
    size: tuple[Size, ...]
    options: tuple[tuple[str, object], ...] = ()

    def to_torch(self, emitter: Emitter) -> None:
        (x, *others), order = emitter.inputs, self.order(4)
        tensors = emitter.get(x, order), *map(emitter.get, others)
        size = tuple(map(emitter.size, self.size))
        emitter.give(tree.call(self.helper, *tensors, size=size, **dict(self.options)), order)


@dataclass(frozen=True)
class MoveBlocks(ChannelOp):
    function: str
    size: int

    def to_torch(self, emitter: Emitter) -> None:
        emitter.give(
            tree.call(self.function, emitter.get(emitter.x, self.order(4)), self.size),
            self.order(4),
        )


@reads(
    *ranks("UpSampling{}D"),
    when=lambda call: call.options.get("interpolation", "nearest") in ("nearest", "bilinear"),
)
def upsampling(
    call: Call, *, size: Ints, data_format: str = "channels_last", interpolation: str = "nearest"
) -> Value:
    factors = per_axis(size, call.x.rank - 2)
    return call.add(Resize(is_last(data_format), interpolation, factors=factors), call.x)


@reads("tf.ResizeBilinear", "tf.ResizeNearestNeighbor")
def resize(call: Call, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    x, size = call.x, tuple(sizes(call.inputs[1]))
    if x.dtype != call.result.dtype:
        raise RefusedError("it resizes integers; cast them first")
    if call.kind == "tf.ResizeBilinear" and (align_corners or half_pixel_centers):
        return call.add(Resize(True, "bilinear", size, align_corners=align_corners), x)
    if call.kind == "tf.ResizeNearestNeighbor" and not align_corners:
        return call.add(Resize(True, "nearest-exact" if half_pixel_centers else "nearest", size), x)
    return resample(call)


@reads(
    *("tf.ResizeBicubic", "tf.ResizeArea", "tf.ScaleAndTranslate"),
    ignored=("align_corners", "half_pixel_centers", "kernel_type", "antialias"),
)
def resample(call: Call) -> Value:
    """These are linear in each axis, so resizing an identity matrix gives their exact weights."""
    x, *settings = call.inputs
    is_fixed = all(item.constant is not None and item.constant.dtype != object for item in settings)
    if None in x.shape[1:3] or not is_fixed:
        return _at_any_size(call)
    assert call.evaluate
    matrices = []
    for axis in (1, 2):
        length = x.shape[axis]
        identity = np.expand_dims(np.eye(length, dtype=np.float32), 2 - axis)[None]
        identity = np.broadcast_to(identity, (1, *x.shape[1:3], length))
        (resized,) = call.evaluate(identity, *(value.constant for value in settings))
        matrices.append(Value.of(resized[0, :, 0] if axis == 1 else resized[0, 0].T))
        matrices[-1].name = "rows" if axis == 1 else "columns"
    return call.add(Resample(True), x, *matrices)


def _at_any_size(call: Call) -> Value:
    (x, size, *others), options = call.inputs, call.options
    lengths, kernel = tuple(sizes(size)), options.get("kernel_type")
    if x.dtype == "float32" and not options.get("align_corners"):
        if call.kind == "tf.ResizeArea":
            return call.add(ResizeByHelper(True, "resize_area", lengths), x)
        if call.kind == "tf.ResizeBicubic" and options["half_pixel_centers"]:
            return call.add(ResizeByHelper(True, "resize_bicubic", lengths), x)
        if kernel in FILTERS:
            named = ("kernel", kernel), ("antialias", options["antialias"])
            return call.add(ResizeByHelper(True, "scale_and_translate", lengths, named), x, *others)
    raise RefusedError("PyTorch lacks this kind of resize, which can be ported at a fixed size")


@reads("tf.CropAndResize")
def crop_and_resize(call: Call, *, method: str, extrapolation_value: float) -> Value:
    *tensors, size = call.inputs
    if method != "bilinear" or call.x.dtype != "float32":
        raise RefusedError("it crops and resizes integers, or by the nearest pixel")
    fill = (("fill", extrapolation_value),) if extrapolation_value else ()
    return call.add(ResizeByHelper(True, "crop_and_resize", tuple(sizes(size)), fill), *tensors)


@dataclass(frozen=True)
class CenterCrop(Index):
    """Holds only for an image that is at least as large as the crop."""


def _fits(call: Call) -> bool:
    """Keras resizes an image that is smaller than the crop."""
    spatial = ChannelOp(is_last(call.options.get("data_format"))).spatial(call.x)
    wanted = call.options["height"], call.options["width"]
    return call.x.rank == 4 and all((a or b) >= b for a, b in zip(spatial, wanted, strict=True))


@reads("CenterCrop", ignored=("bounding_box_format",), when=_fits)
def center_crop(call: Call, *, height: int, width: int, data_format: str | None = None) -> Value:
    items, lengths, shape = [slice(None)] * 4, lengths_of(call, call.x), [*call.x.shape]
    for axis, size in enumerate((height, width), start=1 if is_last(data_format) else 2):
        start = arithmetic(call, "//", arithmetic(call, "-", lengths[axis], size), 2)
        items[axis], shape[axis] = slice(start, arithmetic(call, "+", start, size)), size
    op = CenterCrop if None in call.x.shape[1:] else Index
    return call.add(op(tuple(items)), call.x, shape=tuple(shape))


@reads("tf.DepthToSpace", "tf.SpaceToDepth")
def move_blocks(call: Call, *, block_size: int, data_format: str) -> Value:
    function = "depth_to_space" if call.kind == "tf.DepthToSpace" else "space_to_depth"
    return call.add(MoveBlocks(is_last(data_format), function, block_size), call.x)


def torch_resample(call: TorchCall, x: Value) -> Value:
    """As `resample`, with the channels first."""
    assert call.evaluate
    height, width = (length or 0 for length in x.shape[2:])
    rows = np.eye(height, dtype=np.float32)[None, :, :, None].repeat(width, 3)
    columns = np.eye(width, dtype=np.float32)[None, :, None].repeat(height, 2)
    (rows,), (columns,) = call.evaluate(rows), call.evaluate(columns)
    matrices = Value.of(rows[0, :, :, 0].T), Value.of(columns[0, :, 0])
    matrices[0].name, matrices[1].name = "rows", "columns"
    return call.add(Resample(False), x, *matrices)


def _scaled_sizes(call: TorchCall, lengths: list[Size], factors: tuple[Any, ...]) -> list[Size]:
    found: list[Size] = []
    for length, factor, result in zip(lengths, factors, call.result.shape[2:], strict=True):
        if isinstance(factor, Value):
            raise RefusedError("its scale_factor depends on an open size; give it a size instead")
        ratio = Fraction(factor)
        if isinstance(length, int) and result:
            found.append(result)
        elif ratio.denominator <= MAX_DENOMINATOR:
            product = arithmetic(call, "*", length, ratio.numerator)
            found.append(arithmetic(call, "//", product, ratio.denominator))
        else:
            raise RefusedError(f"it scales an open size by {factor:g}, which rounds as a float")
    return found


@reads_torch("interpolate")
def torch_interpolate(
    call: TorchCall,
    x: Value,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Value:
    rank, lengths, aligned = x.rank - 2, lengths_of(call, x)[2:], bool(align_corners)
    factors, scales = per_axis(scale_factor or 0, rank), tuple[float, ...]()
    if size is None:
        size = _scaled_sizes(call, lengths, factors)
        pairs = zip(lengths, size, factors, strict=True)
        is_ratio = all(f % 1 == 0 or (isinstance(n, int) and n * f == m) for n, m, f in pairs)
        if not (is_ratio or aligned or recompute_scale_factor or mode == "area"):
            scales = factors  # PyTorch then samples by these
    size = per_axis(size, rank)
    is_fixed_image = rank == 2 and None not in (*x.shape[2:], *call.result.shape[2:])
    if is_fixed_image and (scales or antialias or mode not in PLAIN_MODES):
        return torch_resample(call, x)
    if mode == "area":
        return call.add(AdaptivePool(False, "avg", size), x)
    if mode not in (*PLAIN_MODES, "bicubic"):
        raise RefusedError(f"Keras lacks its {mode} resize, which can be ported at a fixed size")
    is_near_whole = any(1 < scale < 1.5 or 2 < scale < 2.5 for scale in scales)
    if is_near_whole and "nearest" in mode and None in x.shape[2:]:
        # Where the size comes out the same or twice as large, some of its kernels drop the factor.
        raise RefusedError("at its scale_factor PyTorch's pixels depend on the size; give a size")
    if scales or antialias or mode == "bicubic":
        return call.add(Resize(False, mode, size, (), aligned, antialias, scales), x)
    if scale_factor is None and all(isinstance(n, int) for n in (*size, *lengths)):
        factors = tuple(m / n for m, n in zip(size, lengths, strict=True))
    whole = tuple(int(factor) for factor in factors if factor and factor % 1 == 0)
    if whole == (1,) * rank:
        return x
    return call.add(Resize(False, mode, size, whole if len(whole) == rank else (), aligned), x)
