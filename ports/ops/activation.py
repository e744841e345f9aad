"""Activations. Any that is not here is traced through to its arithmetic."""

from dataclasses import dataclass
from typing import Any

from ports.graph import mapping
from ports.graph.core import Op, Value, Weight
from ports.graph.layout import Site, channels_first
from ports.graph.program import Member, Tensor, Unless, invoke
from ports.ops.registry import Call, reads

FUNCTIONS = {
    "celu": "F.celu",
    "elu": "F.elu",
    "exponential": "torch.exp",
    "gelu": "F.gelu",
    "hard_shrink": "F.hardshrink",
    "hard_sigmoid": "F.hardsigmoid",
    "hard_sigmoid_2": "hard_sigmoid",  # Keras 2's has another slope
    "hard_silu": "F.hardswish",
    "hard_tanh": "F.hardtanh",
    "leaky_relu": "F.leaky_relu",
    "log_sigmoid": "F.logsigmoid",
    "mish": "F.mish",
    "relu": "F.relu",
    "relu6": "F.relu6",
    "selu": "F.selu",
    "sigmoid": "torch.sigmoid",
    "silu": "F.silu",
    "soft_shrink": "F.softshrink",
    "softplus": "F.softplus",
    "softsign": "F.softsign",
    "tanh": "torch.tanh",
    "tanh_shrink": "F.tanhshrink",
}
ALONG_AN_AXIS = {"softmax": "F.softmax", "log_softmax": "F.log_softmax"}
NAMES = {*FUNCTIONS, *ALONG_AN_AXIS, "linear", "swish"}
# These may overwrite a large input that nothing else uses, not even the backward pass.
IN_PLACE = ("relu", "relu6")
FRESH_RESULTS = ("Conv", "BatchNorm")


@dataclass(frozen=True)
class Activation(Op):
    name: str
    options: tuple[tuple[str, Any], ...] = ()
    axis: int | None = None

    def code(self, x: str, order: tuple[int, ...], in_place: bool = False) -> str:
        if self.axis is not None:
            return invoke(ALONG_AN_AXIS[self.name], x, dim=order.index(self.axis))
        return invoke(
            FUNCTIONS[self.name], x, **dict(self.options), inplace=Unless(in_place, False)
        )

    def to_torch(self, site: Site) -> None:
        x, order = site.as_held(site.x)
        before = site.x.node and site.x.node.op
        fresh = type(before).__name__ in FRESH_RESULTS or getattr(before, "name", "") == "AddV2"
        in_place = self.name in IN_PLACE and site.x.rank > 3 and fresh and site.is_private(site.x)
        site.give(self.code(x, order, in_place), order, role="activation")


@dataclass(frozen=True)
class PReLU(Op):
    slopes: Weight
    axis: int | None  # along which they vary

    def to_torch(self, site: Site) -> None:
        order = site.order(site.x) if self.axis is None else channels_first(site.x.rank, self.axis)
        slopes = Tensor.of(self.slopes, mapping.vector(self.slopes.array.shape))
        module = Member.module("nn.PReLU", {"channels": slopes.array.size}, {"weight": slopes})
        site.give(site.apply(module, site.get(site.x, order), role="activation"), order)


def canonical(name: str, keras_version: int) -> str:
    if name == "hard_sigmoid" and keras_version == 2:
        return "hard_sigmoid_2"
    return "silu" if name == "swish" else name


@reads("activation")
def named(call: Call, *, function: str) -> Value:
    """A layer's `activation` argument."""
    name = canonical(function, call.keras_version)
    if name == "linear":
        return call.x
    options = (("negative_slope", 0.2),) if name == "leaky_relu" else ()
    axis = call.x.rank - 1 if name in ALONG_AN_AXIS else None
    return call.add(Activation(name, options, axis), call.x)


SAME_AS_NAMED = {
    **{f"tf.{name}": name.lower() for name in ("Relu", "Relu6", "Elu", "Selu", "Softplus")},
    **{f"tf.{name}": name.lower() for name in ("Softsign", "Sigmoid", "Tanh", "Softmax")},
    "tf.LogSoftmax": "log_softmax",
    "ops.Silu": "silu",
    "ops.HardSilu": "hard_silu",
    "ops.HardSigmoid": "hard_sigmoid",
}


@reads(*SAME_AS_NAMED)
def function(call: Call) -> Value:
    return named(call, function=SAME_AS_NAMED[call.kind])


@reads("ops.Gelu")
def gelu(call: Call, *, approximate: bool = True) -> Value:
    return call.add(Activation("gelu", (("approximate", "tanh"),) * approximate), call.x)


def _is_plain_relu(call: Call) -> bool:
    top, slope = call.options["max_value"], call.options["negative_slope"]
    return not call.options["threshold"] and (top is None or (top == 6 and not slope))


@reads("ReLU", ignored=("threshold",), when=_is_plain_relu)
def relu(call: Call, *, max_value: float | None, negative_slope: float) -> Value:
    if negative_slope:
        return leaky_relu(call, alpha=negative_slope)
    return call.add(Activation("relu" if max_value is None else "relu6"), call.x)


@reads("LeakyReLU", "tf.LeakyRelu")
def leaky_relu(call: Call, *, alpha: float = 0.0, negative_slope: float = 0.0) -> Value:
    slope = round(float(alpha or negative_slope), 7)
    return call.add(Activation("leaky_relu", (("negative_slope", slope),)), call.x)


@reads("ELU")
def elu(call: Call, *, alpha: float = 1.0) -> Value:
    return call.add(Activation("elu", (("alpha", Unless(float(alpha), 1.0)),)), call.x)


@reads(
    "Softmax",
    "ops.Softmax",
    ignored=("robust_masking",),
    when=lambda call: call.arguments.get("mask") is None and isinstance(call.options["axis"], int),
)
def softmax(call: Call, *, axis: int) -> Value:
    return call.add(Activation("softmax", axis=axis % call.x.rank), call.x)


def _varying_axes(call: Call) -> list[int]:
    shared = call.options["shared_axes"] or ()
    return [
        axis for axis in range(1, call.x.rank) if axis not in shared and call.x.shape[axis] != 1
    ]


@reads("PReLU", ignored=("shared_axes",), when=lambda call: len(_varying_axes(call)) < 2)
def prelu(call: Call) -> Value:
    return call.add(PReLU(call.weights[0], next(iter(_varying_axes(call)), None)), call.x)
