"""Convolutions: plain, grouped, depthwise, separable and transposed."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ports.graph import mapping
from ports.graph.core import Value, Weight
from ports.graph.layout import Site
from ports.graph.program import Member, Tensor, Unless, compact, invoke
from ports.ops.registry import Call, RefusedError, is_last, ranks, reads
from ports.ops.shape import Pad
from ports.ops.windows import Window, per_axis

# Each of these shows in the shapes of the weights.
IN_THE_WEIGHTS = ("filters", "kernel_size", "use_bias", "groups", "depth_multiplier")


@dataclass(frozen=True)
class Conv(Window):
    kernel: Weight
    bias: Weight | None
    depthwise: bool = False
    part: str = ""  # of a separable convolution

    def to_torch(self, site: Site) -> None:
        shape, channels = self.kernel.array.shape, self.channels(site.x)
        way = mapping.depthwise_kernel(shape) if self.depthwise else mapping.kernel(len(shape))
        kernel = Tensor.of(self.kernel, way)
        assert channels is not None
        x, padding = self.padded(site)
        module = Member.module(
            f"nn.Conv{len(self.size)}d",
            {"in_channels": channels, "out_channels": len(kernel.array)},
            {"weight": kernel, "bias": Tensor.optional(self.bias)},
            kernel_size=compact(self.size),
            stride=Unless(compact(self.strides), 1),
            padding=Unless(compact(padding), 0),
            dilation=Unless(compact(self.dilation), 1),
            groups=Unless(channels // kernel.array.shape[1], 1),
            bias=Unless(self.bias is not None, True),
        )
        site.give(site.apply(module, x, suffix=self.part), self.order(site.x.rank))


@dataclass(frozen=True)
class ConvTranspose(Window):
    kernel: Weight
    bias: Weight | None
    output_padding: tuple[int | None, ...]

    def crops(self) -> list[tuple[int, int]]:
        """What Keras takes from each end of the full result. A negative amount is added."""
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

    def to_torch(self, site: Site) -> None:
        order, crops = self.order(site.x.rank), self.crops()
        *_, outputs, inputs = self.kernel.array.shape
        module = Member.module(
            f"nn.ConvTranspose{len(self.size)}d",
            {"in_channels": inputs, "out_channels": outputs},
            {
                "weight": Tensor.of(self.kernel, mapping.kernel(site.x.rank)),
                "bias": Tensor.optional(self.bias),
            },
            kernel_size=compact(self.size),
            stride=Unless(compact(self.strides), 1),
            padding=Unless(compact(tuple(before for before, _ in crops)), 0),
            output_padding=Unless(compact(tuple(max(b - a, 0) for b, a in crops)), 0),
            dilation=Unless(compact(self.dilation), 1),
            bias=Unless(self.bias is not None, True),
        )
        y = site.apply(module, site.get(site.x, order))
        if any(after > before for before, after in crops):
            y += f"[..., {', '.join(f':{b - a}' if a > b else ':' for b, a in crops)}]"
        site.give(y, order)


@dataclass(frozen=True)
class FunctionalConv(Window):
    """A convolution whose kernel is computed, as in a custom layer."""

    depthwise: bool

    def to_torch(self, site: Site) -> None:
        kernel, channels = site.inputs[1], self.channels(site.x)
        inputs = 1 if self.depthwise else kernel.shape[2]
        assert channels and inputs
        if self.depthwise:
            weight = f"{site.get(kernel, (2, 3, 0, 1))}.flatten(0, 1).unsqueeze(1)"
        else:
            weight = site.get(kernel, (3, 2, 0, 1))
        x, padding = self.padded(site)
        code = invoke(
            "F.conv2d",
            x,
            weight,
            stride=Unless(compact(self.strides), 1),
            padding=Unless(compact(padding), 0),
            dilation=Unless(compact(self.dilation), 1),
            groups=Unless(channels // inputs, 1),
        )
        site.give(code, self.order(4))


def _window(
    kernel: Weight, strides: Any, padding: str, form: str, dilation: Any
) -> tuple[bool, Any, Any, Any, str]:
    size = kernel.array.shape[:-2]
    return is_last(form), size, per_axis(strides, len(size)), per_axis(dilation, len(size)), padding


def _absorbing_pad(op: Conv, x: Value) -> tuple[Conv, Value]:
    """Even zero padding before a convolution is the convolution's own."""
    pad = x.node and x.node.op
    if x.node and isinstance(pad, Pad) and pad.is_zeros and op.padding == "valid":
        pads = [pad.pads[axis] for axis in op.order(x.rank)]
        if pads[:2] == [(0, 0)] * 2 and all(before == after for before, after in pads):
            return dataclasses.replace(op, padding=tuple(pads[2:])), x.node.inputs[0]
    return op, x


@reads(
    *ranks("Conv{}D"),
    *ranks("DepthwiseConv{}D", "SeparableConv{}D", among="12"),
    ignored=IN_THE_WEIGHTS,
)
def conv(call: Call, *, strides: Any, padding: str, data_format: str, dilation_rate: Any) -> Value:
    kernel, pointwise = call.weights[0], call.weight("pointwise_kernel")
    window, bias = (
        _window(kernel, strides, padding, data_format, dilation_rate),
        call.weight("bias"),
    )
    if pointwise is None:
        op = Conv(*window, kernel, bias, call.kind.startswith("Depthwise"))
        return call.add(*_absorbing_pad(op, call.x))
    shape = list(call.result.shape)
    shape[-1 if is_last(data_format) else 1] = pointwise.array.shape[-2]
    depthwise = _absorbing_pad(Conv(*window, kernel, None, True, "depthwise"), call.x)
    window = _window(pointwise, 1, "valid", data_format, 1)
    middle = call.add(*depthwise, shape=tuple(shape))
    return call.add(Conv(*window, pointwise, bias, part="pointwise"), middle)


@reads(*ranks("Conv{}DTranspose"), ignored=IN_THE_WEIGHTS)
def conv_transpose(
    call: Call,
    *,
    strides: Any,
    padding: str,
    data_format: str,
    dilation_rate: Any = 1,
    output_padding: Any = None,
) -> Value:
    kernel, rank = call.weights[0], call.x.rank - 2
    extra = (None,) * rank if output_padding is None else per_axis(output_padding, rank)
    window = _window(kernel, strides, padding, data_format, dilation_rate)
    return call.add(ConvTranspose(*window, kernel, call.weight("bias"), extra), call.x)


@reads("tf.Conv2D", "tf.DepthwiseConv2dNative", ignored=("use_cudnn_on_gpu", "explicit_paddings"))
def functional_conv(
    call: Call, *, strides: list[int], padding: str, data_format: str, dilations: list[int]
) -> Value:
    x, kernel = call.inputs
    if padding == "EXPLICIT" or None in kernel.shape:
        raise RefusedError("it convolves with explicit padding, or with a kernel of open size")
    spatial = slice(1, 3) if is_last(data_format) else slice(2, 4)
    window = kernel.shape[:2], tuple(strides[spatial]), tuple(dilations[spatial]), padding.lower()
    return call.add(
        FunctionalConv(is_last(data_format), *window, call.kind != "tf.Conv2D"), x, kernel
    )
