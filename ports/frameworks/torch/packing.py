"""Packed sequences, as the tracer sees them: a padded batch with a mask, which is how Keras has it.

A real one has its steps in an order that depends on the lengths, so no trace of it would hold for
other lengths. Each function here stands in for PyTorch's, with calls that can be read.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils import rnn

from ports.errors import PortsError
from ports.frameworks.interception import intercepted

RECURRENT_FORWARDS = (nn.RNN.forward, nn.GRU.forward, nn.LSTM.forward)


@dataclass(frozen=True)
class Padded:
    steps: torch.Tensor  # with the batch first
    lengths: torch.Tensor
    mask: torch.Tensor

    def __getattr__(self, name: str) -> Any:
        if name not in rnn.PackedSequence._fields:
            raise AttributeError(name)
        raise PortsError(
            f"The model uses the {name} of a packed sequence. A port cannot follow that.",
            "Do that to the padded sequence, before it is packed or after `pad_packed_sequence`.",
        )


class StandIn(rnn.PackedSequence):
    """It passes for a packed sequence, and each of its fields holds the padded batch."""

    def __new__(cls, padded: Padded) -> "StandIn":
        return tuple.__new__(cls, [padded] * len(cls._fields))

    def __getattribute__(self, name: str) -> Any:
        if name in rnn.PackedSequence._fields:
            return getattr(self[0], name)
        return super().__getattribute__(name)


@dataclass(frozen=True)
class Listed:
    """Stands for `lengths.tolist()` or `lengths.numpy()`, in code that packs by those."""

    lengths: torch.Tensor

    def __getitem__(self, index: object) -> Any:
        raise PortsError(
            "The model takes the lengths of its sequences as Python values, and does more with "
            "them than pack. A port cannot follow that.",
            "Keep them in a tensor.",
        )

    __iter__ = __len__ = __array__ = functools.partialmethod(__getitem__, 0)
    __add__ = __sub__ = __floordiv__ = __getitem__


def padded_of(packed: Any) -> Padded:
    if not isinstance(packed, StandIn):
        raise PortsError("Only what `pack_padded_sequence` packs can be ported.")
    return next(iter(packed))


@contextmanager
def packing_intercepted(listener: Callable[..., Any]) -> Iterator[None]:
    """`listener(stand_in, original, *args, **kwargs)` hears each call on a packed sequence."""

    def on_forward(
        forward: Callable[..., Any], module: nn.RNNBase, input: Any, hx: Any = None
    ) -> Any:
        if not isinstance(input, rnn.PackedSequence):
            return forward(module, input, hx)
        return listener(functools.partial(recur, forward), forward, module, input, hx)

    with ExitStack() as stack:
        stack.enter_context(
            intercepted(rnn.pack_padded_sequence, functools.partial(listener, pack))
        )
        stack.enter_context(intercepted(rnn.pad_packed_sequence, functools.partial(listener, pad)))
        for forward in RECURRENT_FORWARDS:
            stack.enter_context(intercepted(forward, on_forward))
        yield


def pack(
    input: torch.Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> StandIn:
    if isinstance(lengths, Listed):
        lengths = lengths.lengths
    if not isinstance(lengths, torch.Tensor):
        raise PortsError(
            "The model packs a sequence by a list of lengths, which a port cannot follow.",
            "Pass the lengths as a tensor.",
        )
    steps, lengths = input if batch_first else input.transpose(0, 1), lengths.long()
    mask = torch.arange(steps.shape[1]) < lengths[:, None]
    return StandIn(Padded(steps, lengths, mask))


def recur(forward: Callable[..., Any], module: nn.RNNBase, packed: StandIn, hx: Any) -> Any:
    """Over all steps. The tracer then adds the mask to the call that it has recorded."""
    padded = padded_of(packed)
    if module.batch_first:
        steps, states = forward(module, padded.steps, hx)
    else:
        steps, states = forward(module, padded.steps.transpose(0, 1), hx)
        steps = steps.transpose(0, 1)
    return StandIn(Padded(steps, padded.lengths, padded.mask)), states


def pad(
    sequence: StandIn,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: Any = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    padded = padded_of(sequence)
    mask = padded.mask[(..., *[None] * (padded.steps.dim() - 2))]
    steps = torch.where(mask, padded.steps, padding_value)
    if total_length is None:
        longest = padded.lengths.max()
        with torch._C.DisableTorchFunction():  # our made-up lengths are too short to show anything
            longest.numpy().fill(steps.shape[1])
        steps = steps[:, :longest]
    elif total_length > steps.shape[1]:
        widths = [0, 0] * (steps.dim() - 2) + [0, total_length - steps.shape[1]]
        steps = nn.functional.pad(steps, widths, value=padding_value)
    elif total_length < steps.shape[1]:
        steps = steps[:, :total_length]
    return steps if batch_first else steps.transpose(0, 1), padded.lengths
