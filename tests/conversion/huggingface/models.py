"""Small models of `transformers`, and comparing their ports without the converter's help."""

from unittest import mock

import numpy as np
import torch
import transformers

from parity.pairs import assert_close
from ports import tolerances
from ports.conversion import hyperparameters
from tests.conversion.to_torch import porting

VOCABULARY = 97
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 24,
    "max_position_embeddings": 64,
}


def made(kind, **settings):
    """With weights that are large enough for attention to matter, and no zeros or ones."""
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def bert(kind=transformers.BertModel):
    return made(kind, **SIZES)


def llama(**settings):
    return made(transformers.LlamaForCausalLM, **SIZES, num_key_value_heads=2, **settings)


def convert(model, **options):
    """Without the search for hyper-parameters, which takes most of the time."""

    def as_it_is(original, draft):
        return draft([original.graph]), []

    with mock.patch.object(hyperparameters, "draft_with_arguments", as_it_is):
        return porting.convert(model, to="keras", **options)


def text(length, seed=0):
    """Three rows: whole, padded on the left, and padded on the right."""
    ids = np.random.default_rng(seed).integers(3, VOCABULARY - 1, (3, length))
    mask = np.ones_like(ids)
    mask[1, : length // 3] = mask[2, length - length // 2 :] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def assert_agrees(model, port, inputs):
    with torch.no_grad():
        expected = model(**{name: torch.tensor(x) for name, x in inputs.items()})
    outputs = port(inputs)
    assert outputs.keys() == {name for name, y in expected.items() if torch.is_tensor(y)}
    for name, output in outputs.items():
        assert_close(output, expected[name], tolerances.OUTPUTS, name)
