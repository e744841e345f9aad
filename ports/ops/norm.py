"""Batch, layer, RMS and group normalisation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import MEMBER, Member, Role, Tensor
from ports.codegen.tree import Omittable, compact, omit_if_default
from ports.graph.core import LayerSetting, Op, Value, Weight, as_typed
from ports.graph.orders import Order, channels_first, channels_last
from ports.ops.elementwise import compute
from ports.ops.indexing import ALL, Item, indexed
from ports.ops.parameters import Ints
from ports.ops.reduce import reduced
from ports.ops.registry import Call, RefusedError, reads, reads_torch
from ports.ops.torch_call import TorchCall, parameter
from ports.ops.windows import per_axis
from ports.report.causes import Cause

USUAL_BATCH = 32
IN_THE_WEIGHTS = ("center", "scale")


@dataclass(frozen=True)
class Norm(Op):
    axes: tuple[int, ...]
    epsilon: float
    gamma: Weight | None
    beta: Weight | None

    keeps_open_axes = True
    updates_in_training = True

    @property
    def is_pointwise(self) -> bool:
        return len(self.axes) == 1

    def weights_by_role(self) -> dict[str, Weight | None]:
        return {"scale": self.gamma, "shift": self.beta}

    def settings(self) -> list[LayerSetting]:
        return [LayerSetting("Epsilon", Cause.EPSILON, as_typed(self.epsilon))]

    @property
    def affine(self) -> Omittable:
        return omit_if_default(bool(self.gamma or self.beta), True)

    def write_keras(
        self,
        emitter: KerasEmitter,
        kind: str,
        order: Order,
        more: dict[str, Tensor | None] | None = None,
        **options: Any,
    ) -> None:
        weights, sizes = {"gamma": self.gamma, "beta": self.beta}, self.sizes(emitter.x)
        tensors = {name: Tensor.reshaped(own, sizes) for name, own in weights.items() if own}
        if kind != "RMSNormalization":
            options |= {
                "center": omit_if_default(bool(self.beta), True),
                "scale": omit_if_default(bool(self.gamma), True),
            }
        layer = emitter.module(f"layers.{kind}", {}, tensors | (more or {}), **options)
        # One module may call a function with other settings or shapes each time.
        key = emitter.origin.layer, layer.construction, emitter.x.rank, sizes
        layer = emitter.adopt(layer, key=None if layer.tensors else key)
        x = emitter.get(emitter.x, order)
        emitter.give(emitter.step(tree.call(MEMBER, x), layer, Role.LAYER), order)

    def sizes(self, x: Value) -> tuple[int, ...]:
        return tuple(x.shape[axis] or 0 for axis in self.axes)

    def tensors(self, x: Value) -> dict[str, Tensor | None]:
        """Keras may lack the scale or the shift alone; PyTorch's then stays at 1 or 0."""
        if not (self.gamma or self.beta):
            return {}
        sizes = self.sizes(x)

        def tensor(weight: Weight | None, fill: float) -> Tensor:
            return Tensor.reshaped(weight, sizes) if weight else Tensor.filled(sizes, fill)

        return {"weight": tensor(self.gamma, 1.0), "bias": tensor(self.beta, 0.0)}


