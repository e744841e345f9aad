"""Hand-written ports with one planted fault each: it is found at its layer, with its cause."""

import pytest

import ports
from tests.comparison.by_hand import (
    Attention,
    Cnn,
    OwnAttention,
    Recurrent,
    Residual,
    UNet,
    original,
    twins,
)

# For each fault, the Keras layer and the cause of every finding.
FAULTS = {
    Cnn: {
        "scale": "c1 scaling",
        "even_padding": "c1 padding",
        "frozen": "c1 frozen",
        "epsilon": "bn epsilon",
        "momentum": "bn momentum",
        "no_norm": "bn missing_layer",
        "gamma_for_beta": "bn swapped_weights",
        "slope": "leaky different_activation",
        "zero_padded_pool": "pool padding",
        "even_pool": "pool padding",
        "average": "pool pooling",
        "kernel_size": "c2 shape",
        "dilation": "c2 dilation",
        "reflect": "c2 padding",
        "swapped_sides": "c2 kernel_layout",
        "reshaped": "c2 kernel_layout",
        "no_tanh": "c2 missing_activation",
        "sigmoid": "c2 different_activation",
        "counted_padding": "mean padding",
        "flatten": "d1 flatten_order",
        "tanh_gelu": "d1 different_activation",
        "dropout_rate": "drop dropout",
        "transposed": "d2 kernel_layout",
        "not_loaded": "d2 weights",
        "relu6": "d2 different_activation",
        "no_bias": "d3 bias",
        "softmax_axis": "d3 softmax_axis",
        "logits": "d3 logits",
        "extra_relu": "d3 missing_activation",
    },
    Residual: {
        "no_relu_after_sum": "a_relu missing_activation",
        "no_skip": "b1 connection",
        "stride": "main1 stride, main2 stride",
        "groups": "gn norm_axis",
        "global_max": "gap pooling",
    },
    UNet: {
        "transposed_padding": "up1 padding",
        "concat": "join concat_order",
        "nearest": "up2 resize_mode",
        "corners": "up2 resize_mode",
    },
    Recurrent: {
        "batch_first": "gru batch_first",
        "gate_order": "gru gate_order",
        "summed_biases": "gru doubled_bias",
        "doubled_bias": "lstm doubled_bias",
        "last_step": "lstm recurrent_output",
        "cell_state": "lstm recurrent_output",
    },
    Attention: {
        "heads": "mha attention_heads",
        "no_mask": "mha mask",
        "reversed_mask": "mha mask",
        "sequence_first": "mha batch_first",
        "norm_epsilon": "ln epsilon",
    },
    OwnAttention: {
        "unscaled": "mha scaling",
        "attention_axis": "mha softmax_axis",
        "no_transpose": "mha layout",
    },
}


def summary(report):
    return ", ".join(f"{finding.keras} {finding.cause}" for finding in report.findings)


@pytest.mark.parametrize(("port", "fault"), [(p, fault) for p in FAULTS for fault in FAULTS[p]])
def test_a_planted_fault(port, fault):
    report = ports.compare(*twins(port, fault))
    assert summary(report) == FAULTS[port][fault]
    assert report.ok == (report.findings[0].scope == "training")


@pytest.mark.parametrize("port", FAULTS)
def test_without_a_fault(port):
    report = ports.compare(*twins(port))
    assert (report.ok, report.findings, report.not_compared, report.carried) == (True, [], [], None)


@pytest.mark.parametrize("port", FAULTS)
def test_a_port_is_lent_the_weights_if_asked_and_keeps_its_own(port):
    model = port().eval()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    report = ports.compare(original(port), model, carry=True)
    assert (report.ok, report.findings, report.not_compared) == (True, [], [])
    assert "PyTorch model was lent Keras's" in report.carried
    assert all(tensor.equal(before[name]) for name, tensor in model.state_dict().items())
    report = ports.compare(original(port), model)
    assert (report.ok, report.only_weights_differ, report.carried) == (False, True, None)


@pytest.mark.parametrize("port", FAULTS)
def test_transfer_fills_a_port_as_a_person_would(port):
    model, by_hand = port(), twins(port)[1]
    assert ports.transfer_weights(original(port), model).ok
    for name, tensor in by_hand.state_dict().items():
        assert model.state_dict()[name].equal(tensor), name


def test_dropout_that_eval_does_not_stop():
    report = ports.compare(*twins(Cnn, "live_dropout"))
    assert report.findings[0].cause == "training_mode"
    assert "by_hand.py:" in report.findings[0].line


def test_a_model_left_in_training_mode():
    keras_model, port = twins(Cnn)
    with pytest.raises(AssertionError, match=r"training_mode .* PyTorch norm"):
        ports.assert_parity(keras_model, port.train())
    assert port.training
    ports.assert_parity(keras_model, port.eval())
