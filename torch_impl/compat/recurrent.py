"""Keras's masks for PyTorch's recurrent layers, and a loop for what those cannot do: other
activations, and dropout on the state. Weights have PyTorch's layout and gate order."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


def skip_masked(
    rnn: nn.RNNBase,
    x: torch.Tensor,
    mask: torch.Tensor,
    *initial: torch.Tensor,
    zero_masked: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run a stock layer on the steps where `mask` is true, as Keras does.

    Gives the outputs and the last state. A masked step repeats the output before it,
    or with `zero_masked` gives zeros.
    """
    start = tuple(state[None] for state in initial)
    hx = start[0] if len(start) == 1 else start  # an LSTM takes a pair
    outputs, _ = rnn(real_steps_first(x, mask), hx if initial else None)
    return restore_steps(outputs, mask, initial, zero_masked)


def skip_masked_with_cell(
    lstm: nn.LSTM,
    x: torch.Tensor,
    mask: torch.Tensor,
    *initial: torch.Tensor,
    zero_masked: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Also gives the last cell state, which PyTorch shows only at the end of the padding.

    One more input feature marks the padding. It shuts the input gate and opens the forget gate
    fully, so that the cell holds still.
    """
    is_padding = torch.arange(x.shape[1], device=x.device) >= mask.sum(1, keepdim=True)
    steps = torch.cat([real_steps_first(x, mask), is_padding[..., None].to(x.dtype)], dim=2)
    hold = x.new_tensor([-1e4, 1e4, 0, 0]).repeat_interleave(lstm.hidden_size)
    weight_ih, *others = lstm.all_weights[0]
    weights = [torch.cat([weight_ih, hold[:, None]], dim=1), *others]
    zeros = x.new_zeros(x.shape[0], lstm.hidden_size)
    start = [state[None] for state in initial or (zeros, zeros)]
    # One layer, no dropout, one way, batch first.
    outputs, _, c = torch.lstm(steps, start, weights, lstm.bias, 1, 0.0, lstm.training, False, True)
    return *restore_steps(outputs, mask, initial, zero_masked), c[0]


def real_steps_first(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Each row's unmasked steps in their order, and then zeros."""
    numbers = torch.arange(1, x.shape[1] + 1, device=x.device) * mask
    places = (mask.long().cumsum(1) - 1).clamp(min=0)
    return take_steps(x, torch.zeros_like(numbers).scatter_add(1, places, numbers))


def restore_steps(
    outputs: torch.Tensor, mask: torch.Tensor, initial: tuple[torch.Tensor, ...], zero_masked: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Undo `real_steps_first`. Gives the outputs and each row's last state."""
    seen = mask.long().cumsum(1)
    numbers = torch.cat([seen * mask if zero_masked else seen, seen[:, -1:]], dim=1)
    outputs, last = take_steps(outputs, numbers).split([mask.shape[1], 1], dim=1)
    if initial:
        return outputs, torch.where(seen[:, -1:] > 0, last[:, 0], initial[0])
    return outputs, last[:, 0]


def take_steps(x: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
    """The steps are numbered from 1, and 0 gives zeros. Faster than `gather`."""
    table = F.pad(x, (0, 0, 1, 0))
    rows = numbers + torch.arange(x.shape[0], device=x.device)[:, None] * table.shape[1]
    return table.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)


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
