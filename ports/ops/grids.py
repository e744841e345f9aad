"""Reading an image at computed places: `grid_sample`, `affine_grid` and projective transforms."""

from collections.abc import Sequence
from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import Role
from ports.codegen.tree import omit_if_default
from ports.graph.core import Op, Size, Value
from ports.ops.registry import Call, RefusedError, numbers, reads, reads_torch, sizes
from ports.ops.torch_call import TorchCall
from ports.ops.windows import ChannelOp

# In the order in which PyTorch numbers them.
MODES = ("bilinear", "nearest", "bicubic")
PADDING_MODES = ("zeros", "border", "reflection")


@dataclass(frozen=True)
class GridSample(ChannelOp):
    mode: str
    padding_mode: str
    align_corners: bool

    is_pure = True

    def describe(self) -> str:
        corners = " and aligned corners" if self.align_corners else ""
        return f"{self.mode} grid sampling, with padding by {self.padding_mode}{corners}"

    def to_torch(self, emitter: Emitter) -> None:
        given = map(emitter.get, emitter.inputs)
        options = self.mode, self.padding_mode, self.align_corners
        emitter.give(tree.call("F.grid_sample", *given, *options))

    def to_keras(self, emitter: KerasEmitter) -> None:
        order = self.keras_order(emitter.x.rank)
        code = tree.call(
            "grid_sample",
            emitter.get(emitter.x, order),
            emitter.get(emitter.inputs[1]),
            mode=omit_if_default(self.mode, "bilinear"),
            padding_mode=omit_if_default(self.padding_mode, "zeros"),
            align_corners=omit_if_default(self.align_corners, False),
        )
        emitter.give(code, order, role=Role.HELPER)

    @property
    def title(self) -> str:
        return "sampler"


@dataclass(frozen=True)
class AffineGrid(Op):
    size: tuple[Size, ...]  # of the image, without its batch and its channels
    align_corners: bool

    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        size = [emitter.length(emitter.x, 0), 1, *map(emitter.size, self.size)]
        emitter.give(tree.call("F.affine_grid", emitter.get(emitter.x), size, self.align_corners))

    def to_keras(self, emitter: KerasEmitter) -> None:
        given = emitter.get(emitter.x), tuple(map(emitter.size, self.size))
        align_corners = omit_if_default(self.align_corners, False)
        code = tree.call("affine_grid", *given, align_corners=align_corners)
        emitter.give(code, role=Role.HELPER)

    @property
    def title(self) -> str:
        return "grid_generator"


@dataclass(frozen=True)
class ProjectiveTransform(ChannelOp):
    size: tuple[Size, ...]
    interpolation: str
    fill_mode: str
    fill_value: float

    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        order = self.order(emitter.x.rank)
        code = tree.call(
            "projective_transform",
            emitter.get(emitter.x, order),
            emitter.get(emitter.inputs[1]),
            tuple(map(emitter.size, self.size)),
            interpolation=omit_if_default(self.interpolation, "bilinear"),
            fill_mode=omit_if_default(self.fill_mode, "constant"),
            fill_value=omit_if_default(self.fill_value, 0.0),
        )
        emitter.give(code, order)


@reads("tf.ImageProjectiveTransformV2", "tf.ImageProjectiveTransformV3")
def projective_transform(call: Call, *, interpolation: str, fill_mode: str) -> Value:
    x, transforms, size, *fill = call.inputs
    if x.dtype != "float32":
        raise RefusedError(f"it transforms an image of {x.dtype}")
    options = interpolation.lower(), fill_mode.lower(), numbers(fill[0])[0] if fill else 0.0
    return call.add(ProjectiveTransform(True, tuple(sizes(size)), *options), x, transforms)


@reads_torch("grid_sample")
def grid_sample(
    call: TorchCall,
    x: Value,
    grid: Value,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Value:
    return call.add(GridSample(False, mode, padding_mode, bool(align_corners)), x, grid)


@reads_torch("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sampler(
    call: TorchCall, x: Value, grid: Value, mode: int, padding_mode: int, align_corners: bool
) -> Value:
    return grid_sample(call, x, grid, MODES[mode], PADDING_MODES[padding_mode], align_corners)


@reads_torch("affine_grid", "affine_grid_generator")
def affine_grid(
    call: TorchCall, theta: Value, size: Sequence[Size], align_corners: bool | None = None
) -> Value:
    return call.add(AffineGrid(tuple(size[2:]), bool(align_corners)), theta)
