"""Pooling. The global pools are traced through to `reduce`."""

import math
from dataclasses import dataclass
from typing import Any

from ports.graph.core import Value
from ports.graph.layout import Site
from ports.graph.program import Unless, compact, invoke
from ports.ops.registry import Call, RefusedError, is_last, ranks, reads
from ports.ops.windows import ChannelOp, Window, per_axis


@dataclass(frozen=True)
class Pool(Window):
    reduction: str  # max or avg

    def to_torch(self, site: Site) -> None:
        order, pads = self.order(site.x.rank), self.pads(site.x)
        size, strides = compact(self.size), compact(self.strides)
        if self.reduction == "avg" and (pads is None or any(a != b for a, b in pads)):
            site.give(invoke("avg_pool_same", site.get(site.x, order), size, strides), order)
            return
        x, padding = self.padded(site, -math.inf)
        code = invoke(
            f"F.{self.reduction}_pool{len(self.size)}d",
            x,
            size,
            stride=Unless(strides, size),
            padding=Unless(compact(padding), 0),
            count_include_pad=Unless(self.reduction == "max" or not any(padding), True),
        )
        site.give(code, order)


@dataclass(frozen=True)
class AdaptivePool(ChannelOp):
    reduction: str
    size: tuple[int, ...]

    def to_torch(self, site: Site) -> None:
        order = self.order(site.x.rank)
        function = f"F.adaptive_{self.reduction}_pool{len(self.size)}d"
        site.give(invoke(function, site.get(site.x, order), compact(self.size)), order)


def _reduction(call: Call) -> str:
    return "max" if "Max" in call.kind else "avg"


@reads(*ranks("MaxPooling{}D", "AveragePooling{}D"))
def pool(call: Call, *, pool_size: Any, strides: Any, padding: str, data_format: str) -> Value:
    rank = call.x.rank - 2
    window = per_axis(pool_size, rank), per_axis(strides or pool_size, rank), (1,) * rank, padding
    return call.add(Pool(is_last(data_format), *window, _reduction(call)), call.x)


@reads(*ranks("AdaptiveMaxPooling{}D", "AdaptiveAveragePooling{}D"))
def adaptive_pool(call: Call, *, output_size: Any, data_format: str) -> Value:
    size = per_axis(output_size, call.x.rank - 2)
    return call.add(AdaptivePool(is_last(data_format), _reduction(call), size), call.x)


@reads("tf.MaxPool", "tf.AvgPool", "tf.MaxPool3D", "tf.AvgPool3D", ignored=("explicit_paddings",))
def functional_pool(
    call: Call, *, ksize: list[int], strides: list[int], padding: str, data_format: str
) -> Value:
    channels = -1 if is_last(data_format) else 1
    if padding == "EXPLICIT" or {ksize[0], ksize[channels], strides[0], strides[channels]} != {1}:
        raise RefusedError("it pools across the batch or the channels, or with explicit padding")
    spatial = slice(1, -1) if is_last(data_format) else slice(2, None)
    size, steps = ksize[spatial], strides[spatial]
    return pool(
        call, pool_size=size, strides=steps, padding=padding.lower(), data_format=data_format
    )
