"""Convolutions: plain, grouped, depthwise, separable and transposed."""

import dataclasses
import operator
from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import Member, Role, Tensor
from ports.codegen.tree import Expression, compact, omit_if_default
from ports.graph import mapping
from ports.graph.core import Value, Weight
from ports.ops.pad import absorbing_pad
from ports.ops.parameters import Ints
from ports.ops.registry import Call, is_last, ranks, reads
from ports.ops.windows import ChannelOp, Window, keras_pads, per_axis

# Each of these shows in the shapes of the weights.
IN_THE_WEIGHTS = ("filters", "kernel_size", "use_bias", "groups", "depth_multiplier")


@dataclass(frozen=True)
class Conv(Window):
    kernel: Weight
    bias: Weight | None
    depthwise: bool = False
    part: str = ""  # of a separable convolution

    @property
    def makes_spare_result(self) -> bool:
        return True

    @property
    def is_pointwise(self) -> bool:
        no_pads = tuple((0, 0) for _ in self.size)
        is_unpadded = self.padding in ("valid", "same", no_pads)
        return {*self.size, *self.strides} == {1} and is_unpadded

    def weights_by_role(self) -> dict[str, Weight | None]:
        return {"kernel": self.kernel, "bias": self.bias}

    def to_torch(self, emitter: Emitter) -> None:
        shape, channels = self.kernel.array.shape, self.channels(emitter.x)
        way = mapping.depthwise_kernel(shape) if self.depthwise else mapping.kernel(len(shape))
        kernel = Tensor.of(self.kernel, way)
        assert channels is not None
        x, padding = self.padded(emitter)
        module = Member.module(
            f"nn.Conv{len(self.size)}d",
            {"in_channels": channels, "out_channels": len(kernel.array)},
            {"weight": kernel, "bias": Tensor.optional(self.bias)},
            kernel_size=compact(self.size),
            stride=omit_if_default(compact(self.strides), 1),
            padding=omit_if_default(compact(padding), 0),
            dilation=omit_if_default(compact(self.dilation), 1),
            groups=omit_if_default(channels // kernel.array.shape[1], 1),
            bias=omit_if_default(self.bias is not None, True),
        )
        emitter.give(emitter.apply(module, x, suffix=self.part), self.order(emitter.x.rank))

    def to_keras(self, emitter: KerasEmitter) -> None:
        order, (x, padding) = self.keras_order(emitter.x.rank), self.keras_padded(emitter)
        *_, inputs, outputs = self.kernel.array.shape
        if self.depthwise:
            sizes, options = {}, {"depth_multiplier": omit_if_default(outputs, 1)}
        else:
            groups = (self.channels(emitter.x) or inputs) // inputs
            sizes, options = {"filters": outputs}, {"groups": omit_if_default(groups, 1)}
        layer = emitter.module(
            f"layers.{'DepthwiseConv' if self.depthwise else 'Conv'}{len(self.size)}D",
            {**sizes, "kernel_size": compact(self.size)},
            {"kernel": Tensor.of(self.kernel), "bias": Tensor.optional(self.bias)},
            strides=omit_if_default(compact(self.strides), 1),
            padding=padding,
            dilation_rate=omit_if_default(compact(self.dilation), 1),
            **options,
            activation=emitter.fuse_activation(order),
            use_bias=omit_if_default(self.bias is not None, True),
        )
        emitter.give(emitter.apply(layer, x), order)


@dataclass(frozen=True)
class ConvTranspose(Window):
    kernel: Weight
    bias: Weight | None
    output_padding: tuple[int | None, ...]

    def weights_by_role(self) -> dict[str, Weight | None]:
        return {"kernel": self.kernel, "bias": self.bias}

    def crops(self) -> list[tuple[int, int]]:
        """What is taken from each end of the full result. A negative amount is added."""
        if not isinstance(self.padding, str):
            return list(self.padding)
        crops = []
        for extent, stride, extra in zip(
            self.extents, self.strides, self.output_padding, strict=True
        ):
            same = self.padding == "same"
            if extra is None:
                total = extent - stride if same else min(extent - stride, 0)
            else:
                total = (extent // 2 * 2 if same else 0) - extra
            before = max(total, 0) // 2
            crops.append((before, total - before))
        return crops

    def to_torch(self, emitter: Emitter) -> None:
        order, crops = self.order(emitter.x.rank), self.crops()
        *_, outputs, inputs = self.kernel.array.shape
        module = Member.module(
            f"nn.ConvTranspose{len(self.size)}d",
            {"in_channels": inputs, "out_channels": outputs},
            {
                "weight": Tensor.of(self.kernel, mapping.kernel(emitter.x.rank)),
                "bias": Tensor.optional(self.bias),
            },
            kernel_size=compact(self.size),
            stride=omit_if_default(compact(self.strides), 1),
            padding=omit_if_default(compact(tuple(before for before, _ in crops)), 0),
            output_padding=omit_if_default(compact(tuple(max(b - a, 0) for b, a in crops)), 0),
            dilation=omit_if_default(compact(self.dilation), 1),
            bias=omit_if_default(self.bias is not None, True),
        )
        y: Expression = emitter.apply(module, emitter.get(emitter.x, order))
        if any(after > before for before, after in crops):
            y = y[(..., *(slice(min(before - after, 0) or None) for before, after in crops))]
        emitter.give(y, order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        order, crops, rank = self.keras_order(emitter.x.rank), self.crops(), len(self.size)
        x = emitter.get(emitter.x, order)
        extra = tuple(max(-after, 0) for _, after in crops)
        unasked = dataclasses.replace(self, output_padding=(None,) * rank)
        names = (
            n for n in ("valid", "same") if dataclasses.replace(unasked, padding=n).crops() == crops
        )
        name = next(names, None)
        cuts = tuple((before, max(after, 0)) for before, after in crops if not name)
        usual = name or (not any(extra) and all(map(operator.ge, self.extents, self.strides)))
        layer = emitter.module(
            f"layers.Conv{rank}DTranspose",
            {"filters": self.kernel.array.shape[-2], "kernel_size": compact(self.size)},
            {"kernel": Tensor.of(self.kernel), "bias": Tensor.optional(self.bias)},
            strides=omit_if_default(compact(self.strides), 1),
            padding=omit_if_default(name or "valid", "valid"),
            output_padding=omit_if_default(None if usual else compact(extra), None),
            dilation_rate=omit_if_default(compact(self.dilation), 1),
            use_bias=omit_if_default(self.bias is not None, True),
        )
        y: Expression = emitter.apply(layer, x)
        if any(map(any, cuts)):
            y = emitter.layer(f"layers.Cropping{rank}D", y, {"cropping": keras_pads(cuts)})
        emitter.give(y, order)


@dataclass(frozen=True)
class FunctionalConv(Window):
    """A convolution whose kernel is computed, as in a custom layer."""

    depthwise: bool

    def to_torch(self, emitter: Emitter) -> None:
        kernel, channels = emitter.inputs[1], self.channels(emitter.x)
        inputs, rank = 1 if self.depthwise else kernel.shape[-2], len(self.size)
        assert channels and inputs
        if self.depthwise:
            weight = emitter.get(kernel, (rank, rank + 1, *range(rank)))
            weight = weight.method("flatten", 0, 1).method("unsqueeze", 1)
        else:
            weight = emitter.get(kernel, (rank + 1, rank, *range(rank)))
        x, padding = self.padded(emitter)
        code = tree.call(
            f"F.conv{rank}d",
            x,
            weight,
            stride=omit_if_default(compact(self.strides), 1),
            padding=omit_if_default(compact(padding), 0),
            dilation=omit_if_default(compact(self.dilation), 1),
            groups=omit_if_default(channels // inputs, 1),
        )
        emitter.give(code, self.order(rank + 2))

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, padding = self.keras_padded(emitter)
        code = tree.call(
            "ops.depthwise_conv" if self.depthwise else "ops.conv",
            x,
            emitter.get(emitter.inputs[1]),
            strides=omit_if_default(compact(self.strides), 1),
            padding=padding,
            dilation_rate=omit_if_default(compact(self.dilation), 1),
        )
        emitter.give(code, self.keras_order(emitter.x.rank))


@dataclass(frozen=True)
class ConvInOpenGroups(FunctionalConv):
    """As a modulated convolution is, with a group for each example. It has no padding."""

    def to_keras(self, emitter: KerasEmitter) -> None:
        order = self.keras_order(emitter.x.rank)
        x, kernel = emitter.get(emitter.x, order), emitter.get(emitter.inputs[1])
        code = tree.call("conv_in_groups", x, kernel, strides=self.strides, dilation=self.dilation)
        emitter.give(code, order, role=Role.HELPER)


@dataclass(frozen=True)
class FullConvTranspose(ChannelOp):
    """A transposed convolution whose kernel is computed, with nothing cropped from its result."""

    strides: tuple[int, ...]
    dilation: tuple[int, ...]

    def to_torch(self, emitter: Emitter) -> None:
        (x, kernel), rank = emitter.inputs, len(self.strides)
        code = tree.call(
            f"F.conv_transpose{rank}d",
            emitter.get(x, self.order(x.rank)),
            emitter.get(kernel, (rank + 1, rank, *range(rank))),
            stride=omit_if_default(compact(self.strides), 1),
            dilation=omit_if_default(compact(self.dilation), 1),
        )
        emitter.give(code, self.order(x.rank))

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, kernel = emitter.inputs
        # Keras would pad the result where the kernel is shorter than a stride.
        has_gaps = any((k or 0) < step for k, step in zip(kernel.shape, self.strides, strict=False))
        code = tree.call(
            "ops.conv_transpose",
            emitter.get(x, self.keras_order(x.rank)),
            emitter.get(kernel),
            strides=omit_if_default(compact(self.strides), 1),
            output_padding=omit_if_default((0,) * len(self.strides) if has_gaps else None, None),
        )
        emitter.give(code, self.keras_order(x.rank))


def transposed_in_full(call: Call, op: FullConvTranspose, x: Value, kernel: Value) -> Value:
    *window, filters, _ = kernel.shape
    axes = zip(op.spatial(x), window, op.strides, op.dilation, strict=True)
    sides = [n and k and (n - 1) * stride + (k - 1) * gap + 1 for n, k, stride, gap in axes]
    shape = (*sides, filters) if op.channels_last else (filters, *sides)
    return call.add(op, x, kernel, shape=(x.shape[0], *shape))


def _window(
    kernel: Weight, strides: Ints, padding: str, form: str, dilation: Ints
) -> tuple[bool, tuple[int, ...], tuple[int, ...], tuple[int, ...], str]:
    size = kernel.array.shape[:-2]
    return is_last(form), size, per_axis(strides, len(size)), per_axis(dilation, len(size)), padding


@reads(
    *ranks("Conv{}D"),
    *ranks("DepthwiseConv{}D", "SeparableConv{}D", among="12"),
    ignored=IN_THE_WEIGHTS,
)
def conv(
    call: Call, *, strides: Ints, padding: str, data_format: str, dilation_rate: Ints
) -> Value:
    kernel, pointwise = call.weights[0], call.weight("pointwise_kernel")
    window = _window(kernel, strides, padding, data_format, dilation_rate)
    bias = call.weight("bias")
    if pointwise is None:
        op = Conv(*window, kernel, bias, call.kind.startswith("Depthwise"))
        return call.add(*absorbing_pad(op, call.x))
    shape = list(call.result.shape)
    shape[-1 if is_last(data_format) else 1] = pointwise.array.shape[-2]
    depthwise = absorbing_pad(Conv(*window, kernel, None, True, "depthwise"), call.x)
    window = _window(pointwise, 1, "valid", data_format, 1)
    middle = call.add(*depthwise, shape=tuple(shape))
    return call.add(Conv(*window, pointwise, bias, part="pointwise"), middle)


@reads(*ranks("Conv{}DTranspose"), ignored=IN_THE_WEIGHTS)
def conv_transpose(
    call: Call,
    *,
    strides: Ints,
    padding: str,
    data_format: str,
    dilation_rate: Ints = 1,
    output_padding: Ints | None = None,
) -> Value:
    kernel, rank = call.weights[0], call.x.rank - 2
    extra = (None,) * rank if output_padding is None else per_axis(output_padding, rank)
    window = _window(kernel, strides, padding, data_format, dilation_rate)
    return call.add(ConvTranspose(*window, kernel, call.weight("bias"), extra), call.x)
