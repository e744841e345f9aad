"""Padding, and the padding that a convolution or a pool takes as its own."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import Member, Role
from ports.codegen.tree import omit_if_default
from ports.graph.core import Node, Op, Size, Value
from ports.ops.indexing import Flip, along, indexed
from ports.ops.registry import Call, RefusedError, numbers, reads, reads_torch, sizes
from ports.ops.shape import joined
from ports.ops.sizes import Arithmetic, Length
from ports.ops.torch_call import TorchCall
from ports.ops.windows import Pads, Window, flat_pads, keras_pad

AnyWindow = TypeVar("AnyWindow", bound=Window)


@dataclass(frozen=True)
class Pad(Op):
    pads: tuple[tuple[Any, Any], ...]  # of sizes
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
        else:  # PyTorch mirrors all the axes after the first or the first two
            order = tuple(sorted(order, key=lambda axis: any(self.pads[axis])))
            pads = tuple(self.pads[axis] for axis in order[min(self.pads.count((0, 0)), 2) :])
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
        amounts = tuple(map(emitter.size, flat_pads(pads)))
        emitter.give(
            tree.call("F.pad", emitter.get(emitter.x, order), amounts, **options),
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
        # TensorFlow makes no integer or truth value of a float.
        kind = bool if emitter.x.dtype == "bool" else int if "int" in emitter.x.dtype else float
        value = omit_if_default(kind(self.value), kind(0))
        if self.mode != "constant" and not self._is_in_every_backend(pads):
            code = tree.call("pad_with_own_values", x, amounts, self.mode)
            emitter.give(code, order, role=Role.HELPER)
        elif any(_may_be_negative(amount) for pair in pads for amount in pair):
            code = tree.call("pad_or_crop", x, amounts, constant_values=value)
            emitter.give(code, order, role=Role.HELPER)
        else:
            mode = omit_if_default(self.mode.replace("replicate", "symmetric"), "constant")
            emitter.give(tree.call("ops.pad", x, amounts, mode=mode, constant_values=value), order)

    def _is_in_every_backend(self, pads: Pads) -> bool:
        """Whether `ops.pad` has this mode, for the axes as they are held."""
        if self.mode == "replicate":  # one cell of which is symmetric padding
            return {*flat_pads(pads)} <= {0, 1}
        count = len([*itertools.dropwhile((0, 0).__eq__, pads)])
        suits_torch = count <= 3 and max(len(pads), 3) - count in (1, 2)
        # An open amount may be zero, and the PyTorch backend then pads too few axes.
        is_padding = self.is_fixed and not any(map(_may_be_negative, flat_pads(pads)))
        return self.mode == "reflect" and suits_torch and is_padding

    @property
    def is_fixed(self) -> bool:
        return not any(isinstance(part, Value) for part in self.parts())


def _may_be_negative(size: Size) -> bool:
    match size:
        case int():
            return size < 0
        case Value(node=Node(Length())):
            return False
        case Value(node=Node(Arithmetic("%", (_, divisor)))):
            return _may_be_negative(divisor)
        case Value(node=Node(Arithmetic("max", operands))):
            return all(map(_may_be_negative, operands))
        case Value(node=Node(Arithmetic("+" | "*" | "//" | "min", operands))):
            return any(map(_may_be_negative, operands))
    return True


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


def _added(pads: Sequence[tuple[Size, Size]]) -> list[tuple[Size, ...]]:
    return [tuple(max(n, 0) if isinstance(n, int) else n for n in pair) for pair in pads]


def _cropped(call: Call, x: Value, pads: Sequence[tuple[Size, Size]]) -> Value:
    cuts = [[min(n, 0) if isinstance(n, int) else 0 for n in pair] for pair in pads]
    return indexed(call, x, [slice(-before or None, after or None) for before, after in cuts])


def pads_along(x: Value, axis: int, before: Size, after: Size) -> list[tuple[Size, Size]]:
    return [(before, after) if other == axis else (0, 0) for other in range(x.rank)]


@reads("tf.Pad", "tf.PadV2", "tf.MirrorPad")
def pad(call: Call, *, mode: str = "CONSTANT") -> Value:
    x, amounts, *fill = call.inputs
    flat = sizes(amounts)
    pads = tuple(zip(flat[::2], flat[1::2], strict=True))
    if not any(flat):
        return x
    if mode == "CONSTANT":
        return call.add(Pad(pads, value=float(numbers(fill[0])[0]) if fill else 0.0), x)
    suits_torch = (0, 0) in pads and x.rank - min(pads.count((0, 0)), 2) <= 3
    if suits_torch and (mode == "REFLECT" or {*flat} <= {0, 1}):
        return call.add(Pad(pads, "reflect" if mode == "REFLECT" else "replicate"), x)
    fixed = numbers(amounts)
    edge = 1 if mode == "REFLECT" else 0  # the cells that are not repeated
    for axis, (before, after) in enumerate(zip(fixed[::2], fixed[1::2], strict=True)):
        leading = [slice(edge, before + edge)] if before else []
        trailing = [slice(-after - edge, -edge or None)] if after else []
        x = _between(call, x, axis, leading, trailing, mirrored=True)
    return x


def _between(
    call: Call, x: Value, axis: int, leading: list[slice], trailing: list[slice], mirrored: bool
) -> Value:
    """`x` with these parts of itself before it and after it."""

    def part(item: slice) -> Value:
        found = along(call, x, axis, item)
        return call.add(Flip((axis,)), found, shape=found.shape) if mirrored else found

    parts = [*map(part, leading), x, *map(part, trailing)]
    return joined(call, parts, axis) if parts[1:] else x


@reads_torch("pad")
def torch_pad(
    call: TorchCall, x: Value, pad: Any, mode: str = "constant", value: float | None = None
) -> Value:
    if isinstance(value, Value):
        raise RefusedError("it pads with the value of a tensor")
    pads = [(0, 0)] * (x.rank - len(pad) // 2) + [*zip(pad[-2::-2], pad[::-2], strict=True)]
    return padded_in_mode(call, x, pads, mode, float(value or 0))


def padded_in_mode(
    call: Call,
    x: Value,
    pads: Sequence[tuple[Any, Any]],
    mode: str = "constant",
    value: float = 0.0,
) -> Value:
    """As `F.pad` does, where a negative amount crops."""
    amounts = [amount for pair in pads for amount in pair]
    is_open = any(isinstance(amount, Value) for amount in amounts)
    if mode in ("constant", "reflect") or (mode == "replicate" and (is_open or max(amounts) < 2)):
        return _cropped(call, padded(call, x, _added(pads), mode, value), pads)
    if mode == "replicate":  # by stock ops, so that a plain model needs no layer of its own
        for axis, (before, after) in enumerate(pads):
            leading, trailing = [slice(1)] * before, [slice(-1, None)] * after
            x = _between(call, x, axis, leading, trailing, mirrored=False)
        return _cropped(call, x, pads)
    x = _cropped(call, x, pads)  # which comes first only in this mode
    if is_open:
        return padded(call, x, _added(pads), mode)
    for axis, (before, after) in enumerate(pads):
        leading = [slice(-before, None)] if before > 0 else []
        trailing = [slice(after)] if after > 0 else []
        x = _between(call, x, axis, leading, trailing, mirrored=False)
    return x
