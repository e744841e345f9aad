"""What convolutions and pools share: a sliding window, and its padding."""

import dataclasses
from dataclasses import dataclass
from typing import TypeVar

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.names import snake_case
from ports.codegen.program import Role
from ports.codegen.tree import Expression, Omittable, Variable, compact, omit_if_default
from ports.graph.core import LayerSetting, Op, Value
from ports.graph.orders import Order, channels_first, channels_last, source_order
from ports.ops.parameters import OneOrMany
from ports.report.causes import Cause

T = TypeVar("T")
Pads = tuple[tuple[int, int], ...]  # before and after, for each axis


@dataclass(frozen=True)
class ChannelOp(Op):
    """An op that PyTorch runs with the channels second, and Keras with them last."""

    channels_last: bool

    @property
    def title(self) -> str:
        return f"{snake_case(type(self).__name__)}_layer"

    def order(self, rank: int) -> Order:
        return channels_first(rank) if self.channels_last else source_order(rank)

    def keras_order(self, rank: int) -> Order:
        return source_order(rank) if self.channels_last else channels_last(rank)

    def channels(self, value: Value) -> int | None:
        return value.shape[-1 if self.channels_last else 1]

    def spatial(self, value: Value) -> tuple[int | None, ...]:
        return value.shape[1:-1] if self.channels_last else value.shape[2:]


@dataclass(frozen=True)
class Window(ChannelOp):
    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: str | Pads  # valid, same or causal

    def settings(self) -> list[LayerSetting]:
        return [
            LayerSetting("The stride", Cause.STRIDE, compact(self.strides), default=1),
            LayerSetting("The dilation", Cause.DILATION, compact(self.dilation), default=1),
        ]

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    def pads(self, value: Value) -> Pads | None:
        """None where a strided 'same' meets an open axis, and the padding depends on its length."""
        if not isinstance(self.padding, str):
            return self.padding
        pads = []
        for length, extent, stride in zip(
            self.spatial(value), self.extents, self.strides, strict=True
        ):
            if self.padding != "same" or extent == 1:
                pads.append((extent - 1 if self.padding == "causal" else 0, 0))
            elif length is None and stride > 1:
                return None
            else:
                total = max(extent - 1 - ((length or 1) - 1) % stride, 0)
                pads.append((total // 2, total - total // 2))
        return tuple(pads)

    def padded(self, emitter: Emitter, fill: float = 0.0) -> tuple[Expression, tuple[int, ...]]:
        """The input, padded where the sides differ, and the padding that is left to the op."""
        x, pads = emitter.get(emitter.x, self.order(emitter.x.rank)), self.pads(emitter.x)
        if pads is not None and all(before == after for before, after in pads):
            return x, tuple(before for before, _ in pads)
        value = omit_if_default(fill, 0.0)
        if pads is None:
            code = tree.call(
                "pad_same", x, compact(self.extents), compact(self.strides), value=value
            )
        else:
            code = tree.call("F.pad", x, flat_pads(pads), value=value)
        return emitter.step(code, role=Role.PRELUDE), (0,) * len(self.size)

    def keras_padding(self, emitter: KerasEmitter) -> str | None:
        """Keras's name for this padding, if it has one."""
        pads = self.pads(emitter.x) or ()
        if not any(map(any, pads)):
            return "valid"
        # An open axis may seem fixed after many strides, so only a model without any is trusted.
        x = Value((None,) * emitter.x.rank) if emitter.plan.graph.has_open_axes else emitter.x
        same = dataclasses.replace(self, padding="same").pads(x)
        if same and all(
            ours[0] == theirs[0] and (ours == theirs or (length and -(-length // stride) == result))
            for ours, theirs, length, stride, result in zip(
                pads,
                same,
                self.spatial(x),
                self.strides,
                self.spatial(emitter.outputs[0]),
                strict=True,
            )
        ):
            return "same"
        return None

    def keras_padded(
        self, emitter: KerasEmitter, fill: float = 0.0
    ) -> tuple[Expression, Omittable]:
        """The input, padded unless Keras has a name for that, and the layer's `padding`."""
        x, name = (
            emitter.get(emitter.x, self.keras_order(emitter.x.rank)),
            self.keras_padding(emitter),
        )
        x = x if name else keras_pad(emitter, x, self.pads(emitter.x) or (), fill)
        return x, omit_if_default(name or "valid", "valid")


def give_results(emitter: Emitter, code: Expression, order: Order | None = None) -> None:
    """For a call that may read its input's sizes, and gives each of the node's results."""
    results = [Variable() for _ in emitter.outputs]
    emitter.assign(tree.one_or_tuple(results), code, None, Role.HELPER)
    emitter.give_all(results, order)


def keras_pad(emitter: KerasEmitter, x: Expression, pads: Pads, fill: float) -> Expression:
    """Pad the spatial axes of a channels-last tensor."""
    if fill:
        padded: Expression = emitter.step(
            tree.call("ops.pad", x, ((0, 0), *pads, (0, 0)), constant_values=fill)
        )
    else:
        padded = emitter.layer(f"layers.ZeroPadding{len(pads)}D", x, {"pads": keras_pads(pads)})
    if isinstance(x, Variable) and (spec := emitter.plan.specs.get(x)):
        shape = (None,) * (len(pads) + 1) + spec.shape[-1:]
        emitter.plan.describe(padded, Value(shape, spec.dtype), source_order(len(shape)))
    return padded


def keras_pads(pads: Pads) -> int | tuple[int, int] | Pads:
    """As the padding and cropping layers take them."""
    amounts = {amount for pair in pads for amount in pair}
    if len(amounts) == 1:
        return amounts.pop()
    return pads if len(pads) > 1 else pads[0]


def flat_pads(pads: Pads) -> tuple[int, ...]:
    """As `F.pad` takes them: from the last axis backwards."""
    return tuple(amount for pair in reversed(pads) for amount in pair)


def per_axis(value: OneOrMany[T], rank: int) -> tuple[T, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return values * rank if len(values) == 1 else values


def spatial_rank(name: str) -> int:
    """2 for `max_pool2d` and `max_pool2d_with_indices`."""
    return int(name.removesuffix("_with_indices")[-2])
