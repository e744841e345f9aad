"""Small functions that TensorFlow and Keras 2 define otherwise than PyTorch."""

import torch
import torch.nn.functional as F


def hard_sigmoid(x: torch.Tensor) -> torch.Tensor:
    """Keras 2's, with a slope of 1/5 where PyTorch's and Keras 3's have 1/6."""
    return torch.clamp(0.2 * x + 0.5, 0, 1)


def divide_no_nan(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.where(y == 0, 0, x / torch.where(y == 0, 1, y))


def safe_sqrt(x: torch.Tensor) -> torch.Tensor:
    """With a gradient of zero, and not NaN, where the slope is infinite."""
    return torch.where(x > 0, torch.where(x > 0, x, 1).sqrt(), x.detach().sqrt())


def safe_rsqrt(x: torch.Tensor) -> torch.Tensor:
    """With a gradient of zero, and not NaN, where the slope is infinite."""
    return torch.where(x > 0, torch.where(x > 0, x, 1).rsqrt(), x.detach().rsqrt())


def safe_reciprocal(x: torch.Tensor) -> torch.Tensor:
    """With a gradient of zero, and not NaN, where the slope is infinite."""
    return torch.where(x != 0, torch.where(x != 0, x, 1).reciprocal(), x.detach().reciprocal())


def depth_to_space(x: torch.Tensor, size: int) -> torch.Tensor:
    """TensorFlow's, whose channels go by place in the block first; `pixel_shuffle`'s do not."""
    return F.pixel_shuffle(x.unflatten(1, (size * size, -1)).transpose(1, 2).flatten(1, 2), size)


def space_to_depth(x: torch.Tensor, size: int) -> torch.Tensor:
    """TensorFlow's, whose channels go by place in the block first. Part blocks are dropped."""
    x = x[:, :, : x.shape[2] // size * size, : x.shape[3] // size * size]
    return F.pixel_unshuffle(x, size).unflatten(1, (-1, size * size)).transpose(1, 2).flatten(1, 2)
