"""The random image layers that people put at the front of a model."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ports.codegen.emitter import Emitter
from ports.codegen.program import Member, Role
from ports.codegen.tree import Omittable, omit_if_default
from ports.graph.core import Value
from ports.ops.registry import Call, RefusedError, is_last, reads
from ports.ops.windows import ChannelOp

PADDING_MODES = {"reflect": "reflection", "nearest": "border", "constant": "zeros"}
FOR_BOXES = ("bounding_box_format",)

Factor = float | Sequence[float]  # how far to go either way, or the two ends


@dataclass(frozen=True)
class ImageModule(ChannelOp):
    module: str
    options: tuple[tuple[str, Any], ...]
    part: str = ""

    def to_torch(self, emitter: Emitter) -> None:
        module, order = Member.module(self.module, {}, **dict(self.options)), self.order(4)
        y = emitter.apply(module, emitter.get(emitter.x, order), role=Role.NOISE, suffix=self.part)
        emitter.give(y, order)


@dataclass(frozen=True)
class Augmentation(ImageModule):
    """In inference it gives back its input."""


def _augment(call: Call, data_format: str | None, **options: object) -> Value:
    if not isinstance(call.x, Value) or call.x.rank != 4:
        raise RefusedError("it is given something other than a batch of images")
    if not call.trains:
        return call.x
    if call.always_trains:
        raise RefusedError("it is always called with training=True")
    op = Augmentation(is_last(data_format), call.kind, tuple(options.items()))
    return call.add(op, call.x)


def _has_module(call: Call) -> bool:
    """Otherwise the layer is traced through, and the report says what it does in training."""
    x, options = call.x, call.options
    is_batch = isinstance(x, Value) and (x.rank, x.dtype) == (4, "float32")
    # Some of the layers inside these take the channels to be last, whatever they are told.
    is_chain = call.kind in ("RandAugment", "AugMix", "RandomColorJitter")
    knows_format = is_last(options.get("data_format")) or not is_chain
    return is_batch and knows_format and options.get("fill_mode", "reflect") in PADDING_MODES


reads_images = functools.partial(reads, ignored=FOR_BOXES, when=_has_module)


def _limits(value_range: Sequence[float]) -> Omittable:
    return omit_if_default(tuple(map(float, value_range)), (0.0, 255.0))


def _sampling(interpolation: str, fill_mode: str, fill_value: float) -> dict[str, Any]:
    if fill_mode not in PADDING_MODES:
        raise RefusedError(f"grid_sample has no fill_mode {fill_mode!r}")
    return {
        "mode": omit_if_default(interpolation, "bilinear"),
        "padding_mode": omit_if_default(PADDING_MODES[fill_mode], "reflection"),
        "fill": omit_if_default(float(fill_value) if fill_mode == "constant" else 0.0, 0.0),
    }


def _range(factor: Factor) -> tuple[float, ...]:
    return (-abs(factor), abs(factor)) if isinstance(factor, int | float) else tuple(sorted(factor))


@reads("RandomFlip", ignored=FOR_BOXES)
def flip(call: Call, *, mode: str, data_format: str | None = None) -> Value:
    horizontal, vertical = "horizontal" in mode, "vertical" in mode
    if not (horizontal and vertical and call.keras_version == 2 and call.trains):
        return _augment(call, data_format, horizontal=horizontal, vertical=vertical)
    # Keras 2 tosses a coin for each direction, and Keras 3 one for both.
    flipped = _augment(call, data_format, horizontal=True, vertical=False)
    options = ("horizontal", False), ("vertical", True)
    return call.add(Augmentation(True, call.kind, options, "vertical"), flipped)


@reads("RandomRotation", "RandomZoom", "RandomTranslation", ignored=FOR_BOXES)
def warp(
    call: Call,
    *,
    fill_mode: str,
    interpolation: str,
    fill_value: float = 0.0,
    factor: Factor | None = None,
    height_factor: Factor | None = None,
    width_factor: Factor | None = None,
    data_format: str | None = None,
) -> Value:
    factors = {"turns": factor, "height": height_factor, "width": width_factor}
    ranges: dict[str, Any] = {
        name: _range(value) for name, value in factors.items() if value is not None
    }
    return _augment(call, data_format, **ranges, **_sampling(interpolation, fill_mode, fill_value))


@reads_images("RandomShear")
def shear(
    call: Call,
    *,
    x_factor: Factor,
    y_factor: Factor,
    fill_mode: str,
    interpolation: str,
    fill_value: float,
    data_format: str,
) -> Value:
    sampling = _sampling(interpolation, fill_mode, fill_value)
    return _augment(
        call, data_format, horizontal=_range(x_factor), vertical=_range(y_factor), **sampling
    )


@reads_images("RandomPerspective")
def perspective(
    call: Call,
    *,
    factor: Factor,
    scale: float,
    interpolation: str,
    fill_value: float,
    data_format: str,
) -> Value:
    sampling = _sampling(interpolation, "constant", fill_value)
    del sampling["padding_mode"]  # it has no other
    return _augment(call, data_format, probability=_range(factor), scale=scale, **sampling)


@reads_images("RandomElasticTransform")
def elastic(
    call: Call,
    *,
    factor: Factor,
    scale: Factor,
    interpolation: str,
    fill_mode: str,
    fill_value: float,
    value_range: Sequence[float],
    data_format: str,
) -> Value:
    if not (_range(factor)[1] and _range(scale)[1]):
        return call.x
    return _augment(
        call,
        data_format,
        probability=_range(factor),
        scale=_range(scale),
        value_range=_limits(value_range),
        **_sampling(interpolation, fill_mode, fill_value),
    )


@reads_images("RandomCrop")
def crop(call: Call, *, height: int, width: int, data_format: str | None = None) -> Value:
    if call.keras_version == 3:
        return _augment(call, data_format, size=(height, width))
    module = "RandomCropOrResize" if call.trains else "ResizeMiddle"
    return call.add(ImageModule(True, module, (("size", (height, width)),)), call.x)


def in_either_mode(call: Call, result: Any) -> Any:
    """The result of a layer in inference, with an open axis where training gives another length."""
    if call.kind != "RandomCrop":
        return result
    shape, first = list(result.shape), 1 if is_last(call.options.get("data_format")) else 2
    for axis, name in enumerate(("height", "width"), start=first):
        if shape[axis] != call.options[name]:
            shape[axis] = None
    return Value(tuple(shape), result.dtype)


@reads("RandomContrast", "RandomBrightness", ignored=FOR_BOXES)
def colour(
    call: Call,
    *,
    factor: Factor,
    value_range: Sequence[float] = (0, 255),
    data_format: str | None = None,
) -> Value:
    if call.kind == "RandomContrast":
        down, up = (factor, factor) if isinstance(factor, int | float) else factor
        factor = 1 - down, 1 + up
    per_image = omit_if_default(call.kind != "RandomContrast" or call.keras_version == 3, True)
    return _augment(
        call,
        data_format,
        factor=_range(factor),
        value_range=_limits(value_range),
        per_image=per_image,
    )


@reads_images("RandomColorDegeneration", "RandomSharpness", "RandomSaturation", "RandomHue")
def colour_change(
    call: Call, *, factor: Factor, value_range: Sequence[float], data_format: str
) -> Value:
    return _augment(call, data_format, factor=_range(factor), value_range=_limits(value_range))


@reads_images("RandomColorJitter")
def jitter(
    call: Call,
    *,
    brightness_factor: Factor | None,
    contrast_factor: Factor | None,
    saturation_factor: Factor | None,
    hue_factor: Factor | None,
    value_range: Sequence[float],
    data_format: str,
) -> Value:
    def upwards(factor: Factor) -> tuple[float, ...]:
        return (0, abs(factor)) if isinstance(factor, int | float) else _range(factor)

    ranges: dict[str, Any] = {}
    if brightness_factor is not None:
        ranges["brightness"] = _range(brightness_factor)
    if contrast_factor is not None:
        down, up = upwards(contrast_factor)
        ranges["contrast"] = 1 - down, 1 + up
    if saturation_factor is not None:
        ranges["saturation"] = _range(saturation_factor)
    if hue_factor is not None:
        ranges["hue"] = upwards(hue_factor)
    return _augment(call, data_format, **ranges, value_range=_limits(value_range))


@reads_images("RandomGrayscale")
def grayscale(call: Call, *, factor: float, data_format: str) -> Value:
    return _augment(call, data_format, probability=factor)


@reads_images("RandomInvert")
def invert(call: Call, *, factor: Factor, value_range: Sequence[float], data_format: str) -> Value:
    highest = omit_if_default(float(value_range[1]), 255.0)
    return _augment(call, data_format, probability=_range(factor), highest=highest)


@reads_images("RandomGaussianBlur")
def blur(
    call: Call,
    *,
    factor: Factor,
    kernel_size: Sequence[int],
    sigma: Factor,
    value_range: Sequence[float],
    data_format: str,
) -> Value:
    return _augment(
        call,
        data_format,
        probability=_range(factor),
        kernel_size=tuple(map(int, kernel_size)),
        sigma=_range(sigma),
        value_range=_limits(value_range),
    )


@reads_images("RandomPosterization")
def posterize(
    call: Call, *, factor: Factor, value_range: Sequence[float], data_format: str
) -> Value:
    bits = tuple(map(int, _range(factor)))
    return _augment(call, data_format, bits=bits, value_range=_limits(value_range))


@reads_images("Solarization")
def solarize(
    call: Call,
    *,
    addition_factor: Sequence[float],
    threshold_factor: Sequence[float],
    value_range: Sequence[float],
    data_format: str,
) -> Value:
    # Keras scales only the upper ends.
    addition, threshold = ((low, 255 * high) for low, high in (addition_factor, threshold_factor))
    limits = _limits(value_range)
    return _augment(call, data_format, addition=addition, threshold=threshold, value_range=limits)


@reads_images("Equalization")
def equalize(call: Call, *, bins: int, value_range: Sequence[float], data_format: str) -> Value:
    limits = _limits(value_range)
    return _augment(call, data_format, value_range=limits, bins=omit_if_default(bins, 256))


@reads_images("RandomErasing")
def erase(
    call: Call,
    *,
    factor: Factor,
    scale: Factor,
    fill_value: Factor | None,
    value_range: Sequence[float],
    data_format: str,
) -> Value:
    fill = tuple(fill_value) if isinstance(fill_value, Sequence) else fill_value
    return _augment(
        call,
        data_format,
        probability=_range(factor),
        scale=_range(scale),
        fill=omit_if_default(fill, None),
        value_range=_limits(value_range),
    )


@reads_images("MixUp")
def mix_up(call: Call, *, alpha: float, data_format: str) -> Value:
    return _augment(call, data_format, alpha=float(alpha))


@reads_images("CutMix")
def cut_mix(call: Call, *, factor: Factor, data_format: str) -> Value:
    return _augment(call, data_format, alpha=_range(factor))


@reads_images("Mosaic")
def mosaic(call: Call, *, offset: Factor, data_format: str) -> Value:
    return _augment(call, data_format, offset=_range(offset))


@reads_images("RandAugment")
def rand_augment(
    call: Call,
    *,
    num_ops: int,
    factor: Factor,
    value_range: Sequence[float],
    interpolation: str,
    data_format: str,
) -> Value:
    return _augment(
        call,
        data_format,
        num_ops=num_ops,
        factor=_range(factor),
        value_range=_limits(value_range),
        mode=omit_if_default(interpolation, "bilinear"),
    )


@reads_images("AugMix")
def aug_mix(
    call: Call,
    *,
    num_chains: int,
    chain_depth: int,
    factor: Factor,
    alpha: float,
    all_ops: bool,
    value_range: Sequence[float],
    interpolation: str,
    data_format: str,
) -> Value:
    return _augment(
        call,
        data_format,
        num_chains=num_chains,
        chain_depth=chain_depth,
        factor=_range(factor),
        alpha=omit_if_default(float(alpha), 1.0),
        all_ops=omit_if_default(all_ops, True),
        value_range=_limits(value_range),
        mode=omit_if_default(interpolation, "bilinear"),
    )
