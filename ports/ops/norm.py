"""Batch, layer, RMS and group normalisation."""

from dataclasses import dataclass
from typing import Any

from ports.graph import mapping
from ports.graph.core import Op, Value, Weight
from ports.graph.layout import Site, channels_first
from ports.graph.program import Member, Tensor, Unless, compact
from ports.ops.registry import Call, RefusedError, reads

IN_THE_WEIGHTS = ("center", "scale")


@dataclass(frozen=True)
class Norm(Op):
    axes: tuple[int, ...]
    epsilon: float
    gamma: Weight | None
    beta: Weight | None

    @property
    def affine(self) -> Unless:
        return Unless(bool(self.gamma or self.beta), True)

    def sizes(self, x: Value) -> tuple[int, ...]:
        return tuple(x.shape[axis] or 0 for axis in self.axes)

    def tensors(self, x: Value) -> dict[str, Tensor | None]:
        """Keras may lack the scale or the shift alone; PyTorch's then stays at 1 or 0."""
        if not (self.gamma or self.beta):
            return {}
        sizes = self.sizes(x)

        def tensor(weight: Weight | None, fill: float) -> Tensor:
            if weight is None:
                return Tensor.filled(sizes, fill)
            return Tensor.of(weight, mapping.Mapping((mapping.Reshape(weight.array.shape, sizes),)))

        return {"weight": tensor(self.gamma, 1.0), "bias": tensor(self.beta, 0.0)}


@dataclass(frozen=True)
class BatchNorm(Norm):
    momentum: float  # the share of the old statistic that is kept
    mean: Weight
    variance: Weight
    trains: bool

    def to_torch(self, site: Site) -> None:
        order = channels_first(site.x.rank, self.axes[0])
        statistics = {
            "running_mean": Tensor.of(self.mean, statistic=True),
            "running_var": Tensor.of(self.variance, statistic=True),
        }
        module = Member.module(
            f"{'nn.' if self.trains else 'Frozen'}BatchNorm{max(site.x.rank - 2, 1)}d",
            {"channels": self.sizes(site.x)[0]},
            self.tensors(site.x) | statistics,
            eps=Unless(self.epsilon, 1e-5),
            momentum=Unless(round(1 - self.momentum, 12) if self.trains else 0.1, 0.1),
            affine=self.affine,
        )
        site.give(site.apply(module, site.get(site.x, order), role="norm"), order)


@dataclass(frozen=True)
class LayerNorm(Norm):
    centred: bool  # false in RMS normalisation

    def to_torch(self, site: Site) -> None:
        order = (*(axis for axis in site.order(site.x) if axis not in self.axes), *self.axes)
        sizes, tensors = self.sizes(site.x), self.tensors(site.x)
        module = Member.module(
            "nn.LayerNorm" if self.centred else "nn.RMSNorm",
            {"features": sizes if len(sizes) > 1 else compact(sizes)},
            tensors if self.centred else {"weight": tensors.get("weight")},
            eps=Unless(self.epsilon, 1e-5) if self.centred else self.epsilon,
            elementwise_affine=self.affine,
        )
        site.give(site.apply(module, site.get(site.x, order), role="norm"), order)


@dataclass(frozen=True)
class GroupNorm(Norm):
    groups: int

    def to_torch(self, site: Site) -> None:
        order = channels_first(site.x.rank, self.axes[0])
        module = Member.module(
            "nn.GroupNorm",
            {"groups": self.groups, "channels": self.sizes(site.x)[0]},
            self.tensors(site.x),
            eps=Unless(self.epsilon, 1e-5),
            affine=self.affine,
        )
        site.give(site.apply(module, site.get(site.x, order), role="norm"), order)


def _common(
    call: Call, axis: Any, epsilon: float
) -> tuple[tuple[int, ...], float, Weight | None, Weight | None]:
    axes = sorted(item % call.x.rank for item in ([axis] if isinstance(axis, int) else axis))
    if any(call.x.shape[axis] is None for axis in axes):
        raise RefusedError("it normalises an open axis")
    return tuple(axes), epsilon, call.weight("gamma", "scale"), call.weight("beta")


@reads("BatchNormalization", ignored=(*IN_THE_WEIGHTS, "renorm_clipping", "renorm_momentum"))
def batch_norm(
    call: Call,
    *,
    axis: Any,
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
            call.note(
                "running_variance",
                "In training, PyTorch's running variance takes n/(n-1) times the batch variance "
                "that Keras's takes, for n values per channel in a batch.",
                "None is needed unless n is small.",
            )
        if call.arguments.get("mask") is not None:
            message = "In training, Keras leaves masked steps out of the batch statistics."
            call.note("masked_statistics", message, "Normalise only the unmasked steps.")
        if synchronized:
            message = "Keras shares the batch statistics between devices."
            call.note("synchronized", message, "Use nn.SyncBatchNorm.convert_sync_batchnorm.")
    return call.add(BatchNorm(*common, momentum, mean, variance, call.trains), call.x)


@reads(
    "LayerNormalization",
    "RMSNormalization",
    ignored=(*IN_THE_WEIGHTS, "rms_scaling"),
    when=lambda call: not call.options.get("rms_scaling"),
)
def layer_norm(call: Call, *, axis: Any, epsilon: float) -> Value:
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
