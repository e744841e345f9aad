"""What `tf.signal` has and PyTorch lacks."""

import torch
import torch.nn.functional as F


def overlap_add(frames: torch.Tensor, step: int, dilation: int = 1) -> torch.Tensor:
    """Add up (..., count, size) frames into one signal, each `step` after the one before."""
    *outer, count, size = frames.shape
    length = (count - 1) * step + (size - 1) * dilation + 1
    columns = frames.reshape(-1, count, size).transpose(1, 2)
    signal = F.fold(columns, (1, length), (1, size), dilation=(1, dilation), stride=(1, step))
    return signal.reshape(*outer, length)
