"""Models of `transformers` convert as their users call them."""

import json
import runpy
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import ports
from ports.frameworks.torch import read_initializers
from ports.frameworks.torch.huggingface import configuration, hub
from tests.conversion.huggingface import models
from tests.conversion.huggingface.models import SIZES, assert_agrees, convert, made, text
from tests.conversion.to_torch import porting


def test_what_a_tokenizer_gives_is_an_example_and_its_length_stays_open():
    model = models.bert()
    whole = {name: torch.tensor(x[:1]) for name, x in text(5).items()}
    port = convert(model, example=transformers.BatchEncoding(whole)).model
    for length in (2, 13):
        assert_agrees(model, port, text(length))
    assert model.config.use_cache  # the caller's model is as it was


def test_a_mixture_of_experts_with_a_sliding_window():
    settings = {"num_key_value_heads": 2, "num_local_experts": 3, "sliding_window": 4}
    model = made(transformers.MixtralForCausalLM, **SIZES, **settings)
    assert_agrees(model, convert(model).model, text(14))


def test_a_model_of_your_own_with_such_a_body():
    class Classifier(nn.Module):
        def __init__(self, body):
            super().__init__()
            self.body, self.head = body, nn.Linear(32, 2)

        def forward(self, ids, mask):
            return self.head(self.body(ids, mask).pooler_output)

    model, inputs = Classifier(models.bert()).eval(), [*text(9).values()]
    port = convert(model, input_shape=["?7:int64", "?7:int64"]).model
    expected = model(*map(torch.tensor, inputs)).detach()
    torch.testing.assert_close(torch.tensor(port(inputs).numpy()), expected)


def test_a_checkpoints_folder_is_opened_as_the_class_that_it_names(tmp_path):
    model = models.bert(transformers.BertForSequenceClassification)
    model.save_pretrained(tmp_path)
    inputs = text(6)
    inputs["token_type_ids"] = inputs["attention_mask"][::-1].copy()
    assert_agrees(model, convert(tmp_path).model, inputs)


def test_a_checkpoint_with_code_of_its_own_needs_trust(tmp_path):
    config = {"model_type": "own", "architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ports.PortsError, match="--trust"):
        porting.convert(tmp_path, to="keras")
    assert not (tmp_path / "ran").exists()


def test_the_sizes_of_the_config_are_arguments():
    with mock.patch.object(read_initializers, "MAX_DRAWN_VALUES", 0):  # as for a large model
        ported = porting.convert(models.bert(), to="keras")
    sizes = SIZES | {"hidden_size": 42, "num_attention_heads": 7, "num_hidden_layers": 1}
    assert {each.name for each in ported.report.hyperparameters} >= sizes.keys()
    built = runpy.run_path(ported.folder / "model.py")["build"](**sizes)
    other = made(transformers.BertModel, **sizes)
    assert sum(np.prod(w.shape) for w in built.trainable_weights) == other.num_parameters()
    assert built.get_layer("encoder").layer[0].attention.self.head_dim == 6
    table = built.get_layer("embeddings").word_embeddings.embeddings
    assert np.std(table) == pytest.approx(other.config.initializer_range, rel=0.1)


def test_a_kernel_that_a_config_names_is_not_fetched(tmp_path):
    models.bert().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["attn_implementation"] = "flash_attention_2"
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert hub.load(str(tmp_path), trust=False).config._attn_implementation == "eager"


@pytest.mark.parametrize(("slides", "is_followed"), [(False, True), (True, False)])
def test_a_depth_at_which_layers_would_differ_is_no_argument(slides, is_followed):
    window = {"use_sliding_window": slides, "sliding_window": 4, "max_window_layers": 6}
    model = made(transformers.Qwen2Model, **SIZES, num_key_value_heads=2, **window)
    trials = configuration.constructor_of(model).trials
    assert any("num_hidden_layers" in group for group in trials) is is_followed
