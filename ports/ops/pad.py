"""Padding, and the padding that a convolution or a pool takes as its own."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any, TypeVar

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import Member, Role
from ports.codegen.tree import omit_if_default
from ports.graph.core import Op, Value
from ports.ops.indexing import along
from ports.ops.registry import Call, RefusedError, numbers, reads, reads_torch
from ports.ops.shape import joined
from ports.ops.torch_call import TorchCall
from ports.ops.windows import Pads, Window, flat_pads, keras_pad

AnyWindow = TypeVar("AnyWindow", bound=Window)


@dataclass(frozen=True)
class Pad(Op):
    pads: Pads
    mode: str = "constant"
    value: float = 0.0

    def describe(self) -> str:
        pads = ", ".join(str(pair) for pair in dict.fromkeys(self.pads) if any(pair))
        filling = f"{self.value:g}" if self.mode == "constant" else self.mode
        return f"{pads} cells of {filling}"

    @property
    def is_zeros(self) -> bool:
        return (self.mode, self.value) == ("constant", 0)

    def to_torch(self, emitter: Emitter) -> None:
        order = emitter.order(emitter.x)
        if self.mode == "constant":
            pads = tuple(itertools.dropwhile((0, 0).__eq__, (self.pads[axis] for axis in order)))
        else:  # PyTorch mirrors only the axes after the first two
            order = tuple(sorted(order, key=lambda axis: any(self.pads[axis])))
            pads = tuple(self.pads[axis] for axis in order[2:])
        if emitter.origin.kind.startswith("ZeroPadding") and len(pads) <= emitter.x.rank - 2:
            # A module, so that blocks that differ only in their padding still fold.
            pads = tuple(self.pads[axis] for axis in order[2:])
            module = Member.module(f"nn.ZeroPad{len(pads)}d", {"pads": flat_pads(pads)})
            emitter.give(
                emitter.apply(module, emitter.get(emitter.x, order), role=Role.PRELUDE), order
            )
            return
        options = {
            "mode": omit_if_default(self.mode, "constant"),
            "value": omit_if_default(self.value, 0.0),
        }
        emitter.give(
            tree.call("F.pad", emitter.get(emitter.x, order), flat_pads(pads), **options),
            order,
            role=Role.PRELUDE,
        )

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, order = emitter.as_held(emitter.x)
        pads = tuple(self.pads[axis] for axis in order)
        if (
            self.is_zeros
            and self.is_fixed
            and len(order) in (3, 4, 5)
            and not any(pads[0] + pads[-1])
        ):
            emitter.give(keras_pad(emitter, x, pads[1:-1], 0), order)
            return
        amounts = [[*map(emitter.size, pair)] for pair in pads]
        mode = omit_if_default(self.mode.replace("replicate", "symmetric"), "constant")
        emitter.give(
            tree.call(
                "ops.pad", x, amounts, mode=mode, constant_values=omit_if_default(self.value, 0.0)
            ),
            order,
        )

    @property
    def is_fixed(self) -> bool:
        return not any(isinstance(part, Value) for part in self.parts())


def absorbing_pad(
    op: AnyWindow, x: Value, fill: float = 0.0, uneven: bool = False
) -> tuple[AnyWindow, Value]:
    """Padding just before an unpadded window is the window's own."""
    pad = x.node and x.node.op
    if x.node and isinstance(pad, Pad) and (pad.mode, pad.value) == ("constant", fill):
        pads = [pad.pads[axis] for axis in op.order(x.rank)]
        free = op.padding == "valid" or (
            isinstance(op.padding, tuple) and not any(map(any, op.padding))
        )
        even = all(before == after for before, after in pads)
        if free and pad.is_fixed and pads[:2] == [(0, 0)] * 2 and (even or uneven):
            return dataclasses.replace(op, padding=tuple(pads[2:])), x.node.inputs[0]
    return op, x


def padded(call: Call, x: Value, pads: Any, mode: str = "constant", value: float = 0.0) -> Value:
    if not any(map(any, pads)):
        return x
    shape = (
        None
        if any(isinstance(n, Value | None) for n in (length, *pair))
        else sum(pair, length or 0)
        for length, pair in zip(x.shape, pads, strict=True)
    )
    return call.add(Pad(tuple(pads), mode, value), x, shape=tuple(shape), dtype=x.dtype)


@reads("tf.Pad", "tf.PadV2", "tf.MirrorPad")
def pad(call: Call, *, mode: str = "CONSTANT") -> Value:
    x, amounts, *fill = call.inputs
    flat = numbers(amounts)
    pads = tuple(zip(flat[::2], flat[1::2], strict=True))
    if not any(flat):
        return x
    if mode == "CONSTANT":
        return call.add(Pad(pads, value=float(numbers(fill[0])[0]) if fill else 0.0), x)
    if pads.count((0, 0)) < 2 or x.rank > 5 or (mode == "SYMMETRIC" and max(flat) > 1):
        raise RefusedError("PyTorch mirrors only spatial axes, and repeats at most one edge cell")
    return call.add(Pad(pads, "reflect" if mode == "REFLECT" else "replicate"), x)


@reads_torch("pad")
def torch_pad(
    call: TorchCall, x: Value, pad: Any, mode: str = "constant", value: float | None = None
) -> Value:
    pads = [(0, 0)] * (x.rank - len(pad) // 2) + [*zip(pad[-2::-2], pad[::-2], strict=True)]
    for axis, pair in enumerate(pads):
        cuts = [amount if isinstance(amount, int) and amount < 0 else 0 for amount in pair]
        x = along(call, x, axis, slice(-cuts[0] or None, cuts[1] or None))
        pads[axis] = (0 if cuts[0] else pair[0], 0 if cuts[1] else pair[1])
    if mode in ("constant", "reflect") or (mode == "replicate" and {*pad} <= {0, 1}):
        return padded(call, x, pads, mode, float(value or 0))
    if any(isinstance(amount, Value) for amount in pad):
        raise RefusedError(f"its {mode} padding depends on an open size")
    for axis, (before, after) in enumerate(pads):  # Keras has neither of the other two
        if mode == "circular":
            leading = [slice(-before, None)] if before else []
            trailing = [slice(after)] if after else []
        else:
            leading = [slice(1)] * before
            trailing = [slice(-1, None)] * after
        parts = [along(call, x, axis, item) for item in (*leading, slice(None), *trailing)]
        x = joined(call, parts, axis) if before or after else x
    return x
