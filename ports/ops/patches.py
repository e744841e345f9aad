"""Patches of an image. `idioms/patches.py` also finds them in the convolution that Keras makes."""

from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.tree import axis_numbers
from ports.graph.core import Value
from ports.graph.orders import channels_last
from ports.ops.parameters import Ints
from ports.ops.registry import Call, reads
from ports.ops.resize import MoveBlocks
from ports.ops.windows import Window, flat_pads, per_axis


@dataclass(frozen=True)
class Patches(Window):
    """Each window's values become the channels of one pixel: by row, column and then channel.

    Only Keras sources have it, with the channels last.
    """

    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        x, padding = self.padded(emitter)
        if any(padding):
            x = tree.call("F.pad", x, flat_pads(tuple((amount, amount) for amount in padding)))
        rank = len(self.size)
        axes = zip(axis_numbers(range(2, rank + 2)), self.extents, self.strides, strict=True)
        for (axis, extent, stride), gap in zip(axes, self.dilation, strict=True):
            x = x.method("unfold", axis, extent, stride)
            x = emitter.step(x[..., ::gap] if gap > 1 else x)
        windows = emitter.move(x, channels_last(2 * rank + 2))
        emitter.give(windows.method("flatten", *axis_numbers([rank + 1])))


@reads("tf.ExtractImagePatches", "tf.ExtractVolumePatches")
def patches(
    call: Call, *, ksizes: list[int], strides: list[int], padding: str, rates: Ints = 1
) -> Value:
    size, steps, gaps = (per_axis(item, call.x.rank)[1:-1] for item in (ksizes, strides, rates))
    if size == steps == (size[0],) * 2 and max(gaps) == 1 and padding == "VALID":
        return call.add(MoveBlocks(True, "space_to_depth", size[0]), call.x)
    return call.add(Patches(True, size, steps, gaps, padding.lower()), call.x)
