"""One row for each PyTorch module or function."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.conversion.to_keras.porting import Net, check

IMAGE, OPEN_IMAGE, VOLUME = (4, 9, 8), (4, None, None), (2, 5, 4, 6)
SIGNAL, SEQUENCE, OPEN_SEQUENCE = (4, 7), (6, 4), (None, 4)


def assigned(x):
    x = x.clone()
    x[:, 1] = x[:, 2] * 2
    x[:, :, 2:5] += 1
    x[..., -1] = 0.5
    x[:, 3, 1:3].zero_()
    x[x < -1] = -1
    return x


def in_place(x):
    y = x * 2
    y.add_(x, alpha=3).relu_().mul_(x)
    y -= 1
    return y


def activations(x):
    x = 3 * x
    plain = F.relu, F.relu6, F.selu, F.silu, F.mish, F.hardsigmoid, F.hardswish, F.softsign
    more = F.logsigmoid, F.tanhshrink, F.gelu, F.elu, F.celu, F.leaky_relu, F.softplus, F.hardtanh
    return [function(x) for function in (*plain, *more, torch.sigmoid, torch.tanh)]


# Rows that share an input are one model, which is quicker; an error still names the output.
ROWS = {
    "activations": (IMAGE, activations),
    "activation options": (IMAGE, lambda x: [
        F.gelu(x, approximate="tanh"), F.elu(x, 0.3), F.leaky_relu(x, 0.3), F.softplus(x, 2, 1),
        F.hardtanh(x, -0.3, 0.6), F.threshold(x, 0.2, -1), F.hardshrink(x, 0.3), F.glu(x, 1),
        F.softshrink(x, 0.2), F.softmax(x, 1), x.log_softmax(-1), F.softmin(x, 2),
    ]),
    "arithmetic": (IMAGE, lambda x: [
        1 - x, 2 / (x * x + 1), x**2, 2**x, -x.abs().sqrt(), x // 0.3, x % 0.7, x.erf(), x.atan(),
        x.clamp(min=0.1), x.clamp(-1, 0.5), torch.max(x, -x / 2), torch.where(x > 0, x, 0.3),
        x.masked_fill((x < 0) & ~(x < -1), 2), (x >= 0).float() * x.detach(), (x > 0) * 0.5,
        x * torch.tensor([1.0, 2, 3, 4])[:, None, None], torch.arange(8) - x, x.tril(-1), x.triu(1),
    ]),
    "booleans": (IMAGE, lambda x: [
        (x > 0) + (x < -1), (x > 0) * (x < 1), torch.maximum(x > 1, x < 0), (x > 0) > (x > 1),
        torch.minimum(x > 0, x < 1), (x > 0) == 2, (x > 0) + 1, (x > 0) * True,
    ]),
    "in place": (IMAGE, in_place),
    "assignment": (IMAGE, assigned),
    "reductions": (IMAGE, lambda x: [
        x.mean((2, 3)), x.sum(1, keepdim=True), x.amax((1, 3)), *x.max(1), x.min(-1).values,
        x.argmax(2), x.var(1), x.std((2, 3), unbiased=False), *torch.var_mean(x, 3, keepdim=True),
        x.norm(dim=1), x.norm(1, 2), F.normalize(x), x.logsumexp(1), x.cumsum(1), x.prod(1),
        F.cosine_similarity(x, x + 1), (x > 1).any(1), F.local_response_norm(x, 3),
    ]),
    "cumprod": (OPEN_IMAGE, lambda x: [x.cumprod(1), torch.cumprod(x.relu(), -1)]),
    "sort": (OPEN_IMAGE, lambda x: [
        x.sort(1).values, torch.sort(x)[0], *x.relu().sort(dim=1, descending=True, stable=True),
        (x > 0).long().sort(2, descending=True).values,
    ]),
    "open reductions": (OPEN_IMAGE, lambda x: [
        x.var((2, 3)), x.sum(3) / x.size(3), F.avg_pool2d(x, x.shape[2:]), x.flatten(2).mean(2),
    ]),
    "reshapes": (IMAGE, lambda x: [
        x.view(-1, 288), x.view(x.size(0), 2, -1), x.flatten(2).transpose(1, 2), x.mT,
        x.unflatten(1, (2, 2)), x.permute(0, 3, 1, 2).reshape(len(x), 8, 36), x.movedim(1, -1),
        x.unsqueeze(2).squeeze(2), x.flatten(0, 1), F.channel_shuffle(x, 2), F.pixel_shuffle(x, 2),
        F.pixel_unshuffle(x[:, :, 1:], 2), x.mean((2, 3), True).squeeze(),
    ]),
    "open reshapes": (OPEN_IMAGE, lambda x: [
        x.flatten(2).transpose(1, 2).reshape(x.size(0), *x.shape[2:], 4), F.pixel_shuffle(x, 2),
        F.pad(x, (0, -x.size(3) % 4)),
        x.reshape(-1, x.shape[3]), x[:, :, : x.shape[2] // 2], x[:, :1].expand_as(x),
        F.pad(x[:, :, 1:], (0, 0, 0, x.size(2) % 3)), x + torch.arange(x.size(3)),
    ]),
    "joins": (IMAGE, lambda x: [
        torch.cat([x, -x], 1), torch.stack([x, -x], 2), *x.chunk(2, 1), *x.split([2, 7], dim=2),
        x.unbind(1)[2], x.repeat(1, 2, 1, 3), x[:, :1].expand(-1, 3, -1, -1),
        x.repeat_interleave(2, dim=1),
    ]),
    "indexing": (IMAGE, lambda x: [
        x[:, 1], x[..., 1:-2:2], x[:, None, :, -1], x[:, [2, 0]], x.flip(1, 3), x.narrow(2, 1, 3),
        x.roll((1, -2), (2, 3)), x.gather(1, x.argmax(1, keepdim=True)), F.one_hot(x.argmax(1), 4),
        x[torch.arange(x.size(0)), x.sum((2, 3)).argmax(1)], x.index_select(3, torch.arange(2)),
    ]),
    "padding by a count of differences": (OPEN_SEQUENCE, lambda x: [
        F.pad(x.diff(dim=1, prepend=x[:, :1]), (0, 0, 0, 1 + (x.diff(dim=1).size(1) > 5))),
        F.pad((x > 0).long(), (0, 2), value=-1) * 0.5, F.pad(x > 0, (1, 0), value=True) * 0.5,
    ]),
    "integers by a step of -1.0": (OPEN_SEQUENCE, lambda x: [
        x * torch.arange(x.size(1), 0, -1.0, dtype=torch.int64)[:, None],
    ]),
    "padding": (OPEN_IMAGE, lambda x: [
        F.pad(x, (1, 2, 0, 3)), F.pad(x, (0, 0, 0, 0, 1, 2), value=0.5), F.pad(x, (-1, 2, 1, -2)),
        *(F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")),
        F.pad(x, (1, 1, 1, 0), "replicate"),
    ]),
    "adaptive pools": (IMAGE, lambda x: [
        pool(x, size)
        for pool in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d)
        for size in (1, (None, 1), (3, 4), (4, 3), (9, 8), 7)
    ] + [F.adaptive_avg_pool2d(x, 11), F.lp_pool2d(x, 2, 2)]),
    "resizes": (IMAGE, lambda x: [
        F.interpolate(x, size, mode=mode)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
        for size in ((18, 24), (5, 11))
    ] + [
        F.interpolate(x, scale_factor=1.3, mode="bilinear"), F.interpolate(x, scale_factor=0.5),
        F.interpolate(x, (4, 5), mode="bilinear", antialias=True),
    ]),
    "open resizes": (OPEN_IMAGE, lambda x: [
        F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
        F.interpolate(x, scale_factor=(2, 3)), F.interpolate(x[:, :, ::3], x.shape[2:]),
        F.interpolate(x[:, :, ::3], x.shape[2:], mode="bilinear"),
    ]),
    "other resizes": (VOLUME, lambda x: [
        F.interpolate(x, scale_factor=2), F.interpolate(x, (3, 7, 6), mode="trilinear"),
        F.interpolate(x.flatten(2), scale_factor=2), F.interpolate(x.flatten(2), 9, mode="linear"),
    ]),
    "products": (OPEN_SEQUENCE, lambda x: [
        x @ x.mT, torch.bmm(x.mT, x), torch.einsum("bij, bik -> bjk", x, x),
        x * torch.outer(torch.arange(x.size(1)), torch.linspace(0, 1, 4)).cos(),
        x[torch.arange(len(x)), x[..., 0].argmax(1)], F.pairwise_distance(x, x.flip(1)),
        torch.einsum("...i,...j", x, x), torch.baddbmm(x[..., :1], x, x.mT, beta=2, alpha=3),
    ]),
    "attention": (OPEN_SEQUENCE, lambda x: [
        F.scaled_dot_product_attention(x, 2 * x, x.flip(1), **options)
        for options in (
            {}, {"is_causal": True}, {"scale": 0.2}, {"attn_mask": x @ x.mT},
            {"attn_mask": (x[..., :1] > -1) & (x[:, None, :, 0] > 0)},
        )
    ]),
}  # fmt: skip


@pytest.mark.parametrize("name", ROWS)
def test_functions(name):
    shape, function = ROWS[name]
    # After a convolution, an image is held channels last.
    first = {3: nn.Conv2d(4, 4, 1), 4: nn.Conv3d(2, 2, 1)}.get(len(shape), nn.Linear(4, 4))
    check(Net(lambda net, x: function(net.first(x)), first=first), shape).assert_lints()


def encoder(depth):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), depth)


MODULES = [
    (lambda: nn.Linear(8, 3, bias=False), IMAGE),
    (lambda: nn.Sequential(nn.Conv2d(4, 3, 2), nn.Flatten(), nn.Linear(168, 5)), IMAGE),
    (lambda: nn.Conv2d(4, 6, 3, padding=(2, 1), padding_mode="reflect"), IMAGE),
    (lambda: nn.Conv1d(4, 6, 4, padding="same", padding_mode="circular"), SIGNAL),
    (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3, 2, 1)), SIGNAL),
    (lambda: nn.utils.spectral_norm(nn.Conv1d(4, 6, 3)), SIGNAL),
    (lambda: nn.BatchNorm1d(4, eps=0.1), SIGNAL),
    (lambda: nn.BatchNorm2d(4, affine=False), IMAGE),
    (lambda: nn.BatchNorm3d(2), VOLUME),
    (lambda: nn.BatchNorm2d(4, track_running_stats=False), IMAGE),
    (lambda: nn.InstanceNorm2d(4, affine=True), OPEN_IMAGE),
    (lambda: nn.InstanceNorm1d(4, track_running_stats=True), SIGNAL),
    (lambda: nn.GroupNorm(2, 4, eps=0.2), IMAGE),
    (lambda: nn.LayerNorm([4, 9, 8], bias=False), IMAGE),
    (lambda: nn.LayerNorm(4, eps=0.1), SEQUENCE),
    (lambda: nn.RMSNorm(4), SEQUENCE),
    (lambda: nn.RMSNorm([6, 4], eps=0.1, elementwise_affine=False), SEQUENCE),
    (lambda: nn.Sequential(nn.PReLU(4), nn.Conv2d(4, 2, 1), nn.PReLU()), OPEN_IMAGE),
    (lambda: nn.Sequential(nn.Dropout1d(), nn.AlphaDropout(0.1), nn.Softmax(1)), SIGNAL),
    (lambda: Net(lambda net, x: net.mix(x, x), mix=nn.Bilinear(4, 4, 3)), SEQUENCE),
    (lambda: Net(lambda n, x: n.f(x[:, 1], n.f(x[:, 0])), f=nn.LSTMCell(4, 3)), SEQUENCE),
    (lambda: encoder(2), OPEN_SEQUENCE),
    (lambda: Net(
        lambda net, x: net.both(x.transpose(0, 1), x.transpose(0, 1).flip(0)).transpose(0, 1),
        both=nn.Transformer(4, 2, 1, 1, 8, norm_first=True, activation="gelu"),
    ), SEQUENCE),
]  # fmt: skip


@pytest.mark.parametrize(("make", "shape"), MODULES)
def test_modules(make, shape):
    check(make(), shape)


def causal(x):
    return nn.Transformer.generate_square_subsequent_mask(x.size(1))


@pytest.mark.parametrize(
    ("options", "masks", "shape", "stock"),
    [
        ({}, lambda x: {}, OPEN_SEQUENCE, True),
        ({"bias": False}, lambda x: {"attn_mask": causal(x)}, SEQUENCE, True),
        ({}, lambda x: {"attn_mask": causal(x)}, OPEN_SEQUENCE, False),
        ({}, lambda x: {"key_padding_mask": x[..., 0] < x[:, :1, 0],
                        "attn_mask": torch.eye(6).roll(1, 1).triu() > 0}, SEQUENCE, True),
        ({"kdim": 3, "vdim": 3}, lambda x: {"average_attn_weights": False}, SEQUENCE, True),
        ({"add_bias_kv": True}, lambda x: {"attn_mask": torch.eye(6)}, SEQUENCE, False),
    ],
)  # fmt: skip
def test_multi_head_attention(options, masks, shape, stock):
    def attend(net, x):
        memory = x.flip(1)[..., : net.attention.kdim]
        return net.attention(x, memory, 2 * memory, **masks(x))

    attention = nn.MultiheadAttention(4, 2, batch_first=True, **options)
    ported = check(Net(attend, attention=attention), shape)
    assert ("layers.MultiHeadAttention" in ported.code) == stock


def test_embeddings_with_a_padding_mask():
    def encode(net, ids):
        x = net.words(ids) + net.places(torch.arange(ids.size(1), device=ids.device))
        return net.encoder(x, src_key_padding_mask=ids == 0)

    parts = {"words": nn.Embedding(9, 4, padding_idx=0), "places": nn.Embedding(20, 4)}
    ids = np.array([[1, 5, 2, 0, 0], [8, 7, 6, 5, 4]])
    ported = check(Net(encode, encoder=encoder(1), **parts), (None,), arrays=[ids])
    assert [finding.cause for finding in ported.report.findings] == ["padding_row"]
