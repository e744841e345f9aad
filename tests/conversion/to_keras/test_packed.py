"""A packed sequence becomes a padded one with a mask."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import ports
from ports.ops.recurrent import Recurrent
from tests.conversion.test_backward import assert_trains_alike
from tests.conversion.to_keras.porting import Net, assert_agrees, randomize
from tests.conversion.to_torch.porting import convert, noise

SPECS = ["5,3", ":int64"]


def test_a_stack_of_both_directions_is_padded_to_its_longest_sequence():
    def forward(m, x, lengths):
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        packed, (hidden, cell) = m.lstm(packed)
        y, _ = pad_packed_sequence(packed, batch_first=True, padding_value=-2)
        return m.head(y), y.mean(1), hidden[-1] + cell[0]

    lstm = nn.LSTM(3, 2, 2, batch_first=True, dropout=0.2, bidirectional=True)
    model = randomize(Net(forward, lstm=lstm, head=nn.Linear(4, 2)))
    ported = convert(model, input_shape=SPECS)
    assert_agrees(model, ported, noise(4, 5, 3), np.array([2, 4, 1, 3]))
    assert_trains_alike(ported)


def sorted_steps_first():
    def forward(m, x, lengths):
        packed = pack_padded_sequence(x.transpose(0, 1), lengths.tolist())
        packed, hidden = m.gru(packed, m.start.expand(1, len(x), 4).contiguous())
        y, kept = pad_packed_sequence(m.rnn(packed)[0], total_length=x.shape[1])
        return y.sum(0) / kept[:, None], hidden[0]

    start = nn.Parameter(torch.zeros(1, 1, 4))
    return randomize(Net(forward, gru=nn.GRU(3, 4), rnn=nn.RNN(4, 2), start=start))


def test_sorted_sequences_of_an_open_length_start_from_a_state():
    model = sorted_steps_first()
    ported = convert(model, input_shape=["?,3", ":int64"])
    assert_agrees(model, ported, noise(3, 9, 3), np.array([8, 4, 4]))


def test_a_port_that_runs_over_the_padding_is_caught():
    def slip(self, emitter, write=Recurrent.to_keras):
        write(dataclasses.replace(self, mask=None), emitter)

    example = noise(2, 5, 3), np.array([5, 5])
    with mock.patch.object(Recurrent, "to_keras", slip), pytest.raises(ports.MismatchError):
        convert(sorted_steps_first(), example=example)


def test_the_inside_of_a_packed_sequence_is_refused():
    model = Net(lambda m, x, lengths: pack_padded_sequence(x, lengths, True).data)
    with pytest.raises(ports.PortsError, match="uses the data of a packed sequence"):
        convert(model, input_shape=SPECS)


def test_steps_first_beside_their_lengths_convert_at_the_size_of_the_example():
    model = Net(lambda m, x, n: m.gru(pack_padded_sequence(x, n))[1][0], gru=nn.GRU(3, 4))
    ported = convert(randomize(model), example=(noise(6, 3, 3), np.array([6, 4, 2])))
    assert_agrees(model, ported, noise(6, 3, 3, seed=1), np.array([5, 5, 1]))
