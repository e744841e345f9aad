"""The random image layers that people put at the front of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ports.codegen.emitter import Emitter
from ports.codegen.program import Member, Role
from ports.codegen.tree import omit_if_default
from ports.graph.core import Value
from ports.ops.registry import Call, RefusedError, is_last, reads
from ports.ops.windows import ChannelOp

PADDING_MODES = {"reflect": "reflection", "nearest": "border", "constant": "zeros"}
FOR_BOXES = ("bounding_box_format",)

Factor = float | Sequence[float]  # how far to go either way, or the two ends


@dataclass(frozen=True)
class Augmentation(ChannelOp):
    module: str
    options: tuple[tuple[str, Any], ...]
    part: str = ""

    def to_torch(self, emitter: Emitter) -> None:
        module, order = Member.module(self.module, {}, **dict(self.options)), self.order(4)
        y = emitter.apply(module, emitter.get(emitter.x, order), role=Role.NOISE, suffix=self.part)
        emitter.give(y, order)


def _augment(call: Call, data_format: str | None, **options: object) -> Value:
    if not isinstance(call.x, Value) or call.x.rank != 4:
        raise RefusedError("it is given something other than a batch of images")
    if not call.trains:
        return call.x
    return call.add(Augmentation(is_last(data_format), call.kind, tuple(options.items())), call.x)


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
    if fill_mode not in PADDING_MODES:
        raise RefusedError(f"grid_sample has no fill_mode {fill_mode!r}")
    factors = {"turns": factor, "height": height_factor, "width": width_factor}
    return _augment(
        call,
        data_format,
        **{name: _range(value) for name, value in factors.items() if value is not None},
        mode=omit_if_default(interpolation, "bilinear"),
        padding_mode=omit_if_default(PADDING_MODES[fill_mode], "reflection"),
        fill=omit_if_default(float(fill_value) if fill_mode == "constant" else 0.0, 0.0),
    )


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
    limits = omit_if_default(tuple(map(float, value_range)), (0.0, 255.0))
    per_image = omit_if_default(call.kind != "RandomContrast" or call.keras_version == 3, True)
    return _augment(
        call, data_format, factor=_range(factor), value_range=limits, per_image=per_image
    )
