"""Patches of an image. `idioms/patches.py` finds them in the convolution that Keras makes."""

from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.tree import axis_numbers
from ports.graph.orders import channels_last
from ports.ops.windows import Window, flat_pads


@dataclass(frozen=True)
class Patches(Window):
    """Each window's values become the channels of one pixel: by row, column and then channel.

    Only Keras sources have it, with the channels last and no dilation.
    """

    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        x, padding = self.padded(emitter)
        if any(padding):
            x = tree.call("F.pad", x, flat_pads(tuple((amount, amount) for amount in padding)))
        for axis, extent, stride in zip(
            axis_numbers((2, 3)), self.extents, self.strides, strict=True
        ):
            x = emitter.step(x.method("unfold", axis, extent, stride))
        windows = emitter.move(x, channels_last(6))
        emitter.give(windows.method("flatten", *axis_numbers([3])))
