"""PyTorch's indexing, scatters and top-k, ported to Keras. Many share a model, to save time."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from torch import nn

from keras_ref.compat import grids
from parity.pairs import assert_close
from ports import tolerances
from tests.conversion.to_keras.porting import Net, assert_agrees, check
from tests.conversion.to_torch.porting import noise


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def reading(x, ids):
    """`x` is (batch, 5, 4), and `ids` (batch, 3) are below 4."""
    rows, first = torch.arange(x.shape[0]), ids[:, 0]
    return [
        x[rows, first - 2],
        x[rows[:, None], :, ids],  # apart, so their axes come first
        x[:, ids, ids - 4],
        x[rows[:, None], ids + 1, ids],
        x[1:, None, [0, 4], -1],
        x[..., ids[0, 0]],
        x[:, torch.tensor([True, False, True, True, False])],
        x.take(ids * 5 - 7),
        x.take_along_dim(ids[..., None], 1),
        x.gather(2, ids[:, None]),
    ]


def writing(x, ids):
    rows, index = torch.arange(x.shape[0]), ids[..., None].expand(-1, -1, 4)
    spread = x.argsort(1)[:, :3]  # without repeats, where the last would be any
    return [
        assigned(x, (rows, ids[:, 0] - 2), x[:, 0].sin()),
        assigned(x, (rows, slice(1, 4), ids[:, 1]), x[0, 0, :3]),
        assigned(x, (slice(None), slice(0, None, 2), slice(1, None, 2)), x[:, :3, :2] * 2),
        assigned(x, (slice(1, None), None, 2), 7),
        assigned(x, (slice(None), x[0, :, 0] > 0), x[0, 1]),
        x.index_put((rows[:, None], ids), x[:, :3].cos(), accumulate=True),
        x.scatter(1, spread, x[:, :3].exp()),
        x.scatter(2, ids[:, None], 0.5),
        x.scatter_add(1, index, x[:, :3].exp()),
        x.scatter_reduce(1, index, x[:, :3].exp(), "amax", include_self=False),
        x.scatter_reduce(1, index, x[:, :3].sin(), "amin"),
        x.scatter_reduce(1, index, x[:, :3].sin(), "mean"),
        x.scatter_reduce(1, index, x[:, :3].sin(), "prod", include_self=False),
        x.index_add(2, ids[0], x[..., 1:], alpha=2),
        x.index_copy(1, spread[0, :, 0], x[:, :3].sin()),
        x.index_fill(-1, ids[0], x.mean()),
        x.masked_scatter(x[:, :1] > 0, x.cos()),
    ]


def ordering(x, ids):
    edges = torch.tensor([-1.0, 0.0, 0.0, 2.0, 3.0])
    return [
        *x.topk(2),
        *x.topk(3, dim=1, largest=False),
        *x.kthvalue(2, 1),
        x.argsort(1, descending=True),
        ids.topk(2).values,
        torch.bucketize(ids, edges),
        torch.bucketize(ids, edges, right=True),
        torch.searchsorted(ids.sort().values, ids, side="right"),
    ]


def selecting(x, ids):
    """On the ones that a model is traced on, some masks choose every row, and some none."""
    every, none, length = x[:, 0, 0] > -9, x[..., 0] < x[..., 1], ids.max() + 1
    return [
        x[every].reshape(-1, 2, 10),
        x[x < x.mean()].max(),
        x[ids[:, 0] > 1].flatten(1).sum(0) + 1,
        assigned(x, none, x[none].softmax(-1)),
        x[none].view(-1, 2).sum(0) + x[none].shape[0],
        x.masked_select(x[:, :1] > 0),
        (x > 0).nonzero(),
        *torch.where(x[..., 0] > x[..., 0].mean()),
        x[:, :length].mean(1),
        x[:, length:],
        torch.arange(length) < ids[:, :1],
        torch.bincount(ids.flatten(), x[:, 0, :3].flatten().detach(), minlength=6),
    ]


def bagging(x, ids):
    table, offsets = x[0], torch.tensor([0, 2, 2])
    found = [F.embedding_bag(ids, table, mode="sum", per_sample_weights=x[:, 0, :3])]
    for mode in ("mean", "max"):
        found.append(F.embedding_bag(ids, table, mode=mode, padding_idx=1))
        found.append(F.embedding_bag(ids.flatten(), table, offsets, mode=mode, padding_idx=-2))
    return found


def sampling(x, ids):
    grid = F.affine_grid(1.5 * x[:, :2, :3].sin(), [x.shape[0], 2, 3, 6], align_corners=True)
    return [F.grid_sample(torch.stack([x, x.cos()], 1), grid, "bilinear", "reflection", True)]


@pytest.mark.parametrize("function", [reading, writing, ordering, selecting, bagging, sampling])
def test_indexing_agrees_with_pytorch(function):
    def forward(net, x, ids):
        return function(net.linear(x), ids % 4)

    model, random = Net(forward, linear=nn.Linear(3, 4)), np.random.default_rng(0)
    ported = check(model, (5, 3), (3,), arrays=[noise(6, 5, 3), random.integers(0, 99, (6, 3))])
    assert_agrees(model, ported, noise(2, 5, 3, seed=1), random.integers(0, 99, (2, 3)))


@pytest.mark.parametrize(
    ("size", "mode"), [((4, 5), "bicubic"), ((1, 3), "bilinear"), ((2, 3, 4), "nearest")]
)
def test_grid_sample_and_its_gradients_agree_for_every_padding(size, mode):
    x, grid = noise(2, 2, *size), 1.5 * noise(2, *[4] * len(size), len(size), seed=1)
    grid.flat[:4] = -1, 1, 1, -1  # at the very edge
    for options in itertools.product([mode], ("zeros", "border", "reflection"), (False, True)):
        theirs = [torch.tensor(array, requires_grad=True) for array in (x, grid)]
        expected = F.grid_sample(*theirs, *options)
        expected.sin().sum().backward()
        ours = [tf.Variable(np.moveaxis(x, 1, -1)), tf.Variable(grid)]
        with tf.GradientTape() as tape:
            actual = grids.grid_sample(*ours, *options)
            loss = tf.reduce_sum(tf.sin(actual))
        of_x, of_grid = tape.gradient(loss, ours, unconnected_gradients="zero")
        assert_close(np.moveaxis(actual, -1, 1), expected.detach(), tolerances.OUTPUTS)
        assert_close(np.moveaxis(of_x, -1, 1), theirs[0].grad, tolerances.OUTPUTS)
        assert_close(of_grid, theirs[1].grad, tolerances.OUTPUTS)


def test_an_expert_that_no_token_goes_to_is_skipped():
    def route(net, tokens):
        weights, chosen = net.router(tokens).softmax(-1).topk(1)
        rows, ranks = torch.where(chosen == 0)
        if len(rows) == 0:
            return -tokens
        return tokens.index_add(0, rows, net.expert(tokens[rows]) * weights[rows, ranks, None])

    model = Net(route, router=nn.Linear(4, 2), expert=nn.Linear(4, 4))
    ported = check(model, (4,))
    towards_it = (model.router.weight[0] - model.router.weight[1]).detach().numpy()
    for sign in (1, -1):
        assert_agrees(model, ported, sign * 20 * towards_it + noise(3, 4))
    assert any("equal values topk" in line for line in ported.report.not_compared)
