"""Keras's recurrent layers, for what PyTorch's cannot do: masks, other activations, and dropout
on the state. Weights have PyTorch's layout and gate order."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


class KerasRecurrent(nn.Module):
    """Gives every step's output, then the final states. Masked steps change nothing."""

    gates, states, biases = 1, 1, 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        activation: Callable[[torch.Tensor], torch.Tensor] = torch.tanh,
        gate_activation: Callable[[torch.Tensor], torch.Tensor] = torch.sigmoid,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        zero_masked: bool = False,
    ) -> None:
        super().__init__()
        rows, biases = self.gates * hidden_size, self.biases * bias
        self.weight_ih = nn.Parameter(torch.zeros(rows, input_size))
        self.weight_hh = nn.Parameter(torch.zeros(rows, hidden_size))
        self.bias_ih = nn.Parameter(torch.zeros(rows)) if biases > 0 else None
        self.bias_hh = nn.Parameter(torch.zeros(rows)) if biases > 1 else None
        self.activation, self.gate_activation = activation, gate_activation
        self.dropout, self.recurrent_dropout = dropout, recurrent_dropout
        self.zero_masked = zero_masked

    def gate_inputs(self, like: torch.Tensor, rate: float, weight: Any, bias: Any) -> Any:
        """A linear map for each gate, with a dropout mask that lasts the sequence."""
        biases = [None] * self.gates if bias is None else bias.chunk(self.gates)

        def linear(weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
            if not (rate and self.training):
                return lambda x: F.linear(x, weight, bias)
            kept = F.dropout(torch.ones_like(like), rate)
            return lambda x: F.linear(x * kept, weight, bias)

        return list(map(linear, weight.chunk(self.gates), biases))

    def step(self, x: Any, recurrent: Any, *state: torch.Tensor) -> list[torch.Tensor]:
        """The next state, from each gate's projected input and its map of the state."""
        return [self.activation(x[0] + recurrent[0](state[0]))]

    def forward(
        self, x: torch.Tensor, *initial: torch.Tensor, mask: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, ...]:
        output = zeros = x.new_zeros(x.shape[0], self.weight_hh.shape[1])
        state, outputs = list(initial) or [zeros] * self.states, []
        inputs = self.gate_inputs(x[:, :1], self.dropout, self.weight_ih, self.bias_ih)
        rate = self.recurrent_dropout
        recurrent = self.gate_inputs(zeros, rate, self.weight_hh, self.bias_hh)
        steps = zip(*(linear(x).unbind(1) for linear in inputs), strict=True)
        for time, projected in enumerate(steps):
            new = self.step(projected, recurrent, *state)
            if mask is None:
                output, state = new[0], new
            else:
                real = mask[:, time, None]
                output = torch.where(real, new[0], zeros if self.zero_masked else output)
                state = [torch.where(real, new[i], state[i]) for i in range(self.states)]
            outputs.append(output)
        return torch.stack(outputs, dim=1), *state


class KerasSimpleRNN(KerasRecurrent):
    pass


class KerasLSTM(KerasRecurrent):
    gates, states = 4, 2

    def step(self, x: Any, recurrent: Any, *state: torch.Tensor) -> list[torch.Tensor]:
        h, c = state
        i, f, g, o = (x[gate] + recurrent[gate](h) for gate in range(4))
        c = self.gate_activation(f) * c + self.gate_activation(i) * self.activation(g)
        return [self.gate_activation(o) * self.activation(c), c]


class KerasGRU(KerasRecurrent):
    gates, biases = 3, 2

    def step(self, x: Any, recurrent: Any, *state: torch.Tensor) -> list[torch.Tensor]:
        (h,) = state
        r, z = (self.gate_activation(x[gate] + recurrent[gate](h)) for gate in (0, 1))
        past = r * recurrent[2](h) if self.biases == 2 else recurrent[2](r * h)
        return [z * h + (1 - z) * self.activation(x[2] + past)]


class KerasGRUResetBefore(KerasGRU):
    """`reset_after=False`: one bias, and the reset gate acts before the matrix product."""

    biases = 1
