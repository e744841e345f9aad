"""A language model's port generates as its source does, with a cache."""

import os
import runpy
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from ports import sources
from ports.conversion.generation import GenerationError
from ports.conversion.reading import read
from ports.frameworks.torch.huggingface import caching
from ports.sources.given import Given
from tests.conversion.huggingface import models
from tests.conversion.huggingface.models import convert, made, text

ON_ANOTHER_BACKEND = """
import runpy, sys
import numpy as np

code, given = runpy.run_path(sys.argv[1]), np.load(sys.argv[2])
tokens = code["generate"](code["load"](), given["ids"], 9, attention_mask=given["mask"])
np.testing.assert_array_equal(tokens, given["expected"])
"""


def expected_of(model, ids, mask, count):
    given = {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}
    return model.generate(**given, max_new_tokens=count, do_sample=False).numpy()


@pytest.fixture(scope="module")
def llama():
    """One of its two prompts is padded on the left, and one row ends early."""
    model = models.llama(pad_token_id=0)
    ids, mask = (x[:2] for x in text(7).values())
    model.generation_config.eos_token_id = int(expected_of(model, ids, mask, 4)[0, -1])
    return model, convert(model), ids, mask


def generated(ported, *arguments, **inputs):
    code = runpy.run_path(ported.folder / "model.py")
    return code["generate"](code["load"](), *arguments, **inputs)


def test_greedy_tokens_are_the_sources(llama):
    model, ported, ids, mask = llama
    expected = expected_of(model, ids, mask, 9)
    assert expected[0, -1] == 0 != expected[1, -1]
    np.testing.assert_array_equal(generated(ported, ids, 9, attention_mask=None), expected)


def test_it_generates_on_jax(llama, tmp_path):
    model, ported, ids, mask = llama
    np.savez(tmp_path / "given.npz", ids=ids, mask=mask, expected=expected_of(model, ids, mask, 9))
    files = ported.folder / "model.py", tmp_path / "given.npz"
    command = [sys.executable, "-c", ON_ANOTHER_BACKEND, *files]
    done = subprocess.run(command, env={**os.environ, "KERAS_BACKEND": "jax"}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_an_encoder_decoder_with_relative_positions():
    sizes = {
        "vocab_size": 97,
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 24,
        "num_layers": 1,
        "num_heads": 2,
    }
    model = made(transformers.T5ForConditionalGeneration, **sizes, decoder_start_token_id=0)
    ids, mask = text(8).values()
    tokens = generated(convert(model), ids, 6, attention_mask=mask)
    np.testing.assert_array_equal(tokens, expected_of(model, ids, mask, 6))


def test_a_port_whose_cache_is_wrong_has_no_generate():
    with mock.patch.object(caching.MarkingCache, "get_seq_length", lambda *arguments, **_: 0):
        ported = convert(models.llama())
    assert "def generate" not in ported.code
    assert any("no `generate`: the logits of step 2" in x for x in ported.report.not_compared)


def reading_of(model):
    return read(sources.open_model(model, sources.Options()), Given(None, None), generates=True)


def test_positions_that_change_as_the_text_grows_get_no_cache():
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 4.0, 5.0], "factor": 2.0}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 32, **factors}
    with pytest.raises(GenerationError, match="the last position"):
        reading_of(models.llama(rope_parameters=rope))
