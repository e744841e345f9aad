"""Idioms in a PyTorch source. A model has many spellings, since converting one takes seconds."""

import math
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ports.conversion import reading
from ports.graph.core import Graph
from ports.ops.idioms import recognise_idioms
from tests.conversion.to_keras.porting import Net, check
from tests.conversion.to_torch.porting import noise


def weight(*shape):
    return nn.Parameter(torch.ones(shape))


def port(model, *shapes, arrays=None):
    """A port that agrees in training and in its gradients too, and the names of its ops."""
    graphs: list[Graph] = []

    def recognise(graph):
        recognise_idioms(graph)
        graphs.append(graph)

    with mock.patch.object(reading, "recognise_idioms", recognise):
        ported = check(model, *shapes, arrays=arrays)
    assert {finding.cause for finding in ported.report.findings} <= {"initializer"}
    assert ported.report.gradient_error is not None
    return ported, [type(node.op).__name__ for node in graphs[0].nodes]


def test_products_with_bare_parameters_are_dense_layers():
    def spellings(net, x):
        rows = torch.addmm(net.b3, x.reshape(-1, 6), net.w3)
        return (
            x @ net.w1 + net.b1,
            net.b2 + x @ net.w2.T,
            rows.view(*x.shape[:-1], 5),
            torch.einsum("btd,hdk->bhtk", x, net.w4) + net.b4[:, None],
            torch.einsum("bthk,khd->btd", x.unflatten(-1, (2, 3)), net.w5),
        )

    shapes = {"w1": (6, 5), "w2": (5, 6), "w3": (6, 5), "w4": (2, 6, 3), "w5": (3, 2, 4)}
    shapes |= {"b1": (5,), "b2": (5,), "b3": (5,), "b4": (2, 3)}
    net = Net(spellings, **{name: weight(*shape) for name, shape in shapes.items()})
    ported, ops = port(net, (None, 6))
    assert ops.count("Dense") == 5 and not {"Parameter", "MatMul", "Einsum"} & {*ops}
    assert "layers.Dense(5" in ported.code


def test_a_parameter_with_another_use_stays_bare():
    def near_misses(net, x):
        product = x @ net.own
        return x @ net.shared, x * net.shared[:, 0], product + net.bias, product

    net = Net(near_misses, shared=weight(6, 5), own=weight(6, 5), bias=weight(5))
    _, ops = port(net, (3, 6))
    assert [ops.count(name) for name in ("Dense", "MatMul", "Parameter")] == [1, 1, 2]


class LlamaNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = weight(6)

    def forward(self, x):
        y = x.to(torch.float32)
        y = y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-5)
        return self.weight * y.to(x.dtype)


def test_norms_are_layers():
    def spellings(net, x):
        mean, centred = x.mean(-1, keepdim=True), x - x.mean(1, keepdim=True)
        spread = (centred * centred).mean(1, keepdim=True)
        return (
            net.norm(x),
            net.g1 * x / torch.sqrt(1e-6 + (x * x).sum(-1, keepdim=True) / 6),
            x * (x.square().mean(2).unsqueeze(2) + 1e-3) ** -0.5 * (1 + net.g2),
            (x - mean) / (x.var(-1, unbiased=False, keepdim=True) + 1e-5).sqrt() * net.g3 + net.b3,
            net.g4 * (centred / torch.sqrt(spread + 1e-6)) + net.b4[:, None],
        )

    weights = {name: weight(6) for name in ("g1", "g2", "g3", "b3")}
    net = Net(spellings, norm=LlamaNorm(), g4=weight(3, 1), b4=weight(3), **weights)
    ported, ops = port(net, (3, 6))
    assert ops.count("LayerNorm") == 5 and "Reduce" not in ops
    assert "layers.RMSNormalization(epsilon=1e-05" in ported.code
    assert "LlamaNorm" not in ported.code


def test_near_misses_of_norms_and_activations_stay():
    def near_misses(net, x):
        centred, inverse = x - x.mean(-1, True), torch.rsqrt((x * x).mean(-1, True) + 1e-5)
        gate = torch.sigmoid(x)
        return (
            centred / (x.var(-1, keepdim=True) + 1e-5).sqrt(),  # unbiased
            centred / (x.std(-1, keepdim=True, unbiased=False) + 1e-5),
            x * torch.rsqrt((x * x).mean(-1, True) + 1e-5).detach(),
            *(x * inverse, inverse),
            *(x * gate, gate),
            x * torch.sigmoid(1.702 * x),
            0.5 * x * (1 + torch.tanh(0.7979 * (x + 0.044715 * x**3))),
            x * net.gate(x),
        )

    ported, ops = port(
        Net(near_misses, gate=Net(lambda net, x: net.curve(x), curve=nn.Sigmoid())), (3, 6)
    )
    assert "LayerNorm" not in ops and "silu" not in ported.code and "gelu" not in ported.code


