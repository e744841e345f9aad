"""Inputs that are indices, and inputs whose first axes are not one batch."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from ports.checking.inputs import domains
from ports.errors import MismatchError
from ports.frameworks.torch.run import Source
from ports.ops import scatter
from ports.sources.given import Given
from ports.sources.reading import graph_of
from tests.conversion.to_keras.porting import Net, assert_agrees
from tests.conversion.to_torch.porting import convert, noise


def pass_messages(net, nodes, senders, receivers):
    h = net.linear(nodes).tanh()
    return h + torch.zeros_like(h).index_add(0, receivers, h[senders])


def graph(nodes, edges):
    random = np.random.default_rng(edges)
    return [noise(nodes, 4), *random.integers(0, nodes, (2, edges))]


def test_a_graph_converts_for_any_number_of_nodes_and_edges():
    model = Net(pass_messages, linear=nn.Linear(4, 5))
    ported = convert(model, example=graph(5, 7))
    assert all(nodes[0] != edges[0] for nodes, edges, _ in ported.report.checked_shapes)
    assert_agrees(model, ported, *graph(9, 25))
    assert_agrees(model, ported, *graph(8, 3))


def test_edges_may_be_one_array_of_two_rows():
    model = Net(lambda net, x, edges: pass_messages(net, x, *edges), linear=nn.Linear(4, 5))
    (nodes, *edges), (more_nodes, *more_edges) = graph(5, 7), graph(9, 25)
    ported = convert(model, example=[nodes, np.stack(edges)])
    assert_agrees(model, ported, more_nodes, np.stack(more_edges))


def test_made_up_edges_reveal_messages_that_go_to_the_wrong_node():
    right = scatter.segments

    def back_to_the_sender(call, reduction, values, ids, count):
        return right(call, reduction, values, call.graph.inputs[1], count)

    model = Net(pass_messages, linear=nn.Linear(4, 5))
    with mock.patch.object(scatter, "segments", back_to_the_sender), pytest.raises(MismatchError):
        convert(model, input_shape=["4", ":int64", ":int64"])


def test_bags_of_any_length_take_their_offsets_as_an_input():
    model = Net(lambda net, ids, offsets: net.bag(ids, offsets), bag=nn.EmbeddingBag(9, 3))
    ported = convert(model, example=[np.array([3, 8, 1, 1, 0, 5, 7]), np.array([0, 2, 3])])
    assert_agrees(model, ported, np.array([4, 2, 2, 6, 8]), np.array([0, 0, 3, 3, 4]))


def test_a_layer_that_no_mask_lets_anything_reach_is_named():
    def forward(net, x):
        return net.usual(x[x[:, 0] > 0]).sum(0) + net.rare(x[x.sum(1).sin() > 2]).sum(0)

    ported = convert(Net(forward, usual=nn.Linear(3, 2), rare=nn.Linear(3, 2)), input_shape="3")
    (line,) = (line for line in ported.report.not_compared if "selected nothing" in line)
    assert "rare" in line and "usual" not in line


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[torch.arange(x.shape[0]) // 2],
        lambda x: x[x[:, 0] > 0],
        lambda x: x.gather(1, x.topk(2).indices),
        lambda x: x.gather(1, (x > 0).long()),
    ],
)
def test_an_input_that_only_decides_indices_is_no_id(function):
    given = Given("3", None)
    source = Source(Net(lambda net, x: function(x)), given.specs)
    (domain,) = domains(graph_of(source, given))
    assert domain.ids is None
