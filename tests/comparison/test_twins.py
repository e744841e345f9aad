"""A model of `transformers` against a Keras twin whose inputs and outputs have other names."""

import functools

import pytest
import transformers

import ports
from parity.pairs import assert_close
from ports import tolerances
from tests.comparison import twins
from tests.conversion.huggingface.models import convert, made, text

TWINS = {
    "bert": (twins.bert, twins.torch_bert),
    "gpt2": (twins.gpt2, twins.torch_gpt2),
    "llama": (twins.llama, twins.torch_llama),
}


@functools.cache
def transferred(name):
    """BERT gets Keras's weights, and the others give theirs."""
    keras_model, torch_model = (make() for make in TWINS[name])
    order = (keras_model, torch_model) if name == "bert" else (torch_model, keras_model)
    return keras_model, torch_model, ports.transfer_weights(*order)


def faults(report):
    assert not report.ok
    return {(f.cause, f.keras) for f in report.findings if f.scope == "inference"}


@pytest.mark.parametrize("name", TWINS)
def test_a_transfer_gives_the_outputs_of_the_source(name):
    keras_model, torch_model, report = transferred(name)
    assert report.ok and not any("steps" in line for line in report.not_compared)
    assert report.paired.items() >= {"token_ids": "input_ids"}.items()
    assert_close(*twins.last_states(keras_model, torch_model), tolerances.OUTPUTS)


def test_the_report_says_where_right_twins_differ_and_what_was_left():
    assert not transferred("bert")[2].not_compared
    left_out = " ".join(transferred("llama")[2].not_compared)
    assert "padded positions, where padding_mask is 0" in left_out
    assert "reverse_embeddings" in left_out


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("llama", {"rms_norm_eps": 1e-5}, ("epsilon", "norm")),
        ("llama", {"rope_theta": 500_000.0}, ("positions", "value")),
        ("bert", {"num_attention_heads": 2}, ("attention_heads", "attention")),
    ],
)
def test_another_setting_is_found_at_its_layer(name, settings, expected):
    keras_model, right, _ = transferred(name)
    wrong = TWINS[name][1](**settings)
    wrong.load_state_dict(right.state_dict())
    found = faults(ports.compare(keras_model, wrong))
    assert expected in found and {cause for cause, _ in found} == {expected[0]}


def test_swapped_weights_are_found():
    keras_model, wrong = transferred("llama")[0], twins.torch_llama()
    mlp = wrong.layers[0].mlp
    mlp.gate_proj.weight, mlp.up_proj.weight = mlp.up_proj.weight, mlp.gate_proj.weight
    assert faults(ports.compare(wrong, keras_model)) == {("swapped_weights", "up")}


def test_a_dropped_mask_is_found_though_the_example_is_padded_on_the_right():
    keras_model, torch_model, _ = transferred("gpt2")
    wrong = twins.gpt2(unmasked=1)
    wrong.set_weights(keras_model.get_weights())
    example = {name: array[[0, 2]] for name, array in text(8).items()}
    ((cause, layer),) = faults(ports.compare(torch_model, wrong, example=example))
    assert cause == "mask" and layer.startswith("attention_1")


def test_padded_positions_count_where_an_output_reads_them():
    report = ports.compare(twins.torch_bert(), twins.bert(masks_queries=True), carry=True)
    assert faults(report) == {("mask", "attention")}


def test_a_twin_without_a_mask_is_refused():
    with pytest.raises(ports.PortsError, match="takes attention_mask, and the Keras model has no"):
        ports.compare(twins.torch_gpt2(), twins.gpt2(names=["token_ids"]))


def test_inputs_that_play_one_role_need_the_map():
    keras_model = twins.bert(segments=twins.VOCABULARY)
    torch_model = twins.torch_bert(type_vocab_size=twins.VOCABULARY)
    with pytest.raises(ports.PortsError, match="Pair them with --map"):
        ports.transfer_weights(torch_model, keras_model)
    assert ports.transfer_weights(torch_model, keras_model, mapping={"token_ids": "input_ids"}).ok
    assert_close(*twins.last_states(keras_model, torch_model), tolerances.OUTPUTS)


def test_a_checkpoint_with_a_tied_head_equals_its_port_until_a_weight_changes(tmp_path):
    sizes = {"vocab_size": 97, "n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 64}
    model = made(transformers.GPT2LMHeadModel, **sizes, bos_token_id=1, eos_token_id=1)
    model.save_pretrained(tmp_path)
    port = convert(model).folder
    report = ports.compare(tmp_path, port)
    assert report.ok and report.layers and not report.findings
    model.transformer.h[0].ln_2.bias.data += 0.1
    assert [finding.cause for finding in ports.compare(port, model).findings] == ["weights"]
