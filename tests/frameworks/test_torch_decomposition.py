"""PyTorch calls that have no reader of their own, against PyTorch itself."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ports
from benchmarks import opinfo
from benchmarks.coverage import Status
from ports.frameworks.torch.decomposition.table import DECOMPOSITIONS
from tests.conversion.to_keras.porting import Net, assert_agrees, check, randomize
from tests.conversion.to_torch.porting import convert, noise

# One op for each way to be read: a composite, PyTorch's table, ours, a helper and a counterpart.
# Their samples include scalars and empty tensors.
FROM_THE_TABLE = """
    gradient nn.functional.cross_entropy nn.functional.huber_loss nanquantile diag_embed cummin
    polygamma.polygamma_n_2 nan_to_num linalg.solve addmm stack tensordot
"""


@pytest.mark.parametrize("name", FROM_THE_TABLE.split())
def test_samples_of_pytorchs_own_table(name):
    samples = opinfo.samples_of(name)
    samples = random.Random(0).sample(samples, min(len(samples), 3))
    outcomes = opinfo.run(name, read_only=False, samples=samples)
    assert [outcome for outcome in outcomes if outcome.status is not Status.CONVERTED] == []


def test_open_sizes_are_followed_and_steps_are_named_after_their_op():
    def forward(net, x):
        a, b = net.a(x), net.b(x)
        return (
            net.loss(a, b) + a.cummax(1).values + a.logcumsumexp(1),
            torch.diff(F.pad(a, (0, 0, 1, 0)), dim=1),
            torch.cdist(a, b.flip(1) + 1),
            a.median(1).values,
            torch.kron(a, b[:1, :1, :2]),
        )

    parts = {"a": nn.Linear(4, 3), "b": nn.Linear(4, 3), "loss": nn.SmoothL1Loss(reduction="none")}
    ported = check(Net(forward, **parts), (None, 4))
    assert ported.report.findings == [] and ported.report.gradient_error is not None
    assert "class SmoothL1Loss(" in ported.code and "class Median(" in ported.code


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_lengths_that_a_loss_takes_to_be_equal_are_checked():
    model = Net(lambda net, x, y: F.mse_loss(x, y, reduction="none"))
    ported = check(model, (None, 3), (None, 3))
    with pytest.raises(Exception, match="=="):
        ported.model([noise(2, 5, 3), noise(2, 1, 3)])


def test_gradients_hold_at_zero_at_ties_and_in_saturation():
    def forward(net, x):
        return (
            x + 1,
            net.w.sinc(),
            net.w.median(),
            net.w.cummax(0).values,
            torch.xlogy(net.w, net.w.abs()),
            torch.linalg.vector_norm(net.w, 0.5),
            torch.cdist(net.w[:, None], net.w[:, None], p=3),
            F.binary_cross_entropy((200 * net.w).sigmoid(), torch.full((6,), 0.3)),
        )

    model = Net(forward, w=nn.Parameter(torch.tensor([0.0, 1.0, 0.0, 1.0, -1.0, 0.0])))
    report = convert(model, input_shape="1").report
    assert [finding for finding in report.findings if finding.cause != "initializer"] == []
    assert report.gradient_error is not None


def test_a_decomposition_with_another_gradient_is_reported(monkeypatch):
    monkeypatch.setitem(
        DECOMPOSITIONS, "frac", lambda x: (x - x.trunc()).detach() + 0.5 * (x - x.detach())
    )
    model = Net(lambda net, x: net.a(x).frac(), a=nn.Linear(4, 3))
    report = convert(randomize(model), input_shape="4").report
    assert [finding.cause for finding in report.findings] == ["custom_gradient"]


def test_nan_is_ordered_as_in_pytorch():
    model = Net(lambda net, x: (x.nanmedian(1).values, x.cummin(1).indices, x.nanquantile(0.3, 1)))
    x = noise(3, 6)
    x[0, 0] = x[1, 2] = x[1, 4] = np.nan
    assert_agrees(model, convert(model, input_shape="6"), x)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: F.pdist(x), "pdist, and there it needs a fixed length"),
        (lambda x: torch.cross(x, x.exp()), "cross, and there .* the size of an open axis"),
        (lambda x: x.as_strided((2,), (1,)), "as_strided, which has no port"),
        (lambda x: torch.linalg.qr(x[:, None]).R, "linalg_qr, which has no port"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using torch.cross")
def test_refusals(function, words):
    with pytest.raises(ports.PortsError, match=words):
        convert(Net(lambda net, x: function(x)), input_shape="3")
