"""Batch, layer, RMS and group normalisation."""

import math
from dataclasses import dataclass
from typing import Any

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import MEMBER, Member, Role, Tensor
from ports.codegen.tree import Omittable, compact, omit_if_default
from ports.graph.core import LayerSetting, Op, Value, Weight, as_typed
from ports.graph.orders import Order, channels_first, channels_last
from ports.ops.parameters import Ints
from ports.ops.registry import Call, RefusedError, reads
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


def note_variance(call: Call, axis: int) -> None:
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
            note_variance(call, common[0][0])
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
