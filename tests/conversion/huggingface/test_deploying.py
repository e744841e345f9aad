"""A `transformers` model and its port go to other runtimes. The guide's page has the rest."""

import onnxruntime
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import ports
from parity.pairs import assert_close
from ports import tolerances
from tests.conversion.huggingface.models import SIZES, assert_agrees, convert, made, text
from tests.conversion.to_keras.porting import Net


@pytest.fixture(scope="module")
def model():
    sizes = SIZES | {"num_hidden_layers": 1, "num_key_value_heads": 2}
    return made(transformers.LlamaForCausalLM, **sizes)


def in_litert(port, folder):
    path = str(folder / "port.tflite")
    built_in = {"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS]}
    port.export(path, format="litert", target_spec=built_in, verbose=False)
    return tf.lite.Interpreter(path).get_signature_runner()


def test_litert_runs_a_port_with_built_in_ops_at_any_length(model, tmp_path):
    run = in_litert(convert(model).model, tmp_path)
    for length in (4, 15):
        assert_agrees(model, lambda inputs: run(**inputs), text(length))


def test_litert_runs_causal_attention_with_built_in_ops(tmp_path):
    def forward(net, x):
        y = net.linear(x)
        y = F.scaled_dot_product_attention(y, x, y, is_causal=True)
        return F.scaled_dot_product_attention(y, x, y, None, 0.1 * net.training, is_causal=True)

    net, x = nn.Sequential(Net(forward, linear=nn.Linear(4, 4))).eval(), torch.randn(2, 7, 4)
    run = in_litert(convert(net, input_shape="?5,4").model, tmp_path)
    (output,) = run(**dict.fromkeys(run.get_input_details(), x.numpy())).values()
    assert_close(output, net(x).detach(), tolerances.OUTPUTS, "output")


def test_the_model_itself_exports_to_onnx_with_queries_that_see_only_padding(model, tmp_path):
    ports.export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_agrees(model, lambda inputs: {"logits": session.run(None, inputs)[0]}, text(15))


def test_an_input_keeps_its_name_where_a_step_is_named_after_it():
    """Exports know an input by its layer's name, and not by its key."""

    sizes = {"vocab_size": 97, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 32}
    port = convert(made(transformers.GPT2LMHeadModel, **sizes)).model
    assert [tensor.name for tensor in port.input.values()] == ["input_ids", "attention_mask"]
