"""A port's `build()` draws each weight as a new PyTorch model does."""

import math

import keras
import numpy as np
import pytest
import torch
from torch import nn

from ports import sources
from ports.frameworks.host import borrowed
from ports.frameworks.keras import write
from ports.frameworks.loaded import execute
from ports.ops.idioms import recognise_idioms
from ports.sources.constructor import add_initializers, constructor_of
from ports.sources.given import Given
from ports.sources.reading import graph_of


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Tied(nn.Module):
    def __init__(self, vocabulary=11, width=16):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(vocabulary, width), RMSNorm(width)
        self.mix, self.head = nn.Linear(width, width), nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.norm(self.mix(self.embedding(ids))))


class Sequences(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.embedding = nn.Embedding(30, width, padding_idx=0)
        self.lstm = nn.LSTM(width, 40, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(80, 64, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(64, 4, 96, batch_first=True)

    def forward(self, ids):
        return self.encoder(self.gru(self.lstm(self.embedding(ids))[0])[0])


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.scale = nn.Parameter(1e-2 * torch.ones(width))

    def forward(self, x):
        return x + self.scale * self.down(self.up(x).tanh())


class ByHand(nn.Module):
    def __init__(self, depth=2, width=48):
        super().__init__()
        self.positions = nn.Parameter(torch.randn(1, 7, width) * 0.02)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.first, self.last = nn.Linear(width, width), nn.Linear(width, width)
        self.apply(self.draw)
        for block in self.blocks:
            block.down.weight.data.normal_(0, 0.2 / math.sqrt(2 * depth))
        nn.init.xavier_uniform_(self.last.weight)
        nn.init.constant_(self.last.bias, -2.0)
        self.projection = nn.Parameter(width**-0.5 * torch.randn(width, 80))
        self.lstm = nn.LSTM(80, 40, batch_first=True)
        nn.init.orthogonal_(self.lstm.weight_hh_l0)
        nn.init.zeros_(self.lstm.bias_hh_l0)
        nn.init.zeros_(self.lstm.bias_ih_l0).data[40:80] = 1

    def draw(self, module):
        if isinstance(module, nn.Linear):
            nn.init.trunc_normal_(module.weight, std=0.05, a=-0.1, b=0.1)
            module.bias.data.zero_()

    def forward(self, x):
        x = self.last(self.blocks(self.first(x) + self.positions))
        return self.lstm(x @ self.projection)[0]


class Shifted(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.block, self.bias = Block(width), nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.block(x) + self.bias


def nested():
    return nn.Sequential(nn.Embedding(30, 48), Block(48), nn.Linear(48, 200))


def with_a_bare_bias():
    return nn.Sequential(nn.Linear(48, 64), Shifted(64))


def images():
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.PReLU(64), nn.Conv2d(64, 128, 3, groups=64)),
        *(nn.Conv2d(128, 64, 1, groups=4, bias=False), nn.ConvTranspose2d(64, 48, 2)),
        *(nn.Flatten(), nn.Linear(432, 70)),
    )


class Kaiming(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = images()
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        nn.init.zeros_(self.body[1].weight)

    def forward(self, x):
        return self.body(x)


def written(model, shape, folder):
    """The port's `build`, its graph, and what was assumed."""
    with borrowed():
        opened, given = sources.open_model(model, sources.Options()), Given(shape, None)
        graph = graph_of(sources.source_of(opened, given), given)
        assumed = add_initializers(graph, model, constructor_of(opened))
        recognise_idioms(graph)
        (folder / "port").mkdir()
        write.write(write.drafted([graph], keep_layout=False), folder / "port")
    return execute(folder / "port/model.py").build, graph, assumed


def complaints(graph):
    return [note.layer for note in graph.notes if note.cause == "initializer"]


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (images, "3,6,6"),
        (Kaiming, "3,6,6"),
        (Sequences, "5:int64"),
        (ByHand, "7,48"),
        (Tied, "5:int64"),
        (nested, "5:int64"),
        (with_a_bare_bias, "7,48"),
    ],
)
def test_each_weight_has_the_distribution_of_a_new_source(make, shape, tmp_path):
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    build, graph, assumed = written(make(), shape, tmp_path)
    assert not assumed and not complaints(graph)
    model = build()
    with np.load(tmp_path / write.STAGED_WEIGHTS) as staged:  # the new source's, in Keras's layout
        assert len(staged.files) == len(model.weights)
        for key, theirs in staged.items():
            name, _, place = key.rpartition("/")
            ours = model.get_layer(name).get_weights()[int(place)]
            error = theirs.std() * 2 / math.sqrt(theirs.size) + 1e-7
            assert abs(ours.mean() - theirs.mean()) <= 3 * error, key
            assert abs(ours.std() - theirs.std()) <= 2 * error, key
            assert np.abs(ours).max() == pytest.approx(np.abs(theirs).max(), rel=0.3), key
            assert np.array_equal(ours == 0, theirs == 0), key


def test_rules_go_by_name_where_that_is_enough(tmp_path):
    written(nested(), "5:int64", tmp_path)
    assert "for weight in model.weights:" in (tmp_path / "port/model.py").read_text()


def test_a_tied_language_model_learns(tmp_path):
    keras.utils.set_random_seed(0)
    model = written(Tied(), "5:int64", tmp_path)[0]()
    ids = np.arange(40).reshape(8, 5) % 11
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.03), loss, jit_compile=False)
    losses = model.fit(ids, (ids + 1) % 11, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < 0.1 * losses[0]


def test_what_is_unknown_or_assumed_is_said(tmp_path):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.gamma = nn.Parameter(torch.linspace(0.5, 1.5, 16))

        def forward(self, x):
            return x * self.gamma

    model = Tied()
    model.mix = Odd()  # so that no call of `Tied` makes it
    build, graph, assumed = written(model, "5:int64", tmp_path)
    assert complaints(graph) == ["mix"]
    assert "Tied could not be made again" in assumed[0]
    assert [weight.mean() for weight in build().get_weights() if weight.size == 16] == [1, 1]


def test_a_gru_bias_that_was_set_by_hand_is_said(tmp_path):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(4, 6, batch_first=True)
            self.gru.bias_hh_l0.data[6:12] = 2

        def forward(self, x):
            return self.gru(x)[0]

    _, graph, _ = written(Gated(), "3,4", tmp_path)
    assert complaints(graph)