class NewGELU(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3.0))))


def test_activations_are_named():
    def spellings(net, x):
        return (
            net.act(x),
            (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))) * x / 2,
            x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
            torch.sigmoid(x) * x,
            x * F.softplus(x).tanh(),
            x * F.relu6(x + 3) / 6,
        )

    ported, ops = port(Net(spellings, act=NewGELU()), (3, 6))
    assert ops == ["Activation"] * 6 and "NewGELU" not in ported.code
    assert all(name in ported.code for name in ("approximate=False", "silu", "mish", "hard_silu"))


def heads(net, x):
    return (y.unflatten(-1, (2, 3)).transpose(1, 2) for y in net.qkv(x).chunk(3, -1))


def test_causal_attention_is_one_call_with_no_mask():
    def spellings(net, x):
        (q, k, v), n = heads(net, x), x.shape[1]
        later, steps = torch.ones(n, n, dtype=torch.bool).triu(1), torch.arange(n)
        scores = (
            (q @ k.mT / 3**0.5).masked_fill(later, -math.inf),
            (q * 0.5 @ k.mT).masked_fill(net.allowed[:, :, :n, :n] == 0, -1e9),
            torch.einsum("bhqd,bhkd->bhqk", q, k) + torch.full((n, n), -math.inf).triu(1),
            torch.where(steps[:, None] >= steps, q @ k.mT, -math.inf) / 3**0.5,
        )
        single = (x @ x.mT).masked_fill(later, -math.inf).softmax(-1) @ x
        fused = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return single, fused, *(each.softmax(-1) @ v for each in scores)

    net = Net(spellings, qkv=nn.Linear(6, 18), allowed=torch.ones(1, 1, 64, 64).tril())
    ported, ops = port(net, (None, 6))
    assert ops.count("DotProductAttention") == ported.code.count("is_causal=True") == 6
    assert not {"Create", "Triangle", "Elementwise"} & {*ops}


def test_masked_attention_agrees_on_a_row_that_is_all_padding():
    def spellings(net, x, mask):
        (q, k, v), keys, n = heads(net, x), mask[:, None, None], x.shape[1]
        window = torch.ones(n, n).tril().triu(-40) > 0
        return (
            net.drop((q @ k.mT).masked_fill(keys == 0, -1e9).softmax(-1)) @ v,
            (q @ k.mT + (1 - keys) * -1e4).softmax(-1) @ v,
            F.scaled_dot_product_attention(q, k, v, keys.bool()),
            F.scaled_dot_product_attention(q, k, v, window),
            (x @ x.mT).masked_fill(mask[:, None] == 0, -1e9).softmax(-1) @ x,
        )

    net = Net(spellings, qkv=nn.Linear(6, 18), drop=nn.Dropout(0.25))
    mask = (np.arange(50) < np.array([[0], [7], [50]])).astype(np.int64)
    ported, ops = port(net, (None, 6), (None,), arrays=[noise(3, 50, 6), mask])
    assert ops.count("DotProductAttention") == 5 and "is_causal=True" not in ported.code


def test_near_misses_of_attention_stay():
    def near_misses(net, x):
        q, k, v = heads(net, x)
        mended = (q @ k.mT).masked_fill(x[:, None, None, :, 0] > 9, -math.inf).softmax(-1) @ v
        weights, later = (q @ k.mT).softmax(-1), torch.ones(5, 5).triu(1) > 0
        return (
            *(weights @ v, weights),
            (q @ k.mT).softmax(-2) @ v,
            mended.masked_fill(mended.isnan(), 0),
            (q @ k.mT).masked_fill(later, -10).softmax(-1) @ v,
            (q @ k.mT).softmax(-1).mT @ v,
        )

    _, ops = port(Net(near_misses, qkv=nn.Linear(6, 18)), (5, 6))
    assert "DotProductAttention" not in ops


def test_a_tied_head_is_the_embedding_in_reverse():
    def language_model(net, ids):
        return net.head(torch.tanh(net.embedding(ids) + net.table[ids]))

    parts = {"embedding": nn.Embedding(11, 6), "head": nn.Linear(6, 11, bias=False)}
    net = Net(language_model, table=weight(11, 6), **parts)
    net.head.weight = net.embedding.weight
    ported, ops = port(net, (None,), arrays=[np.arange(12).reshape(3, 4) % 11])
    assert "Parameter" not in ops and "reverse=True" in ported.code
    assert ported.code.count("layers.ReversibleEmbedding(") == 1
    assert ported.code.count("layers.Embedding(") == 1


def test_idle_and_repeated_steps_are_dropped():
    def wasteful(net, x):
        mask = ~((x > 0) == 0)
        return x.exp() * (mask & mask).int().float() + (-x.exp()).neg()

    _, ops = port(Net(wasteful), (6,))
    assert sorted(ops) == ["Cast", *["Elementwise"] * 4]
