"""Dropout and noise: layers that act only in training."""

from dataclasses import dataclass
from typing import Any

from ports.graph.core import Op, Value
from ports.graph.layout import Site, channels_first
from ports.graph.program import Member
from ports.ops.registry import Call, RefusedError, is_last, ranks, reads


@dataclass(frozen=True)
class Noise(Op):
    module: str
    amount: float
    shared_axes: tuple[int, ...] = ()  # along which one draw serves

    def to_torch(self, site: Site) -> None:
        order, rank = site.order(site.x), site.x.rank
        own = [axis for axis in range(rank) if axis not in self.shared_axes]
        if not self.shared_axes:
            module = Member.module(self.module, {"rate": self.amount})
        elif rank <= 5 and own == list(order[:2]):
            module = Member.module(f"nn.Dropout{rank - 2}d", {"rate": self.amount})
        else:
            shared = tuple(sorted(order.index(axis) for axis in self.shared_axes))
            module = Member.module("SharedDropout", {"rate": self.amount}, shared_dims=shared)
        site.give(site.apply(module, site.get(site.x, order), role="noise"), order)


def _noise(call: Call, module: str, amount: float, shared: tuple[int, ...] = ()) -> Value:
    if not (call.trains and amount):
        return call.x
    return call.add(Noise(module, round(float(amount), 12), shared), call.x)


@reads("Dropout", "AlphaDropout")
def dropout(call: Call, *, rate: float, noise_shape: Any = None) -> Value:
    shape = [1] * (call.x.rank - len(noise_shape)) + list(noise_shape) if noise_shape else []
    shared = tuple(axis for axis, size in enumerate(shape) if size == 1 != call.x.shape[axis])
    if shared and call.kind == "AlphaDropout":
        raise RefusedError("PyTorch's alpha dropout takes no noise_shape")
    return _noise(call, f"nn.{call.kind}", rate, shared)


@reads(*ranks("SpatialDropout{}D"), ignored=("noise_shape",))
def spatial_dropout(call: Call, *, rate: float, data_format: str = "channels_last") -> Value:
    spatial = channels_first(call.x.rank, -1 if is_last(data_format) else 1)[2:]
    return _noise(call, "nn.Dropout", rate, spatial)


@reads("GaussianNoise", "GaussianDropout")
def gaussian(call: Call, *, stddev: float = 0.0, rate: float = 0.0) -> Value:
    return _noise(call, call.kind, stddev or rate)
