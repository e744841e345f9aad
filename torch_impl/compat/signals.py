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


def fourier_basis_(kernel: torch.Tensor, side: str, window: str, periodic: bool, norm: int) -> None:
    """Keras's STFT initialiser. The window is divided by this norm of it, unless that is 0."""
    length, _, bins = kernel.shape
    shares = torch.ones(length)
    if window:
        shares = getattr(torch, f"{window}_window")(length, periodic)
        shares = shares / shares.norm(norm) if norm else shares
    angles = torch.outer(torch.arange(length), torch.arange(bins)) * (-torch.pi / (bins - 1))
    waves = angles.cos() if side == "real" else angles.sin()
    with torch.no_grad():
        kernel.copy_((waves * shares[:, None])[:, None])
