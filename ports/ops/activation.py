"""Activations. Any that is not here is traced through to its arithmetic."""

from dataclasses import dataclass
from typing import Any

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import Member, Role, Tensor
from ports.codegen.tree import Expression, Omittable, omit_if_default
from ports.graph import mapping
from ports.graph.core import Op, Value, Weight
from ports.graph.orders import Order, channels_first, source_order, written_axis
from ports.ops.registry import Call, RefusedError, reads, reads_torch
from ports.ops.torch_call import TorchCall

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
# These may overwrite the result of an op that `makes_spare_result`.
IN_PLACE = ("relu", "relu6")


@dataclass(frozen=True)
class Activation(Op):
    name: str
    options: tuple[tuple[str, Any], ...] = ()
    axis: int | None = None

    keeps_open_axes = True
    is_pure = True

    def describe(self) -> str:
        options = []
        for key, value in self.options:
            if not isinstance(value, Omittable):
                options.append(f"{key}={value}")
            elif value.value != value.default:
                options.append(f"{key}={value.value}")
        name = "Keras 2's hard_sigmoid" if self.name == "hard_sigmoid_2" else self.name
        return f"{name}({', '.join(options)})" if options else name

    def code(self, x: Expression, order: Order, in_place: bool = False) -> Expression:
        if self.axis is not None:
            dim = written_axis(order.index(self.axis), len(order))
            return tree.call(ALONG_AN_AXIS[self.name], x, dim=dim)
        inplace = omit_if_default(in_place, False)
        return tree.call(FUNCTIONS[self.name], x, **dict(self.options), inplace=inplace)

    def to_torch(self, emitter: Emitter) -> None:
        x, order = emitter.as_held(emitter.x)
        before = emitter.x.node and emitter.x.node.op
        is_spare = before and before.makes_spare_result and emitter.is_private(emitter.x)
        in_place = bool(is_spare) and self.name in IN_PLACE and emitter.x.rank > 3
        emitter.give(self.code(x, order, in_place), order, role=Role.ACTIVATION)

    def as_argument(self, order: tuple[int, ...]) -> str | None:
        """Its name as a Keras layer's `activation`, where that is the same."""
        return self.name if not self.options and self.axis in (None, order[-1]) else None

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, order = emitter.as_held(emitter.x)
        options = {key.replace("lambd", "threshold"): value for key, value in self.options}
        if self.name == "gelu":
            options = {"approximate": bool(options)}
        if self.axis is not None:
            options = {"axis": omit_if_default(order.index(self.axis), len(order) - 1)}
        if self.name == "mish":  # which `keras.ops` lacks
            code = emitter.layer("layers.Activation", x, {"activation": "mish"})
        else:
            code = tree.call(f"ops.{self.name}", x, **options)
        emitter.give(code, order, role=Role.ACTIVATION)


@dataclass(frozen=True)
class PReLU(Op):
    slopes: Weight
    axis: int | None  # along which they vary
    is_pointwise = True

    def weights_by_role(self) -> dict[str, Weight | None]:
        return {"slopes": self.slopes}

    keeps_open_axes = True

    def to_torch(self, emitter: Emitter) -> None:
        order = (
            emitter.order(emitter.x)
            if self.axis is None
            else channels_first(emitter.x.rank, self.axis)
        )
        slopes = Tensor.of(self.slopes, mapping.vector(self.slopes.array.shape))
        module = Member.module("nn.PReLU", {"channels": slopes.array.size}, {"weight": slopes})
        emitter.give(
            emitter.apply(module, emitter.get(emitter.x, order), role=Role.ACTIVATION), order
        )

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, order = emitter.as_held(emitter.x)
        if order[0]:
            x, order = emitter.get(emitter.x), source_order(emitter.x.rank)
        shared = [place for place, axis in enumerate(order) if place and axis != self.axis]
        size = self.slopes.array.size
        shape = tuple(size if axis == self.axis else 1 for axis in order[1:])
        slopes = Tensor.of(self.slopes, mapping.Mapping((mapping.Reshape((size,), shape),)))
        layer = emitter.module(
            "layers.PReLU", {}, {"alpha": slopes}, shared_axes=omit_if_default(shared, [])
        )
        emitter.give(emitter.apply(layer, x), order)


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
    options = (("approximate", "tanh"),) if approximate else ()
    return call.add(Activation("gelu", options), call.x)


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
    return call.add(Activation("elu", (("alpha", omit_if_default(float(alpha), 1.0)),)), call.x)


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


SAME_IN_TORCH = ("relu", "relu6", "selu", "sigmoid", "silu", "mish", "tanh", "softsign")
TORCH_NAMES = {name: name for name in SAME_IN_TORCH}
TORCH_NAMES |= {"hardsigmoid": "hard_sigmoid", "hardswish": "hard_silu"}
TORCH_NAMES |= {"log_sigmoid": "log_sigmoid", "tanhshrink": "tanh_shrink"}


@reads_torch(*TORCH_NAMES)
def torch_named(call: TorchCall, x: Value) -> Value:
    return call.add(Activation(TORCH_NAMES[call.kind[6:]]), x)


@reads_torch("gelu")
def torch_gelu(call: TorchCall, x: Value, approximate: str = "none") -> Value:
    options = (("approximate", "tanh"),) if approximate == "tanh" else ()
    return call.add(Activation("gelu", options), x)


@reads_torch("leaky_relu")
def torch_leaky_relu(call: TorchCall, x: Value, negative_slope: float = 0.01) -> Value:
    return call.add(Activation("leaky_relu", (("negative_slope", negative_slope),)), x)


@reads_torch("elu", "celu")
def torch_elu(call: TorchCall, x: Value, alpha: float = 1.0) -> Value:
    options = () if alpha == 1 else (("alpha", alpha),)
    return call.add(Activation(call.kind[6:], options), x)


@reads_torch("hardshrink", "softshrink")
def shrink(call: TorchCall, x: Value, lambd: float = 0.5) -> Value:
    return call.add(Activation(f"{call.kind[6:10]}_shrink", (("lambd", lambd),)), x)


@reads_torch("softmax", "log_softmax")
def torch_softmax(
    call: TorchCall, x: Value, dim: int | None = None, dtype: object = None, _stacklevel: int = 0
) -> Value:
    implied = 0 if x.rank in (0, 1, 3) else 1
    return call.add(Activation(call.kind[6:], axis=implied if dim is None else dim % x.rank), x)


@reads_torch("prelu")
def torch_prelu(call: TorchCall, x: Value, weight: Value) -> Value:
    if not call.owns(weight) or weight.rank != 1 or x.rank < 2:
        raise RefusedError("its PReLU slopes are computed, or shared with another layer")
    return call.add(PReLU(call.take(weight), None if weight.shape == (1,) else 1), x)
