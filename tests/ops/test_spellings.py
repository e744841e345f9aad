"""Ports spell common steps as a person would, and with no size that they can do without."""

import keras
import numpy as np
import torch
from keras import layers, ops
from torch import nn

import ports
from tests.conversion.to_keras import porting as to_keras
from tests.conversion.to_keras.porting import Net
from tests.conversion.to_torch.porting import assert_agrees, check, convert, randomize
from tests.ops.test_idioms_from_keras import Custom


def test_patches_need_no_kernel():
    def spellings(own, x):
        return [
            ops.image.extract_patches(x, 3),
            ops.image.extract_patches(x, (2, 3), (2, 1), padding="same"),
            ops.image.extract_patches(x, 3, 1, padding="same"),
            ops.conv(x, np.eye(8, dtype="float32")[::-1].reshape(2, 2, 2, 8)),
        ]

    ported = check(keras, Custom(spellings), (7, 8, 2))
    assert ported.code.count(".unfold(2") == 3 and ported.code.count("F.conv2d") == 1


def test_a_port_with_patches_can_be_read_again():
    images = keras.Input((7, 8, 2))
    patches = Custom(lambda own, x: ops.image.extract_patches(x, (2, 3)))(images)
    model = randomize(keras.Model(images, layers.Dense(3)(patches)))
    report = ports.compare(model, convert(model).model)
    assert (report.ok, report.findings, report.not_compared) == (True, [], [])
    to_keras.check(Net(lambda net, x: x.unfold(1, 3, 2).unfold(-2, 2, 1)), (8, 5))


def test_positions_are_counted_in_place():
    class Positions(layers.Layer):
        def __init__(self):
            super().__init__()
            self.table = layers.Embedding(5, 3)

        def call(self, x):
            return x + self.table(ops.arange(5)[None]) * self.table(ops.arange(4, -1, -1))

    ported = check(keras, Positions(), (5, 3))
    assert "torch.arange(5, device=" in ported.code and ported.code.count("register_buffer") == 1

    def positions(net, x):
        return x + net.table(torch.arange(5)[None])

    inner = Net(positions, table=nn.Embedding(7, 3))
    net = Net(lambda net, x: positions(net, net.inner(x)), inner=inner, table=nn.Embedding(5, 3))
    ported = to_keras.check(net, (5, 3))
    assert ported.code.count("ops.arange(5)") == 2 and "keras.Variable" not in ported.code


def test_implicit_masks_have_names_and_no_operand_twice():
    tokens = keras.Input((4,), dtype="int32", name="tokens")
    x = layers.Embedding(9, 4, mask_zero=True)(tokens)
    x = layers.MultiHeadAttention(2, 2)(x, x, x)
    model = randomize(keras.Model(tokens, layers.GlobalAveragePooling1D()(x)))
    ported = convert(model)
    assert_agrees(model, ported, np.array([[3, 1, 0, 0], [5, 8, 2, 7]], np.int32))
    code = ported.code.rpartition("def forward")[2]
    assert code.count(" & ") == 1 and "tokens_mask = tokens != 0" in code


def test_masks_are_made_and_used_as_booleans():
    def masked(net, x):
        length = x.shape[1]
        earlier = torch.tril(torch.ones(length, length)).bool()
        scores = (x @ x.mT).masked_fill(earlier == 0, 3.0)
        return scores + torch.full((length,), 0.0), scores.masked_fill((scores > 0) == 0, 2.0)

    code = to_keras.check(Net(masked), (None, 3)).code
    assert 'ops.tril(ops.ones((length, length), dtype="bool"))' in code
    assert not any(word in code for word in ("ops.cast", "ops.full", "ops.equal"))


def test_merging_axes_mentions_no_size():
    def merges(own, x):
        return [ops.reshape(x, shape) for shape in ((-1, 12, 5), (-1, 3, 20), (-1, 4, 15))]

    code = check(keras, Custom(merges), (3, 4, 5), keep_layout=True).code
    assert ".flatten(1, 2)" in code and ".flatten(2)" in code and code.count(".reshape(") == 1

    # One module at two sizes, whose results must keep their static lengths.
    steps = Net(lambda net, x: net.conv(x).flatten(2).mT, conv=nn.Conv2d(2, 5, 2, 2))
    net = Net(lambda net, x: (net.steps(x), net.steps(x[:, :, :4])), steps=steps)
    ported = to_keras.check(net, (2, 6, 8))
    assert "layers.Reshape((-1, 5))" in ported.code
    assert ported.model.output_shape in (
        [(None, 12, 5), (None, 8, 5)],
        ((None, 12, 5), (None, 8, 5)),
    )


def test_the_last_axis_is_minus_one():
    def along_the_last(x):
        joined = ops.concatenate(ops.split(ops.softmax(x), 2, axis=2)[::-1], axis=2)
        return ops.sum(ops.stack([joined, x], axis=3), axis=3)

    assert check(keras, along_the_last, (3, 4)).code.count("dim=-1") == 5
    net = Net(lambda net, x: torch.stack([torch.cat(x.chunk(2, 2)[::-1], 2), x], 3).sum(3))
    assert to_keras.check(net, (3, 4)).code.count("axis=-1") == 4


def test_same_pools_overhang_where_that_is_exact():
    def pools(x):
        windows = [(3, 2), (2, 2), (5, 2), (3, 3), (2, 1), (4, 1)]
        kinds = layers.MaxPooling2D, layers.AveragePooling2D
        return [kind(size, stride, "same")(x) for kind in kinds for size, stride in windows]

    code = check(keras, pools, (8, 7, 2)).code
    assert code.count("ceil_mode=True") == 8 and code.count("avg_pool_same(") == 3
