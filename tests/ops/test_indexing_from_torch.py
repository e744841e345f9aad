"""PyTorch's indexing, scatters and top-k, ported to Keras. Many share a model, to save time."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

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
    """The grids reach well past the images."""
    images, volumes = torch.stack([x, x.cos()], 1), x.view(-1, 1, 5, 2, 2)
    found, theta = [], 1.5 * x.sin()
    for mode, padding, corners in (
        ("bilinear", "zeros", False),
        ("bilinear", "reflection", True),
        ("nearest", "reflection", False),
        ("bicubic", "border", True),
    ):
        grid = F.affine_grid(theta[:, :2, :3], [x.shape[0], 2, 3, 6], corners)
        found.append(F.grid_sample(images, grid, mode, padding, corners))
    grid = F.affine_grid(theta[:, :3], [x.shape[0], 1, 2, 1, 3], False)
    return [*found, F.grid_sample(volumes, grid, padding_mode="border", align_corners=False)]


@pytest.mark.parametrize("function", [reading, writing, ordering, selecting, bagging, sampling])
def test_indexing_agrees_with_pytorch(function):
    def forward(net, x, ids):
        return function(net.linear(x), ids % 4)

    model, random = Net(forward, linear=nn.Linear(3, 4)), np.random.default_rng(0)
    ported = check(model, (5, 3), (3,), arrays=[noise(6, 5, 3), random.integers(0, 99, (6, 3))])
    assert_agrees(model, ported, noise(2, 5, 3, seed=1), random.integers(0, 99, (2, 3)))


def test_experts_that_no_token_goes_to_are_skipped():
    def route(net, x):
        tokens = x.flatten(0, 1)
        weights, chosen = net.router(tokens).softmax(-1).topk(1)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(net.experts):
            rows, ranks = torch.where(chosen == number)
            if len(rows) > 0:
                mixed.index_add_(0, rows, expert(tokens[rows]) * weights[rows, ranks, None])
        return mixed.view(x.shape)

    experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
    model = Net(route, router=nn.Linear(4, 2), experts=experts)
    ported = check(model, (3, 4))
    for sign in (1, -1):  # every token then goes to one expert
        direction = (model.router.weight[0] - model.router.weight[1]).detach().numpy()
        assert_agrees(model, ported, sign * 20 * direction + noise(2, 3, 4))
    assert any("equal values topk" in line for line in ported.report.not_compared)
