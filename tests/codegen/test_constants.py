"""The code for a known constant gives that constant, in each framework."""

import math

import numpy as np
import pytest
import torch

from keras_ref.compat import positions as keras_positions
from ports.codegen import tree
from ports.codegen.constants import recognised
from ports.codegen.printer import printed
from ports.framework import Framework
from torch_impl.compat import positions as torch_positions

HELPERS = {Framework.TORCH: torch_positions, Framework.KERAS: keras_positions}


def angles(length, width, base=10000.0):
    return torch.outer(torch.arange(length), 1 / base ** (torch.arange(0, width, 2) / width))


def tutorial(length, width):
    """As in PyTorch's tutorial."""
    steps = torch.exp(torch.arange(0, width, 2) * (-math.log(10000.0) / width))
    table, positions = torch.zeros(length, width), torch.arange(length)[:, None]
    table[:, 0::2] = torch.sin(positions * steps)
    table[:, 1::2] = torch.cos(positions * steps)[:, : width // 2]
    return table


def whisper(length, width):
    steps = np.exp(-np.log(10000) / (width // 2 - 1) * np.arange(width // 2))
    times = np.arange(length)[:, None] * steps
    return np.concatenate([np.sin(times), np.cos(times)], 1).astype("float32")


EXACT = {
    "range": lambda n, m: torch.arange(n)[None],
    "column": lambda n, m: np.arange(2, 2 + 3 * n, 3, dtype="float32")[:, None],
    "falling": lambda n, m: np.arange(-3, -3 - n, -1, dtype="int32"),
    "tiled": lambda n, m: torch.arange(n).repeat(m, 1) - 2,
    "fill": lambda n, m: torch.full((n, 1, m), 0.1),
    "integers": lambda n, m: np.full((n, m), 3, "int32"),
    "true": lambda n, m: np.ones((n, m), bool),
    "eye": lambda n, m: torch.eye(n)[None],
    "causal": lambda n, m: torch.ones(n, n).tril().view(1, 1, n, n),
    "below": lambda n, m: torch.ones(n, m, dtype=torch.bool).tril(-2),
    "above": lambda n, m: torch.ones(n, m, dtype=torch.int64).triu(-1),
    "infinite": lambda n, m: torch.nn.Transformer.generate_square_subsequent_mask(n),
    "lowest": lambda n, m: torch.full((n, m), torch.finfo().min).triu(3),
}
ROUNDED = {
    "tutorial": lambda n, m: tutorial(n, m)[:, None],
    "odd": lambda n, m: tutorial(n, m + 1)[None],
    "whisper": lambda n, m: whisper(n, m + 2),  # at 6 it is the usual table with a base of 1e6
    "halves": lambda n, m: torch.cat([angles(n, m, 1234).sin(), angles(n, m, 1234).cos()], 1),
    "frequencies": lambda n, m: angles(n, m, 5e5)[1][None, :, None],
    "angles": angles,
    "cos": lambda n, m: angles(n, m, 1e6).repeat(1, 2).cos()[None, None],
    "sin": lambda n, m: angles(n, m).repeat_interleave(2, 1).sin(),
}


@pytest.mark.parametrize("framework", HELPERS)
@pytest.mark.parametrize("name", [*EXACT, *ROUNDED])
def test_the_code_gives_the_constant(name, framework):
    outlines = []
    for length, width in ((7, 6), (600, 128)):
        array = np.asarray((EXACT | ROUNDED)[name](length, width))
        pattern = recognised(array, framework)
        result = np.asarray(eval(printed(pattern.expression), vars(HELPERS[framework])))
        assert (result.shape, result.dtype) == (array.shape, array.dtype)
        assert pattern.is_exact == (name in EXACT)
        # An angle of `length` radians is rounded by that many times as much as one of 1.
        limit = 0 if pattern.is_exact else length * 3e-7
        np.testing.assert_allclose(result, array, rtol=0, atol=limit)
        nodes = list(pattern.expression.walk())
        assert tree.Literal(width if name == "frequencies" else length) in nodes
        outlines.append([type(node) for node in nodes])
    assert outlines[0] == outlines[1]


@pytest.mark.parametrize("name", [*EXACT, *ROUNDED])
def test_one_other_number_is_no_pattern(name):
    array = np.asarray((EXACT | ROUNDED)[name](9, 8))
    place = np.unravel_index(array.size // 2 + 1, array.shape)
    if array.dtype.kind == "f":
        array[place] = max(array[place], -9) + 1e-4
    else:
        array[place] = not array[place]
    assert recognised(array, Framework.TORCH) is None


@pytest.mark.parametrize(
    "array", [np.random.default_rng(0).random((5, 6), "float32"), np.full(4, np.nan), [3, 7]]
)
def test_other_arrays_are_no_pattern(array):
    assert recognised(np.asarray(array), Framework.KERAS) is None
