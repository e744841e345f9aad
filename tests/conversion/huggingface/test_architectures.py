"""One small model for each kind of code that the library's architectures have."""

import math
import re

import numpy as np
import pytest
import transformers

import ports
from ports.frameworks.torch.huggingface.configuration import sizes_of, with_sizes
from tests.conversion.huggingface.models import SIZES, assert_agrees, convert, made, text

ONE_LAYER = SIZES | {"num_hidden_layers": 1, "num_key_value_heads": 2}


def test_linear_attention_is_a_loop_at_any_length():
    settings = SIZES | {"layer_types": ["linear_attention", "full_attention"]}
    model = made(transformers.OlmoHybridModel, **settings, pad_token_id=0, eos_token_id=1)
    ported = convert(model)
    assert "ops.scan(" in ported.code
    for length in (1, 70):  # which is over one of the source's chunks
        assert_agrees(model, ported.model, text(length))


def test_rotary_frequencies_that_are_assigned_through_a_view():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    model = made(transformers.Qwen3VLTextModel, **ONE_LAYER, head_dim=8, rope_parameters=rope)
    assert_agrees(model, convert(model).model, text(14))


def test_steps_of_sound_stay_open_behind_its_frequencies():
    model = made(transformers.GlmAsrEncoder, **ONE_LAYER, num_mel_bins=6)
    sound = np.random.default_rng(0).normal(size=(2, 6, 27)).astype("float32")
    assert_agrees(model, convert(model).model, {"input_features": sound})


def test_shapes_are_those_of_the_tokenizers_outputs_and_not_of_the_first_arguments():
    model = made(transformers.GPT2Model, vocab_size=97, n_embd=16, n_layer=1, n_head=2)
    assert_agrees(model, convert(model, input_shape=["?7:int64"] * 2).model, text(12))


def test_a_length_that_cannot_stay_open_is_refused_with_shapes_that_work():
    class Scaled(transformers.BertModel):
        def forward(self, input_ids, position_ids=None, attention_mask=None):
            states = super().forward(input_ids, attention_mask, position_ids=position_ids)
            return {"states": states.last_hidden_state * math.log(input_ids.shape[1])}

    model, example = made(Scaled, **ONE_LAYER), text(9)
    with pytest.raises(ports.PortsError) as refusal:
        convert(model, example=example)
    shapes = re.findall(r"--input-shape (\d\S+)", str(refusal.value))
    assert shapes == ["9:int64"] * 2
    assert_agrees(model, convert(model, input_shape=shapes).model, example)


@pytest.mark.parametrize("model_type", ["afmoe", "gemma4_text"])
def test_a_period_of_layers_and_a_size_that_differs_by_layer_are_no_hyperparameters(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    sizes = sizes_of(config)
    assert "global_attn_every_n_layers" not in sizes
    assert len(with_sizes(config, sizes | {"num_hidden_layers": 4}).layer_types) == 4
