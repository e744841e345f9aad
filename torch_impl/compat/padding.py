"""Keras's 'same' padding, where it is uneven or depends on the input's size."""

from typing import Any

import torch
import torch.nn.functional as F


def pad_same(
    x: torch.Tensor,
    size: int | tuple[int, ...],
    stride: int | tuple[int, ...],
    value: float = 0.0,
) -> torch.Tensor:
    """Pad for a window as Keras's 'same' does: an odd cell goes at the end."""
    pads: list[Any] = []
    for axis in range(x.ndim - 2):
        window = size if isinstance(size, int) else size[axis]
        step = stride if isinstance(stride, int) else stride[axis]
        total = torch.sym_max(window - 1 - (x.shape[axis + 2] - 1) % step, 0)
        pads = [total // 2, total - total // 2, *pads]
    return F.pad(x, pads, value=value)


def avg_pool_same(
    x: torch.Tensor, size: int | tuple[int, ...], stride: int | tuple[int, ...]
) -> torch.Tensor:
    """Keras's 'same' average pool, which leaves the padding out of each mean."""
    pool = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[x.ndim - 3]
    real = pad_same(torch.ones_like(x[:1, :1]), size, stride)
    return pool(pad_same(x, size, stride), size, stride) / pool(real, size, stride)
