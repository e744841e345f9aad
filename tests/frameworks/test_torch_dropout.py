"""Every dropout that a module applies in training is in the port, or named."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.conversion.to_keras.porting import Net, check


def rates(ported):
    return sorted(layer.rate for layer in ported.model._flatten_layers() if hasattr(layer, "rate"))


def attending(net, x):
    """The mask of numbers rules out Keras's layer, and PyTorch skips an idle dropout here."""
    return net.attention(x, x, x, attn_mask=torch.full((5, 5), -9.0).triu(1))[0]


def only_in_training(net, x):
    y = F.dropout(x, 0.1) if net.training else x
    y = F.dropout(x + y, 0.2, net.training).tanh()
    return torch.dropout(y, 0.3, True) if net.training else y


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (Net(attending, attention=nn.MultiheadAttention(4, 2, 0.3, batch_first=True)), [0.3]),
        (Net(only_in_training), [0.1, 0.2, 0.3]),
        (
            Net(lambda n, x: x + n.drop(n.table), drop=nn.Dropout(0.4), table=torch.ones(5, 4)),
            [0.4],
        ),
    ],
)
def test_a_dropout_that_inference_does_not_call_is_ported(model, expected):
    ported = check(model, (5, 4))
    assert rates(ported) == expected and not ported.report.findings


def test_a_dropout_among_other_steps_of_training_is_named():
    inner = Net(lambda net, x: net.drop(x) * 2 if net.training else x + 0, drop=nn.Dropout())
    findings = check(Net(lambda net, x: net.inner(x), inner=inner), (4,)).report.findings
    assert any(f.torch == "inner.drop" and "dropout" in f.message for f in findings)