@dataclass(frozen=True)
class BatchNorm(Norm):
    momentum: float  # the share of the old statistic that is kept
    mean: Weight
    variance: Weight
    trains: bool

    @property
    def makes_spare_result(self) -> bool:
        return True

    def weights_by_role(self) -> dict[str, Weight | None]:
        return {"mean": self.mean, "variance": self.variance, **super().weights_by_role()}

    def statistics(self) -> dict[str, Tensor | None]:
        return {
            "running_mean": Tensor.of(self.mean, statistic=True),
            "running_var": Tensor.of(self.variance, statistic=True),
        }

    def to_torch(self, emitter: Emitter) -> None:
        order = channels_first(emitter.x.rank, self.axes[0])
        module = Member.module(
            f"{'nn.' if self.trains else 'Frozen'}BatchNorm{max(emitter.x.rank - 2, 1)}d",
            {"channels": self.sizes(emitter.x)[0]},
            self.tensors(emitter.x) | self.statistics(),
            eps=omit_if_default(self.epsilon, 1e-5),
            momentum=omit_if_default(round(1 - self.momentum, 12) if self.trains else 0.1, 0.1),
            affine=self.affine,
        )
        emitter.give(emitter.apply(module, emitter.get(emitter.x, order), role=Role.NORM), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        order = emitter.order(emitter.x)
        self.write_keras(
            emitter,
            "BatchNormalization",
            order,
            self.statistics(),
            axis=omit_if_default(order.index(self.axes[0]), len(order) - 1),
            momentum=omit_if_default(self.momentum if self.trains else 0.99, 0.99),
            epsilon=omit_if_default(self.epsilon, 1e-3),
            trainable=self.trains and all(w.trainable for w in (self.gamma, self.beta) if w),
        )


@dataclass(frozen=True)
class LayerNorm(Norm):
    centred: bool  # false in RMS normalisation

    def settings(self) -> list[LayerSetting]:
        centring = LayerSetting("Subtracting the mean", Cause.NORM_AXIS, self.centred)
        return [*super().settings(), centring]

    def last(self, emitter: Emitter) -> Order:
        return (*(axis for axis in emitter.order(emitter.x) if axis not in self.axes), *self.axes)

    def to_torch(self, emitter: Emitter) -> None:
        order = self.last(emitter)
        sizes, tensors = self.sizes(emitter.x), self.tensors(emitter.x)
        module = Member.module(
            "nn.LayerNorm" if self.centred else "nn.RMSNorm",
            {"features": sizes if len(sizes) > 1 else compact(sizes)},
            tensors if self.centred else {"weight": tensors.get("weight")},
            eps=omit_if_default(self.epsilon, 1e-5) if self.centred else self.epsilon,
            elementwise_affine=self.affine,
        )
        emitter.give(emitter.apply(module, emitter.get(emitter.x, order), role=Role.NORM), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        if not (self.centred or self.gamma):  # Keras's layer always has a scale
            order = self.last(emitter)
            x = emitter.get(emitter.x, order)
            emitter.give(tree.call("ops.rms_normalization", x, epsilon=self.epsilon), order)
            return
        kind, usual = ("LayerNormalization", 1e-3) if self.centred else ("RMSNormalization", 1e-6)
        axis = omit_if_default(list(range(-len(self.axes), 0)), [-1])
        self.write_keras(
            emitter,
            kind,
            self.last(emitter),
            axis=axis,
            epsilon=omit_if_default(self.epsilon, usual),
        )


@dataclass(frozen=True)
class GroupNorm(Norm):
    groups: int
    is_pointwise = False

    def settings(self) -> list[LayerSetting]:
        groups = LayerSetting("The number of groups", Cause.NORM_AXIS, self.groups)
        return [*super().settings(), groups]

    def to_torch(self, emitter: Emitter) -> None:
        order = channels_first(emitter.x.rank, self.axes[0])
        module = Member.module(
            "nn.GroupNorm",
            {"groups": self.groups, "channels": self.sizes(emitter.x)[0]},
            self.tensors(emitter.x),
            eps=omit_if_default(self.epsilon, 1e-5),
            affine=self.affine,
        )
        emitter.give(emitter.apply(module, emitter.get(emitter.x, order), role=Role.NORM), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        order, epsilon = (
            channels_last(emitter.x.rank, self.axes[0]),
            omit_if_default(self.epsilon, 1e-3),
        )
        self.write_keras(emitter, "GroupNormalization", order, groups=self.groups, epsilon=epsilon)


def _note_variance(call: Call, axis: int) -> None:
    count = USUAL_BATCH * math.prod(
        n or 1 for a, n in enumerate(call.result.shape) if a not in (0, axis)
    )
    call.note(
        Cause.RUNNING_VARIANCE,
        "In training, PyTorch's running variance takes n/(n-1) times the batch variance that "
        f"Keras's takes, for n values per channel. The size is for a batch of {USUAL_BATCH}.",
        "None is needed unless n is small.",
        1 / (count - 1),
    )


def _common(
    call: Call, axis: Ints, epsilon: float
) -> tuple[tuple[int, ...], float, Weight | None, Weight | None]:
    axes = sorted(item % call.x.rank for item in ([axis] if isinstance(axis, int) else axis))
    if any(call.x.shape[axis] is None for axis in axes):
        raise RefusedError("it normalises an open axis")
    return tuple(axes), epsilon, call.weight("gamma", "scale"), call.weight("beta")


@reads("BatchNormalization", ignored=(*IN_THE_WEIGHTS, "renorm_clipping", "renorm_momentum"))
def batch_norm(
    call: Call,
    *,
    axis: Ints,
    epsilon: float,
    momentum: float,
    renorm: bool = False,
    synchronized: bool = False,
) -> Value:
    common = _common(call, axis, epsilon)
    mean, variance = call.weight("moving_mean"), call.weight("moving_variance")
    if renorm or len(common[0]) > 1 or call.x.rank > 5 or not (mean and variance):
        raise RefusedError("PyTorch has no renormalisation, and keeps statistics along one axis")
    if call.trains:
        # Keras 2's fused kernel, which takes images and volumes, has PyTorch's rule.
        if call.keras_version == 3 or call.x.rank < 4:
            _note_variance(call, common[0][0])
        if call.arguments.get("mask") is not None:
            message = "In training, Keras leaves masked steps out of the batch statistics."
            call.note(Cause.MASKED_STATISTICS, message, "Normalise only the unmasked steps.")
        if synchronized:
            message = "Keras shares the batch statistics between devices."
            call.note(Cause.SYNCHRONIZED, message, "Use nn.SyncBatchNorm.convert_sync_batchnorm.")
    return call.add(BatchNorm(*common, momentum, mean, variance, call.trains), call.x)


@reads(
    "LayerNormalization",
    "RMSNormalization",
    ignored=(*IN_THE_WEIGHTS, "rms_scaling"),
    when=lambda call: not call.options.get("rms_scaling"),
)
def layer_norm(call: Call, *, axis: Ints, epsilon: float) -> Value:
    centred = call.kind == "LayerNormalization"
    return call.add(LayerNorm(*_common(call, axis, epsilon), centred), call.x)


@reads(
    "GroupNormalization",
    ignored=IN_THE_WEIGHTS,
    when=lambda call: call.arguments.get("mask") is None,
)
def group_norm(call: Call, *, axis: int, epsilon: float, groups: int) -> Value:
    groups = call.x.shape[axis] if groups == -1 else groups
    return call.add(GroupNorm(*_common(call, axis, epsilon), groups), call.x)


def _affine(
    call: TorchCall, y: Value, weight: Value | None, bias: Value | None, per_channel: bool
) -> Value:
    for name, value in (("Mul", weight), ("AddV2", bias)):
        if value:
            spread: list[Item] = [ALL, *[None] * (y.rank - 2)] if per_channel else []
            y = compute(call, name, y, indexed(call, value, spread))
    return y


def _normalised(
    call: TorchCall,
    x: Value,
    make: Callable[[Weight | None, Weight | None], Norm],
    weight: Value | None,
    bias: Value | None,
    per_channel: bool = True,
) -> Value:
    """The layer holds the scale and the shift if it can, and else they follow it."""
    weight, bias = call.unless_idle(weight, 1, bias), call.unless_idle(bias, 0, weight)
    if call.owns(weight, bias):
        return call.add(make(call.take_any(weight), call.take_any(bias)), x)
    return _affine(call, call.add(make(None, None), x), weight, bias, per_channel)


@reads_torch("batch_norm")
def torch_batch_norm(
    call: TorchCall,
    x: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    if running_mean is None:
        axes = [axis for axis in range(x.rank) if axis != 1]
        mean, variance = (reduced(call, method, x, axes, True) for method in ("mean", "var"))
        scale = compute(call, "Rsqrt", compute(call, "AddV2", variance, eps))
        return _affine(
            call, compute(call, "Mul", compute(call, "Sub", x, mean), scale), weight, bias, True
        )
    are_stored = {running_mean, running_var} <= call.stored
    if running_var is None or not are_stored or call.inference[1].get("training"):
        raise RefusedError("its statistics are computed, or it uses the batch's under .eval() too")
    weight, bias = call.unless_idle(weight, 1, bias), call.unless_idle(bias, 0, weight)
    learns = {getattr(parameter(value), "trainable", False) for value in (weight, bias) if value}
    if training and learns == {False}:
        message = "Its weights are frozen and its statistics are not. Keras freezes both."
        call.note(Cause.FROZEN_STATISTICS, message, "None is needed if it was meant to be frozen.")
    elif training:
        _note_variance(call, 1)
    statistics = round(1 - momentum, 12), call.take(running_mean), call.take(running_var), training
    if not training and True in learns:  # a frozen Keras layer learns nothing
        return _affine(
            call, call.add(BatchNorm((1,), eps, None, None, *statistics), x), weight, bias, True
        )
    return _normalised(call, x, lambda *own: BatchNorm((1,), eps, *own, *statistics), weight, bias)  # type: ignore[call-arg]


@reads_torch("layer_norm")
def torch_layer_norm(
    call: TorchCall,
    x: Value,
    normalized_shape: Ints,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Value:
    axes = tuple(range(x.rank - len(per_axis(normalized_shape, 1)), x.rank))
    return _normalised(call, x, lambda g, b: LayerNorm(axes, eps, g, b, True), weight, bias, False)


@reads_torch("rms_norm")
def rms_norm(
    call: TorchCall,
    x: Value,
    normalized_shape: Sequence[int],
    weight: Value | None = None,
    eps: float | None = None,
) -> Value:
    axes = tuple(range(x.rank - len(normalized_shape), x.rank))
    eps = float(np.finfo(np.float32).eps) if eps is None else eps
    if weight and call.owns(weight):
        return call.add(LayerNorm(axes, eps, call.take(weight), None, False), x)
    power = reduced(call, "mean", compute(call, "Square", x), axes, True)
    y = compute(call, "Mul", x, compute(call, "Rsqrt", compute(call, "AddV2", power, eps)))
    return _affine(call, y, weight, None, False)


@reads_torch("group_norm")
def torch_group_norm(
    call: TorchCall,
    x: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Value:
    if eps <= 0:
        raise RefusedError("Keras's layer takes only a positive epsilon")
    return _normalised(call, x, lambda g, b: GroupNorm((1,), eps, g, b, num_groups), weight, bias)


@reads_torch("instance_norm")
def instance_norm(
    call: TorchCall,
    x: Value,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    weight: Value | None = None,
    bias: Value | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    if call.inference[1]["use_input_stats"]:
        return torch_group_norm(call, x, x.shape[1] or 0, weight, bias, eps)
    message = "In training it uses each sample's statistics, and the port the stored ones."
    call.note(Cause.TRAINING_BRANCH, message, "Add that to the port by hand.")
    return torch_batch_norm(call, x, running_mean, running_var, weight, bias, eps=eps)


@reads_torch("_weight_norm")
def weight_norm(call: TorchCall, v: Value, g: Value, dim: int = 0) -> Value:
    others = [axis for axis in range(v.rank) if axis != dim]
    length = compute(call, "Sqrt", reduced(call, "sum", compute(call, "Square", v), others, True))
    return compute(call, "Mul", v, compute(call, "RealDiv", g, length))
