"""Keras's convolutional LSTM, which PyTorch lacks. Weights have PyTorch's layout."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn


class ConvLSTM(nn.Module):
    """Takes (batch, channels, steps, ...). Gives every step's output, then the final states.

    `padding` is that of the input, as `F.pad` takes it. Masked steps change nothing.
    """

    def __init__(
        self,
        in_channels: int,
        filters: int,
        kernel_size: tuple[int, ...],
        stride: int | tuple[int, ...] = 1,
        padding: tuple[int, ...] = (),
        dilation: int | tuple[int, ...] = 1,
        bias: bool = True,
        activation: Callable[[torch.Tensor], torch.Tensor] = torch.tanh,
        gate_activation: Callable[[torch.Tensor], torch.Tensor] = torch.sigmoid,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        zero_masked: bool = False,
    ) -> None:
        super().__init__()
        self.weight_ih = nn.Parameter(torch.zeros(4 * filters, in_channels, *kernel_size))
        self.weight_hh = nn.Parameter(torch.zeros(4 * filters, filters, *kernel_size))
        self.bias = nn.Parameter(torch.zeros(4 * filters)) if bias else None
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.state_padding = [pad for k in reversed(kernel_size) for pad in ((k - 1) // 2, k // 2)]
        self.activation, self.gate_activation = activation, gate_activation
        self.dropout, self.recurrent_dropout = dropout, recurrent_dropout
        self.zero_masked = zero_masked

    def gate_masks(self, like: torch.Tensor, rate: float) -> torch.Tensor | None:
        """A dropout mask for each gate, which lasts the sequence."""
        if not (rate and self.training):
            return None
        return F.dropout(like.new_ones(like.shape[0], 4, *like.shape[1:]), rate)

    def forward(
        self, x: torch.Tensor, *initial: torch.Tensor, mask: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        convolve = (F.conv1d, F.conv2d, F.conv3d)[x.dim() - 4]
        x = x.transpose(1, 2)
        frames, groups = x, 1
        if (kept := self.gate_masks(x[:, 0], self.dropout)) is not None:
            frames, groups = (x[:, :, None] * kept[:, None]).flatten(2, 3), 4
        frames = F.pad(frames.flatten(0, 1), self.padding)
        inputs = convolve(frames, self.weight_ih, self.bias, self.stride, 0, self.dilation, groups)
        inputs = inputs.unflatten(0, x.shape[:2])

        output = zeros = torch.zeros_like(inputs[:, 0, : self.weight_hh.shape[1]])
        h, c = initial or (zeros, zeros)
        kept, outputs = self.gate_masks(h, self.recurrent_dropout), []
        for time, projected in enumerate(inputs.unbind(1)):
            past, groups = (h, 1) if kept is None else ((h[:, None] * kept).flatten(1, 2), 4)
            recurrent = convolve(F.pad(past, self.state_padding), self.weight_hh, groups=groups)
            i, f, g, o = (projected + recurrent).chunk(4, dim=1)
            new_c = self.gate_activation(f) * c + self.gate_activation(i) * self.activation(g)
            new_h = self.gate_activation(o) * self.activation(new_c)
            if mask is None:
                output, h, c = new_h, new_h, new_c
            else:
                real = mask[:, time].reshape(-1, *[1] * (h.dim() - 1))
                output = torch.where(real, new_h, zeros if self.zero_masked else output)
                h, c = torch.where(real, new_h, h), torch.where(real, new_c, c)
            outputs.append(output)
        return torch.stack(outputs, dim=2), h, c
